"""Resizing images, and choosing among detections. A detection is a row (class, score, x1, y1, x2, y2)."""

from __future__ import annotations

import math

import numpy as np

from graphweld import ops
from graphweld.errors import GraphError
from graphweld.formats import recipes
from graphweld.formats.relay.operations.shapes import layout_transform
from graphweld.formats.relay.operations.table import rule
from graphweld.formats.relay.syntax import Type
from graphweld.formats.tables import choose, only
from graphweld.ir import Value, dims

_IS_NEAREST = {"nearest_neighbor": True, "linear": False, "bilinear": False}


@rule("image.resize", "image.resize2d")
def resize(
    data: Value,
    size: list[int],
    roi: list[float] | None = None,
    layout: str = "NCHW",
    method: str = "linear",
    coordinate_transformation_mode: str = "half_pixel",
    rounding_method: str = "",
    cubic_alpha: float = -0.5,
    out_dtype: str = "",
) -> Value:
    """`roi` and `cubic_alpha` matter only to the modes that are refused."""
    mode = coordinate_transformation_mode
    only("coordinate_transformation_mode", mode, "half_pixel", "align_corners", "asymmetric")
    rounding = rounding_method or ("round" if mode == "align_corners" else "floor")
    data = layout_transform(ops.cast(data, out_dtype or data.dtype), layout, "NCHW")
    for axis, count in zip((2, 3), size, strict=True):
        places = recipes.sample_places(data.shape[axis], count, mode)
        if choose("method", method.lower(), _IS_NEAREST):
            places = np.floor(places + choose("rounding_method", rounding, {"floor": 0, "round": 0.5}))
        data = recipes.interpolate(data, axis, places)
    return layout_transform(data, "NCHW", layout)


@rule("nn.upsampling")
def upsampling(
    data: Value,
    scale: float = 1,
    scale_h: float | None = None,
    scale_w: float | None = None,
    layout: str = "NCHW",
    method: str = "nearest_neighbor",
    align_corners: bool = False,
) -> Value:
    scales = {"H": scale_h or scale, "W": scale_w or scale}
    size = [round(recipes.fixed(data.shape[layout.index(axis)]) * factor) for axis, factor in scales.items()]
    return resize(data, size, None, layout, method, "align_corners" if align_corners else "asymmetric")


def _column(rows: Value, at: int) -> Value:
    if rows.rank != 3:
        raise GraphError(f"detections must be [batch, boxes, fields], not {rows.type}")
    return ops.squeeze(ops.narrow(rows, 2, at, 1), 2)


def _pick(rows: Value, places: Value) -> Value:
    """Whole rows of each batch."""
    return ops.gather(rows, [ops.positions(places.shape, 0), places])


def _leading(count: Value, size: dims.Dim) -> Value:
    """For each batch, a mask of its first `count` rows."""
    return ops.iota(size) < ops.unsqueeze(ops.cast(count, "int64"), 1)


def _blanked(rows: Value, kept: Value) -> Value:
    return ops.select(ops.unsqueeze(kept, 2), rows, -1)


@rule("vision.get_valid_counts")
def get_valid_counts(
    data: Value, score_threshold: Value | float = 0, id_index: int | None = None, score_index: int = 1, *, printed: Type
) -> tuple[Value, ...]:
    """Moves the rows that score above the threshold to the top. Late Relay also tests the class, and gives indices."""
    is_early = isinstance(printed, tuple) and len(printed) == 2
    id_index = (-1 if is_early else 0) if id_index is None else id_index
    valid = _column(data, score_index) > score_threshold
    places, count = ops.compact(valid & (_column(data, id_index) >= 0) if id_index >= 0 else valid)
    kept = _leading(count, data.shape[1])
    results = ops.cast(count, "int32"), _blanked(_pick(data, places), kept)
    return results if is_early else (*results, ops.select(kept, ops.cast(places, "int32"), -1))


@rule("vision.nms")
def nms(
    data: Value,
    valid_count: Value,
    iou_threshold: float = 0.5,
    force_suppress: bool = False,
    top_k: int = -1,
    invalid_to_bottom: bool = False,
    overlap_threshold: float | None = None,
    topk: int | None = None,
) -> Value:
    """Sorts the first `valid_count` rows by score, and suppresses among the best `top_k`. The rest become -1."""
    iou_threshold = iou_threshold if overlap_threshold is None else overlap_threshold  # their names in early TVM
    top_k = top_k if topk is None else topk
    scores, size = _column(data, 1), data.shape[1]
    best = dims.minimum(top_k, size) if top_k > 0 else size
    rows = _pick(data, ops.top_k(ops.select(_leading(valid_count, size), scores, -math.inf), best)[1])
    classes = ops.full(rows.shape[:2], 0, "int64") if force_suppress else _column(rows, 0)
    kept = ops.suppress(ops.narrow(rows, 2, 2, 4), classes, _leading(valid_count, best), iou_threshold, inclusive=True)
    if invalid_to_bottom:
        places, count = ops.compact(kept)
        rows, kept = _pick(rows, places), _leading(count, best)
    return ops.pad(_blanked(rows, kept), [(0, 0), (0, size - best), (0, 0)], -1)
