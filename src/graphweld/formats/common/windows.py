"""Pooling, and other operations that slide a window."""

from __future__ import annotations

from collections.abc import Sequence

from graphweld import ops
from graphweld.formats.common.sizes import fixed
from graphweld.ir import Dim, Value, dims
from graphweld.ops.precision import widened
from graphweld.ops.windows import Window


def with_overhang(x: Value, window: Window) -> Window:
    """`window`, padded further so that a last position may overhang the end if it starts inside."""
    pads = []
    for extent, size, stride, (before, after), dilation in zip(x.shape[x.rank - len(window.sizes) :], *window):
        slack = extent + before + after - (size - 1) * dilation - 1
        last = dims.minimum(dims.ceil_div(slack, stride), (extent + before - 1) // stride)
        pads.append((before, after + dims.maximum(last * stride - slack, 0)))
    return window._replace(pads=tuple(pads))


def pool(x: Value, kind: str, window: Window, ceil_mode: bool, count_pads: bool = False) -> Value:
    """The "max", "sum" or "mean" over a window, which with `ceil_mode` may overhang."""
    extents = x.shape[x.rank - len(window.sizes) :]
    pads = with_overhang(x, window).pads if ceil_mode else window.pads
    if kind != "mean":
        return ops.pool(x, kind, window.sizes, window.strides, pads, window.dilations)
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


def local_response_norm(x: Value, axis: int, pads: tuple[int, int], alpha: float, beta: float, bias: float) -> Value:
    """Divides by a power of the mean square nearby. The window reaches as far along `axis` as `pads` say."""
    size = sum(pads) + 1
    squares = ops.pool(ops.move_axis(x * x, axis, -1), "sum", [size], pads=[pads])
    return x / ops.pow(ops.move_axis(squares, -1, axis) * (alpha / size) + bias, beta)
