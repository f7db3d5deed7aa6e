"""Resizing and sampling the last axes of images, and choosing among boxes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from graphweld import ops
from graphweld.formats import recipes
from graphweld.formats.mil.operations.table import rule
from graphweld.formats.scaling import scaled_size
from graphweld.formats.tables import choose, only
from graphweld.ir import Dim, Value, dims
from graphweld.ir.types import F32, I32, I64


def _grid(extent: Dim, count: Dim, mode: str) -> tuple[Dim, Dim, Dim]:
    """Integers (a, b, c) such that sample i of `count` lies at (a * i + b) / c."""
    spans, is_single = dims.maximum(count - 1, 1), 1 - dims.minimum(count - 1, 1)
    inner = dims.maximum(extent - 1, 1)
    grids = {
        "DEFAULT": (extent, 0, count),
        "STRICT_ALIGN_CORNERS": (extent - 1, 0, spans),
        "ALIGN_CORNERS": (2 * (extent - 1), (extent - 1) * is_single, 2 * spans),
        "OFFSET_CORNERS": (2 * inner, inner, 2 * count),
        "UNALIGN_CORNERS": (2 * extent, extent - count, 2 * count),
    }
    return choose("sampling_mode", mode, grids)


def _resized(x: Value, sizes: Sequence[Dim], mode: str, nearest: bool = False) -> Value:
    """Places are exact fractions, so that sizes may vary and no rounding picks the wrong neighbour."""
    for axis, count in enumerate(sizes, x.rank - len(sizes)):
        slope, start, unit = _grid(x.shape[axis], count, mode)
        last = x.shape[axis] - 1
        places = recipes.clamp(ops.iota(count) * slope + start, 0, last * unit)
        below = ops.take(x, places / unit, axis)
        if nearest:
            x = below
        else:
            share = ops.cast(ops.cast(ops.rem(places, unit), F32) / unit, x.dtype)
            above = ops.take(x, (places + (unit - 1)) / unit, axis)
            x = below + (above - below) * ops.per_channel(share, x.rank, axis)
    return x


def _scaled(x: Value, *factors: float) -> list[Dim]:
    return [scaled_size(extent, factor, F32) for extent, factor in zip(x.shape[-2:], factors)]


@rule("upsample_nearest_neighbor")
def upsample_nearest_neighbor(x: Value, scale_factor_height: float = 1, scale_factor_width: float = 1) -> Value:
    return _resized(x, _scaled(x, scale_factor_height, scale_factor_width), "DEFAULT", nearest=True)


@rule("upsample_bilinear")
def upsample_bilinear(
    x: Value,
    scale_factor_height: float = 1,
    scale_factor_width: float = 1,
    align_corners: bool = True,
    half_pixel_centers: bool | None = None,
) -> Value:
    mode = "STRICT_ALIGN_CORNERS" if align_corners else "DEFAULT" if half_pixel_centers is False else "UNALIGN_CORNERS"
    return _resized(x, _scaled(x, scale_factor_height, scale_factor_width), mode)


@rule("resize_nearest_neighbor")
def resize_nearest_neighbor(x: Value, target_size_height: Dim, target_size_width: Dim) -> Value:
    return _resized(x, (target_size_height, target_size_width), "DEFAULT", nearest=True)


@rule("resize_bilinear")
def resize_bilinear(
    x: Value, target_size_height: Dim = 1, target_size_width: Dim = 1, sampling_mode: str = "DEFAULT"
) -> Value:
    return _resized(x, (target_size_height, target_size_width), sampling_mode)


@rule("resize")
def resize(
    x: Value, shape: list[Dim], resized_dims: int, interpolation_mode: str = "LINEAR", sampling_mode: str = "DEFAULT"
) -> Value:
    nearest = choose("interpolation_mode", interpolation_mode, {"LINEAR": False, "NEAREST_NEIGHBOR": True})
    if nearest:  # Core ML does not say how the other grids round
        only("sampling_mode", sampling_mode, "DEFAULT")
    sizes = [x.shape[axis] if shape[axis] == 0 else shape[axis] for axis in range(-resized_dims, 0)]
    return _resized(x, sizes, sampling_mode, nearest)


def _reflected(at: Value, extent: Dim, padding: str) -> Value:
    """The pixel that stands for a position, which may be outside the image."""
    if padding in ("constant", "border"):
        return recipes.clamp(at, 0, extent - 1)
    repeats_edge = int(padding == "symmetric")
    period = dims.maximum(2 * (extent - 1 + repeats_edge), 1)
    at = recipes.floor_mod(at, ops.scalar(period, I64))
    return ops.minimum(at, period - repeats_edge - at)


@rule("resample")
def resample(
    x: Value,
    coordinates: Value,
    sampling_mode: str,
    padding_mode: str,
    padding_value: float,
    coordinates_mode: str,
    align_corners: bool,
) -> Value:
    """`coordinates` is [batch, height, width, 2], and holds each place as (x, y)."""
    only("sampling_mode", sampling_mode, "bilinear", "nearest")
    only("padding_mode", padding_mode, "constant", "border", "reflection", "symmetric")
    only("coordinates_mode", coordinates_mode, "unnormalized", "normalized_minus_one_to_one", "normalized_zero_to_one")

    def neighbours(at: Value, extent: Dim) -> list[tuple[Value, Value]]:
        """The pixels along one axis that contribute to each place, with their shares."""
        at = (at + 1) / 2 if coordinates_mode == "normalized_minus_one_to_one" else at
        if coordinates_mode != "unnormalized":
            at = at * (extent - 1) if align_corners else at * extent - 0.5
        if sampling_mode == "nearest":
            return [(ops.cast(ops.round(at), I64), ops.scalar(1, F32))]
        below = ops.floor(at)
        return [(ops.cast(below, I64), 1 - (at - below)), (ops.cast(below, I64) + 1, at - below)]

    across, down = ops.split(ops.cast(coordinates, F32), -1, [1, 1])
    pixels, extents = ops.move_axis(x, 1, -1), x.shape[2:]
    batch = ops.positions(coordinates.shape[:-1], 0)
    total: Any = 0
    for (row, high), (column, wide) in itertools.product(*map(neighbours, (down, across), extents)):
        inside = [_reflected(at, extent, padding_mode) for at, extent in zip((row, column), extents)]
        found = ops.gather(pixels, [batch, *(ops.squeeze(at, -1) for at in inside)])
        if padding_mode == "constant":
            found = ops.select(ops.equal(row, inside[0]) & ops.equal(column, inside[1]), found, padding_value)
        total = total + found * ops.cast(high * wide, x.dtype)
    return ops.move_axis(total, -1, 1)


@rule("affine")
def affine(
    x: Value,
    transform_matrix: Value,
    output_height: int,
    output_width: int,
    sampling_mode: str,
    padding_mode: str,
    padding_value: float,
    coordinates_mode: str,
    align_corners: bool,
) -> Value:
    only("coordinates_mode", coordinates_mode, "normalized_minus_one_to_one")
    only("align_corners", align_corners, True)
    shape = (output_height, output_width)
    down, across = (
        (2 * ops.cast(ops.positions(shape, axis), F32) - (count - 1)) / max(count - 1, 1)
        for axis, count in enumerate(shape)
    )
    places = ops.stack([ops.broadcast(at, shape) for at in (across, down, ops.scalar(1, F32))], 2)
    matrices = ops.reshape(ops.cast(transform_matrix, F32), (transform_matrix.shape[0], 1, 2, 3))
    coordinates = ops.broadcast(places @ ops.swap_axes(matrices), (x.shape[0], *shape, 2))
    return resample(x, coordinates, sampling_mode, padding_mode, padding_value, coordinates_mode, align_corners)


@rule("non_maximum_suppression")
def non_maximum_suppression(
    boxes: Value,
    scores: Value,
    iou_threshold: float,
    max_boxes: int,
    score_threshold: float | None = None,
    per_class_suppression: bool = False,
) -> list[Value]:
    """Boxes are (centre x, centre y, width, height), and rank by their best class. Spare rows hold 0, and index -1.

    iOS 17 dropped `score_threshold` and the count of survivors, and moved the boxes to the last axis.
    """
    if score_threshold is None:
        *rows, places, _ = non_maximum_suppression(
            ops.swap_axes(boxes), ops.swap_axes(scores), iou_threshold, max_boxes, -math.inf, per_class_suppression
        )
        return [*map(ops.swap_axes, rows), places]
    total = boxes.shape[1]
    best, order = ops.top_k(ops.reduce(scores, "max", 2), total, 1, largest=True)
    centres, sides = ops.split(ops.cast(recipes.gather_batched(boxes, order, 1, 1), F32), 2, [2, 2])
    corners = ops.concat([centres - sides / 2, centres + sides / 2], 2)
    classes = ops.take_along(ops.arg_reduce(scores, "max", 2), order, 1) * int(per_class_suppression)
    ranks, count = ops.compact(ops.suppress(corners, classes, best >= score_threshold, iou_threshold, inclusive=False))
    places = ops.pad(ops.take_along(order, ranks, 1), [(0, 0), (0, max_boxes - total)])
    is_filled = ops.iota(max_boxes) < ops.unsqueeze(count, 1)
    rows = [
        ops.select(ops.unsqueeze(is_filled, 2), recipes.gather_batched(x, places, 1, 1), 0) for x in (boxes, scores)
    ]
    return [*rows, ops.cast(ops.select(is_filled, places, -1), I32), ops.cast(ops.minimum(count, max_boxes), I32)]
