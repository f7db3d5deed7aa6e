"""Operations that several dialects have and the graph does not, written in the graph's own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphweld import ops
from graphweld.errors import UnsupportedError
from graphweld.formats.tables import as_python, choose
from graphweld.ir import Array, Dim, DType, Value, dims
from graphweld.ir.types import BF16, BOOL, F16, F32, F64, FLOATS, I64, U64
from graphweld.ops.operands import axis_of
from graphweld.ops.precision import rounded_once, widened
from graphweld.ops.windows import Window

Pads = Sequence[Sequence[Dim]]


def floor_mod(a: Value, b: Value) -> Value:
    """The remainder with the sign of the divisor."""
    rest = ops.rem(a, b)
    return ops.select(ops.not_equal(rest, 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def floor_divide(a: Value, b: Value) -> Value:
    return (
        ops.floor(rounded_once(ops.div)(a, b))
        if a.dtype in FLOATS
        else a / b - ops.cast(ops.not_equal(ops.rem(a, b), floor_mod(a, b)), a.dtype)
    )


def sign(x: Value) -> Value:
    flat = ops.trunc(x) if x.dtype in FLOATS else x  # keeps a zero or a NaN, but has no slope
    return ops.select(x > 0, ops.scalar(1, x.dtype), ops.select(x < 0, ops.scalar(-1, x.dtype), flat))


def clamp(x: Value, low: Any, high: Any) -> Value:
    return ops.minimum(ops.maximum(x, low), high)


def softplus(x: Value) -> Value:
    """Each side of 0 is one smooth formula. With `relu` and `abs`, the derivative at 0 would be that of their kinks."""
    return ops.select(x > 0, x, 0) + ops.log1p(ops.exp(ops.select(x > 0, -x, x)))


def arange(first: Value, end: Value, stride: Value, dtype: Any) -> Value:
    start, stop, step = (as_python("a range's bound", ops.reshape(x, ())) for x in (first, end, stride))
    is_real = any(isinstance(bound, float) for bound in (start, stop, step))
    count = math.ceil((stop - start) / step) if is_real else -((start - stop) // step)
    return ops.cast(ops.iota(dims.maximum(count, 0)), dtype) * step + start


def with_overhang(x: Value, window: Window) -> Window:
    """`window`, padded further so that a last position may overhang the end if it starts inside."""
    pads = []
    for extent, size, stride, (before, after), dilation in zip(x.shape[x.rank - len(window.sizes) :], *window):
        slack = extent + before + after - (size - 1) * dilation - 1
        last = dims.minimum(dims.ceil_div(slack, stride), (extent + before - 1) // stride)
        pads.append((before, after + dims.maximum(last * stride - slack, 0)))
    return window._replace(pads=tuple(pads))


def pool(x: Value, kind: str, window: Window, ceil_mode: bool, count_pads: bool = False) -> Value:
    """The "max" or the "mean" over a window, which with `ceil_mode` may overhang."""
    extents = x.shape[x.rank - len(window.sizes) :]
    pads = with_overhang(x, window).pads if ceil_mode else window.pads
    if kind == "max":
        return ops.pool(x, "max", window.sizes, window.strides, pads, window.dilations)
    total = ops.pool(widened(x), "sum", window.sizes, window.strides, pads, window.dilations)
    if count_pads:
        extents = tuple(extent + sum(pair) for extent, pair in zip(extents, window.pads))
        pads = tuple((0, whole - after) for (_, whole), (_, after) in zip(pads, window.pads))
    if all(pair == (0, 0) for pair in pads):
        return ops.cast(total / dims.product(window.sizes), x.dtype)
    counts = ops.pool(ops.full(extents, 1, total.dtype), "sum", window.sizes, window.strides, pads, window.dilations)
    return ops.cast(total / counts, x.dtype)


def adaptive_pool(x: Value, kind: str, sizes: Sequence[Dim]) -> Value:
    """The "max" or the "mean" over nearly equal bins of the last axes."""

    def combine(part: Value, axes: Sequence[int]) -> Value:
        return ops.reduce(part, "max", axes, True) if kind == "max" else ops.mean(part, axes=axes, keepdims=True)

    axes = range(x.rank - len(sizes), x.rank)
    if all(size == 1 for size in sizes):
        return combine(x, axes)
    for axis, count in zip(axes, sizes):
        extent = x.shape[axis]
        if extent % count == 0:
            groups = ops.reshape(x, (*x.shape[:axis], count, extent // count, *x.shape[axis + 1 :]))
            x = ops.squeeze(combine(groups, [axis + 1]), axis + 1)
            continue
        bins = [(at * extent // count, dims.ceil_div((at + 1) * extent, count)) for at in range(fixed(count))]
        x = ops.concat([combine(ops.narrow(x, axis, start, end - start), [axis]) for start, end in bins], axis)
    return x


def conv_transpose(x: Value, weight: Value, window: Window, groups: int, extra: Sequence[Dim]) -> Value:
    """Weights are [C, O / groups, *taps]. The window's pads crop the result, and `extra` lengthens its far sides."""
    extents = [
        (length - 1) * stride + (size - 1) * dilation + 1 - sum(pair) + more
        for length, size, stride, pair, dilation, more in zip(x.shape[2:], *window, extra, strict=True)
    ]
    starts = [before for before, _ in window.pads]
    return ops.conv_transpose(
        x, weight, strides=window.strides, starts=starts, extents=extents, dilations=window.dilations, groups=groups
    )


def pad_from_inside(x: Value, pads: Pads, reflect: bool) -> Value:
    """Pads with a mirror image that leaves out the edge, or else with copies of the edge."""
    for axis, (extent, (before, after)) in enumerate(zip(x.shape, pads, strict=True)):
        if (before, after) == (0, 0):
            continue
        if reflect:
            head, tail = ops.narrow(x, axis, before, before, -1), ops.narrow(x, axis, extent - 2, after, -1)
        else:
            head, tail = (
                ops.broadcast(ops.narrow(x, axis, edge, 1), (*x.shape[:axis], count, *x.shape[axis + 1 :]))
                for edge, count in ((0, before), (extent - 1, after))
            )
        x = ops.concat([head, x, tail], axis)
    return x


def interpolate(x: Value, axis: int, places: Array) -> Value:
    """Linear interpolation along an axis, clamped to its ends. Whole places only copy."""
    places = np.clip(places, 0, fixed(x.shape[axis]) - 1)
    below = ops.take(x, ops.constant(np.floor(places), "int64"), axis)
    if not (places % 1).any():
        return below
    above = ops.take(x, ops.constant(np.ceil(places), "int64"), axis)
    share = ops.per_channel(ops.constant(places % 1, x.dtype), x.rank, axis)
    return below * (1 - share) + above * share


def gather_batched(x: Value, index: Value, axis: int, batch_dims: int) -> Value:
    """`take` along `axis`, separately for each position on the first `batch_dims` axes of both."""
    if not batch_dims:
        return ops.take(x, index, axis)
    axis %= x.rank
    found = ops.gather(
        ops.move_axis(x, axis, batch_dims), [*(ops.positions(index.shape, at) for at in range(batch_dims)), index]
    )
    between = range(index.rank, index.rank + axis - batch_dims)
    return ops.transpose(
        found, [*range(batch_dims), *between, *range(batch_dims, index.rank), *range(between.stop, found.rank)]
    )


def coordinates(indices: Value, extents: Sequence[Dim]) -> list[Value]:
    """One index tensor for each entry on the last axis of `indices`. A negative index counts from the end."""
    columns = [ops.squeeze(ops.narrow(indices, -1, at, 1), -1) for at in range(fixed(indices.shape[-1]))]
    return [ops.wrap_index(column, extents[axis]) for axis, column in enumerate(columns)]


def flat_nonzero(x: Value) -> Value:
    """The places in the flattened `x` that are not 0."""
    places, count = ops.compact(ops.reshape(ops.cast(x, BOOL), [x.type.size]))
    return ops.narrow(places, 0, 0, ops.define_size(count, x.type.size))


def nonzero(x: Value) -> list[Value]:
    """For each axis, the positions at which `x` is not 0."""
    places = flat_nonzero(x)
    strides = [dims.maximum(dims.product(x.shape[axis + 1 :]), 1) for axis in range(x.rank)]
    return [ops.rem(places / stride, dims.maximum(size, 1)) for size, stride in zip(x.shape, strides)]


def reverse_sequence(x: Value, lengths: Value, time_axis: int, batch_axis: int) -> Value:
    time = ops.positions(x.shape, axis_of(time_axis, x.rank))
    length = ops.per_channel(ops.cast(lengths, I64), x.rank, batch_axis)
    return ops.take_along(x, ops.broadcast(ops.select(time < length, length - 1 - time, time), x.shape), time_axis)


def sliding_windows(x: Value, axis: int, size: int, step: int) -> Value:
    """`axis` counts the windows, and a new last axis holds the elements of each."""
    starts = ops.iota((x.shape[axis] - size) // step + 1) * step
    return ops.move_axis(ops.take(x, ops.unsqueeze(starts, 1) + ops.iota(size), axis), axis + 1, -1)


def depth_to_space(x: Value, n: int, mode: str) -> Value:
    """Channels become blocks of `n` by `n` pixels. The modes are ONNX's, and "CRD" is a pixel shuffle."""
    batch, channels, height, width = x.shape
    depth = channels // (n * n)
    layouts = {"DCR": ((n, n, depth), (0, 3, 4, 1, 5, 2)), "CRD": ((depth, n, n), (0, 1, 4, 2, 5, 3))}
    parts, order = choose("mode", mode, layouts)
    blocks = ops.transpose(ops.reshape(x, (batch, *parts, height, width)), order)
    return ops.reshape(blocks, (batch, depth, height * n, width * n))


def space_to_depth(x: Value, n: int, mode: str) -> Value:
    batch, depth, height, width = x.shape
    order = choose("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    blocks = ops.transpose(ops.reshape(x, (batch, depth, height // n, n, width // n, n)), order)
    return ops.reshape(blocks, (batch, depth * n * n, height // n, width // n))


def uniform(size: Sequence[Dim], dtype: DType, seed: Value | None = None) -> Value:
    """Numbers in [0, 1): the SplitMix64 sequence from a seed, by default fresh, cut to what `dtype` holds exactly."""
    bits = ops.cast(ops.iota(dims.product(size)), U64) * 0x9E3779B97F4A7C15 + (ops.entropy() if seed is None else seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ ops.shift_right(bits, shift)) * factor
    kept = {BF16: 8, F16: 11, F32: 24, F64: 53}[dtype]
    return ops.reshape(ops.cast(ops.cast(ops.shift_right(bits, 64 - kept), I64), dtype) * 2.0**-kept, size)


def normal(size: Sequence[Dim], dtype: DType, seed: Value | None = None) -> Value:
    wide = F64 if dtype == F64 else F32
    radius = ops.sqrt(-2 * ops.log(1 - uniform(size, wide, seed)))
    return ops.cast(radius * ops.cos(uniform(size, wide, None if seed is None else ~seed) * (2 * math.pi)), dtype)


def fixed(size: Dim) -> int:
    if not isinstance(size, int):
        raise UnsupportedError(
            f"this operation needs a fixed size, not {size}", remedy="Fix it with shapes= or --shape."
        )
    return size
