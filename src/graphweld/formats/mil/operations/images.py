"""Resizing and sampling the last axes of images, and choosing among boxes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphweld import ops
from graphweld.formats import common
from graphweld.formats.common import interpolation, scaled_size
from graphweld.formats.mil.operations.table import rule
from graphweld.formats.tables import choose, only
from graphweld.ir import Dim, Value, dims
from graphweld.ir.types import F32, I32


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
        places = ops.clip(ops.iota(count) * slope + start, 0, (x.shape[axis] - 1) * unit)
        if nearest:
            x = ops.take(x, places / unit, axis)
        else:
            share = ops.cast(ops.rem(places, unit), F32) / unit
            x = interpolation.blend(
                x, axis, interpolation.linear_taps(places / unit, (places + (unit - 1)) / unit, share)
            )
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

    def place(at: Value, extent: Dim) -> Value:
        at = (at + 1) / 2 if coordinates_mode == "normalized_minus_one_to_one" else at
        return at if coordinates_mode == "unnormalized" else at * (extent - 1) if align_corners else at * extent - 0.5

    def confine(at: Value, extent: Dim) -> Value:
        if padding_mode in ("constant", "border"):
            return at if padding_mode == "constant" else ops.clip(at, 0, extent - 1)
        repeats_edge = int(padding_mode == "symmetric")
        period = dims.maximum(2 * (extent - 1 + repeats_edge), 1)
        at = common.floor_mod(at, ops.scalar(period, F32))
        return ops.minimum(at, period - repeats_edge - at)

    columns = ops.split(ops.cast(coordinates, F32), -1, [1, 1])[::-1]
    places = [place(ops.squeeze(column, -1), extent) for column, extent in zip(columns, x.shape[2:])]
    image, batch = ops.move_axis(x, 1, -1), ops.positions(coordinates.shape[:-1], 0)
    filter = interpolation.LINEAR if sampling_mode == "bilinear" else None
    first, *rest = interpolation.sample(image, batch, places, filter, confine, padding_value)
    return ops.move_axis(sum(rest, first), -1, 1)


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
    centres, sides = ops.split(ops.cast(common.gather_batched(boxes, order, 1, 1), F32), 2, [2, 2])
    corners = ops.concat([centres - sides / 2, centres + sides / 2], 2)
    classes = ops.take_along(ops.arg_reduce(scores, "max", 2), order, 1) * int(per_class_suppression)
    ranks, count = ops.compact(ops.suppress(corners, classes, best >= score_threshold, iou_threshold, inclusive=False))
    places = ops.pad(ops.take_along(order, ranks, 1), [(0, 0), (0, max_boxes - total)])
    is_filled = ops.iota(max_boxes) < ops.unsqueeze(count, 1)
    rows = [ops.select(ops.unsqueeze(is_filled, 2), common.gather_batched(x, places, 1, 1), 0) for x in (boxes, scores)]
    return [*rows, ops.cast(ops.select(is_filled, places, -1), I32), ops.cast(ops.minimum(count, max_boxes), I32)]
