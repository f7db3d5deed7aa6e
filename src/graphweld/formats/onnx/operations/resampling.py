"""Resizing and sampling between pixels. Places and weights are computed in the graph, so sizes may be variable."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphweld import ops
from graphweld.formats import common
from graphweld.formats.common import scaled_size
from graphweld.formats.common.interpolation import LINEAR, cubic, grid_sample, interpolate, pixels_at, sample
from graphweld.formats.onnx.operations.table import rule
from graphweld.formats.onnx.operations.windows import Ints, conv, filter_sizes, window_of
from graphweld.formats.onnx.sizes import as_scalar, as_size, elements
from graphweld.formats.onnx.sizes import sizes as sizes_of
from graphweld.formats.tables import Raw, as_python, choose, only
from graphweld.ir import Dim, DType, Value, dims
from graphweld.ir.types import F32, F64, FLOATS, I64, extremes
from graphweld.ops.operands import axis_of
from graphweld.ops.precision import widened

_TIE = 1e-6  # ONNX Runtime takes a place this near the middle of two pixels as a tie

_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda x: ops.floor(x) + ops.cast(x - ops.floor(x) - 0.5 > _TIE, x.dtype),
    "round_prefer_ceil": lambda x: ops.floor(x) + ops.cast(x - ops.floor(x) - 0.5 >= -_TIE, x.dtype),
    "floor": ops.floor,
    "ceil": ops.ceil,
}


def _places(mode: str, extent: Dim, count: Dim, factor: Any, region: Sequence[float], dtype: DType) -> Value:
    """Where in the input each of `count` outputs falls. The order of the steps is ONNX Runtime's, to round alike."""
    at, old, new = ops.cast(ops.iota(count), dtype), ops.scalar(extent, dtype), ops.scalar(count, dtype)
    scale = new / old if factor is None else ops.cast(as_scalar(factor, F32), dtype)
    start, end = (ops.scalar(edge, dtype) for edge in region)

    def symmetric() -> Value:
        offset, centres, wide = (ops.cast(x, F64) for x in (old / 2 * (1 - new / (scale * old)), at + 0.5, scale))
        return ops.cast(offset + centres / wide - 0.5, dtype)

    formulas: dict[str, Callable[[], Value]] = {
        "asymmetric": lambda: at / scale,
        "align_corners": lambda: at * (old - 1) / ops.maximum(new - 1, 1),
        "half_pixel": lambda: (at + 0.5) / scale - 0.5,
        "half_pixel_symmetric": symmetric,
        "pytorch_half_pixel": lambda: ops.select(new > 1, (at + 0.5) / scale - 0.5, 0),
        "tf_half_pixel_for_nn": lambda: (at + 0.5) / scale,
        "tf_crop_and_resize": lambda: ops.select(
            new > 1, start * (old - 1) + at * (end - start) * (old - 1) / (new - 1), (start + end) / 2 * (old - 1)
        ),
    }
    return choose("coordinate_transformation_mode", mode, formulas)()


def _all_equal(pairs: Sequence[tuple[Dim, Dim]]) -> Value:
    return functools.reduce(ops.bit_and, (ops.equal(ops.scalar(a, I64), b) for a, b in pairs))


@rule("Resize")
def resize(
    X: Value,
    roi: Raw = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    *,
    opset: int,
) -> Value:
    only("mode", mode, "nearest", "linear", "cubic")
    listed = [axis_of(axis, X.rank) for axis in axes or range(X.rank)]
    extents, transform = [X.shape[axis] for axis in listed], coordinate_transformation_mode
    if opset < 11:  # the second input is the scales, and there is one way to sample
        scales, transform = roi, "asymmetric"
    factors: Sequence[Any] = elements(scales) if isinstance(scales, Value) else scales or ()
    is_crop = transform == "tf_crop_and_resize"
    region = as_python("roi", roi) if is_crop else [0] * len(listed) + [1] * len(listed)
    if factors or sizes is None:
        counts = [_scaled(extent, factor) for extent, factor in zip(extents, factors, strict=True)]
    else:
        counts, factors = sizes_of(sizes), [None] * len(listed)
        policies = {"stretch": None, "not_larger": ops.minimum, "not_smaller": ops.maximum}
        if pick := choose("keep_aspect_ratio_policy", keep_aspect_ratio_policy, policies):
            ratio = functools.reduce(pick, (ops.scalar(new, F32) / old for new, old in zip(counts, extents)))
            counts = [sizes_of(ops.cast(ops.cast(ratio * old, F64) + 0.5, I64))[0] for old in extents]
            factors = elements(ratio) * len(listed)
    x = X if mode == "nearest" else widened(X) if X.dtype in FLOATS else ops.cast(X, F64)
    outside = []
    for axis, extent, count, factor, *span in zip(listed, extents, counts, factors, region, region[len(listed) :]):
        if count == extent and factor in (1, None) and span == [0, 1]:
            continue
        places = _places(transform, extent, count, factor, span, F64 if X.dtype == F64 else F32)
        # ONNX Runtime copies an image that keeps its shape, and picks no neighbours along an axis that is not scaled.
        is_computed = isinstance(factor, Value)
        if not is_crop and (is_computed or (int(factor) == 1 if factor else transform == "tf_half_pixel_for_nn")):
            is_kept = _all_equal([*zip(counts, extents)] if factor else [(count, extent)])
            is_kept = is_kept | ops.equal(factor, 1) if is_computed else is_kept
            places = ops.select(is_kept, ops.cast(ops.iota(count), places.dtype), places)
        if mode == "nearest" and opset < 11:
            x = pixels_at(x, axis, ops.select(as_scalar(factor, F32) >= 1, ops.floor(places), ops.ceil(places)))
        elif mode == "nearest":
            x = pixels_at(x, axis, choose("nearest_mode", nearest_mode, _ROUNDINGS)(places))
        else:
            scale = (as_python("scales", factor) or common.fixed(count) / common.fixed(extent)) if antialias else 1
            filter = cubic(cubic_coeff_a) if mode == "cubic" else LINEAR
            x = interpolate(x, axis, places, filter, min(scale, 1), bool(exclude_outside), skip_zeros=is_computed)
        outside += [ops.per_channel((places < 0) | (places > extent - 1), x.rank, axis)] if is_crop else []
    for is_outside in outside:
        x = ops.select(is_outside, extrapolation_value, x)
    return _narrowed(x, X)


def _scaled(extent: Dim, factor: Value | float) -> Dim:
    if not isinstance(factor, Value):
        return scaled_size(extent, factor, F32)
    ops.check(factor > 0, "the scales of a Resize must be positive")
    return as_size(factor * extent)


def _narrowed(x: Value, like: Value) -> Value:
    is_rounded = x.dtype in FLOATS and like.dtype not in FLOATS
    return ops.cast(ops.clip(ops.round(x), *extremes(like.dtype)) if is_rounded else x, like.dtype)


@rule("Upsample")
def upsample(X: Value, scales: Value, mode: str = "nearest") -> Value:
    return resize(X, scales, mode=mode, opset=10)


rule("GridSample", "com.microsoft.GridSample")(grid_sample)


@rule("DeformConv")
def deformable_conv(
    X: Value,
    W: Value,
    offset: Value,
    B: Value | None = None,
    mask: Value | None = None,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    window = window_of(X.shape[2:], filter_sizes(W, kernel_shape), "NOTSET", pads, strides, dilations)
    batch, positions, count = X.shape[0], window.positions(X.shape), X.rank - 2
    grid = (batch * offset_group, *window.sizes, *positions)
    shifts = ops.reshape(offset, (*grid[: 1 + count], count, *positions))
    places = []
    for at, (_, stride, (before, _), dilation) in enumerate(zip(*window)):
        regular = ops.positions(grid, 1 + at) * dilation + ops.positions(grid, 1 + count + at) * stride - before
        places.append(ops.cast(regular, X.dtype) + ops.squeeze(ops.narrow(shifts, 1 + count, at, 1), 1 + count))
    image = ops.move_axis(ops.reshape(X, (grid[0], X.shape[1] // offset_group, *X.shape[2:])), 1, -1)
    first, *rest = sample(image, ops.positions(grid, 0), places, LINEAR)
    patches = sum(rest, first) if mask is None else sum(rest, first) * ops.reshape(mask, (*grid, 1))
    depth = dims.product(W.shape[1:])
    columns = ops.reshape(ops.move_axis(patches, -1, 1), (batch, group * depth, *positions))
    return conv(columns, ops.reshape(W, (W.shape[0], depth, *[1] * count)), B, group=group)


@rule("RoiAlign")
def roi_align(
    X: Value,
    rois: Value,
    batch_indices: Value,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    *,
    opset: int,
) -> Value:
    only("mode", mode, "avg", "max")
    transform = coordinate_transformation_mode or ("half_pixel" if opset >= 16 else "output_half_pixel")
    shift = choose("coordinate_transformation_mode", transform, {"half_pixel": 0.5, "output_half_pixel": 0})
    left, top, right, bottom = (ops.per_channel(x, 5, 0) for x in ops.split(rois * spatial_scale - shift, 1, [1] * 4))
    places, counted, total = [], ops.constant(True), ops.scalar(1, X.dtype)
    for axis, start, end, bins in ((1, top, bottom, output_height), (2, left, right, output_width)):
        width = (end - start if shift else ops.maximum(end - start, 1)) / bins
        samples = ops.scalar(sampling_ratio, X.dtype) if sampling_ratio else ops.maximum(ops.ceil(width), 0)
        most = sampling_ratio or ops.define_size(ops.maximum(ops.reduce(samples, "max"), 1))
        bin, step = (
            ops.per_channel(ops.cast(ops.iota(n), X.dtype), 5, at) for n, at in ((bins, axis), (most, axis + 2))
        )
        at, extent = start + bin * width + (step + 0.5) * width / samples, X.shape[axis + 1]
        places.append(ops.select((at < -1) | (at > extent), -2, ops.clip(at, 0, extent - 1)))
        counted, total = counted & (step < samples), total * samples
    batch = ops.per_channel(batch_indices, 5, 0)
    first, *rest = sample(ops.move_axis(X, 1, -1), batch, places, LINEAR)
    counted, total = ops.unsqueeze(counted, -1), ops.unsqueeze(total, -1)
    if mode == "max":  # of the weighted corners, as ONNX defines it
        values = ops.select(counted, functools.reduce(ops.maximum, rest, first), -np.inf)
        result = ops.reduce(ops.select(total > 0, values, 0), "max", (3, 4))
    else:
        result = ops.reduce(ops.select(counted, sum(rest, first) / total, 0), "sum", (3, 4))
    return ops.move_axis(result, -1, 1)
