"""Convolutions and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from graphweld import ops
from graphweld.errors import GraphError, UnsupportedError
from graphweld.formats import common
from graphweld.formats.onnx.operations.table import rule
from graphweld.formats.tables import only
from graphweld.ir import Dim, DType, Value, dims
from graphweld.ops.windows import Window, same_pads

Ints = Sequence[int] | None


def _disputed(what: str) -> str:
    return f"ONNX and ONNX Runtime pad {what} differently under auto_pad; give the node explicit pads"


def window_of(
    extents: Sequence[Dim], sizes: Sequence[Dim], auto_pad: str, pads: Ints, strides: Ints, dilations: Ints
) -> Window:
    only("auto_pad", auto_pad, "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    pairs = list(zip(pads[: len(sizes)], pads[len(sizes) :], strict=True)) if pads and auto_pad != "VALID" else None
    window = Window.of(sizes, strides, pairs, dilations)
    if auto_pad.startswith("SAME"):
        spare = 1 + (auto_pad == "SAME_LOWER")  # with more elements left over, ONNX Runtime skips the first ones
        for extent, size, stride, _, dilation in zip(extents, *window):
            reach = (size - 1) * dilation + 1 + spare
            if not dims.proves(reach - stride):
                ops.require(reach - 1 - (extent - 1) % stride, _disputed("a window that is shorter than its stride"))
        same = same_pads(extents, sizes, window.strides, window.dilations, auto_pad == "SAME_LOWER")
        return window._replace(pads=tuple(same))
    return window


def filter_sizes(W: Value, kernel_shape: Ints) -> Sequence[Dim]:
    if kernel_shape and any(isinstance(n, int) and n != k for n, k in zip(W.shape[2:], kernel_shape, strict=True)):
        raise GraphError(f"kernel_shape={kernel_shape} does not match the weights {W.type}")
    return W.shape[2:]


def biased(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + ops.per_channel(bias, x.rank)


def convolve(
    X: Value,
    W: Value,
    accumulator: DType | None,
    /,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    window = window_of(X.shape[2:], filter_sizes(W, kernel_shape), auto_pad, pads, strides, dilations)
    return ops.conv(X, W, groups=group, accumulator=accumulator, **window.attrs)


@rule("Conv")
def conv(X: Value, W: Value, B: Value | None = None, **window: Any) -> Value:
    return biased(convolve(X, W, None, **window), B)


@rule("ConvTranspose")
def conv_transpose(
    X: Value,
    W: Value,
    B: Value | None = None,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    extents = X.shape[2:]
    explicit = "NOTSET" if auto_pad in ("SAME_UPPER", "SAME_LOWER") else auto_pad
    window = window_of(extents, filter_sizes(W, kernel_shape), explicit, pads, strides, dilations)
    extra = output_padding or [0] * len(extents)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-len(extents) :] if output_shape else [n * s for n, s in zip(extents, window.strides)]
        crops = []
        for extent, size, stride, _, dilation, more, target in zip(extents, *window, extra, wanted, strict=True):
            total = stride * (extent - 1) + more + (size - 1) * dilation + 1 - target
            if not output_shape:
                ops.require(total, _disputed("a ConvTranspose whose filter is shorter than its stride"))
            before = dims.maximum(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
            crops.append((before, total - before))
        window = window._replace(pads=tuple(crops))
    return biased(common.conv_transpose(X, W, window, group, extra), B)


def _fitted(x: Value, window: Window, ceil_mode: int) -> Window:
    """ONNX Runtime pools once over an axis that is shorter than the window by less than a stride."""
    if ceil_mode:
        return window
    sizes, strides = list(window.sizes), list(window.strides)
    for at, (extent, size, stride, pair, dilation) in enumerate(zip(x.shape[2:], *window)):
        last = extent + sum(pair) - 1
        slack = last - (size - 1) * dilation
        if isinstance(slack, int) and isinstance(last, int) and -stride < slack < 0 <= last:
            sizes[at], strides[at] = last // dilation + 1, dilation
        elif stride > 1 and not isinstance(slack, int):
            ops.require(dims.maximum(slack, -stride - slack), f"{x.type} is smaller than the window that pools it")
    return window._replace(sizes=tuple(sizes), strides=tuple(strides))


@rule("AveragePool")
def average_pool(
    X: Value,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    window = _fitted(X, window_of(X.shape[2:], kernel_shape, auto_pad, pads, strides, dilations), ceil_mode)
    if count_include_pad and window.sizes != tuple(kernel_shape):  # ONNX Runtime's divisor depends on the opset
        raise UnsupportedError(f"{X.type} is smaller than the window that pools it", remedy="Use a larger input.")
    if ceil_mode and count_include_pad and max(window.dilations) > 1 and common.with_overhang(X, window) != window:
        raise UnsupportedError(
            "a dilated AveragePool that overhangs with count_include_pad is not supported: ONNX's reference counts the "
            "overhang, and ONNX Runtime does not",
            remedy="Turn ceil_mode off, and pad the end if it should count.",
        )
    return common.pool(X, "mean", window, bool(ceil_mode), bool(count_include_pad))


@rule("LpPool")
def lp_pool(
    X: Value,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    window = _fitted(X, window_of(X.shape[2:], kernel_shape, auto_pad, pads, strides, dilations), ceil_mode)
    return common.root(common.pool(ops.pow(ops.abs(X), p), "sum", window, bool(ceil_mode)), p)


@rule("MaxPool")
def max_pool(
    X: Value,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
    *,
    outputs: int,
) -> tuple[Value, ...]:
    window = _fitted(X, window_of(X.shape[2:], kernel_shape, auto_pad, pads, strides, dilations), ceil_mode)
    window = common.with_overhang(X, window) if ceil_mode else window
    peaks = ops.pool(X, "max", *window)
    if outputs == 1:
        return (peaks,)
    order = [0, 1, *(reversed(range(2, X.rank)) if storage_order else range(2, X.rank))]
    numbers = ops.transpose(ops.reshape(ops.iota(X.type.size), [X.shape[axis] for axis in order]), order)
    values, places = _patches(X, window, 0), _patches(numbers, window, -1)
    is_peak = (ops.equal(values, ops.unsqueeze(peaks, 2)) | ops.not_equal(values, values)) & (places >= 0)
    return peaks, ops.squeeze(ops.take_along(places, ops.arg_reduce(is_peak, "max", 2, True), 2), 2)


def _patches(x: Value, window: Window, fill: int) -> Value:
    """[N, C, taps, *positions]: what each tap of the window reads."""
    positions = window.positions(x.shape)
    x = ops.pad(x, [(0, 0), (0, 0), *window.pads], fill)
    grid, count = (*window.sizes, *positions), len(positions)
    sources = [
        ops.positions(grid, at) * dilation + ops.positions(grid, count + at) * stride
        for at, (stride, dilation) in enumerate(zip(window.strides, window.dilations))
    ]
    found = ops.gather(ops.transpose(x, [*range(2, x.rank), 0, 1]), sources)
    found = ops.transpose(found, [-2, -1, *range(2 * count)])
    return ops.reshape(found, (*x.shape[:2], math.prod(window.sizes), *positions))


@rule("MaxUnpool")
def max_unpool(
    X: Value,
    indices: Value,
    output_shape: list[Dim] | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    window = window_of(X.shape[2:], kernel_shape, "NOTSET", pads, strides, None)
    extents = [(n - 1) * stride + size - sum(pair) for n, size, stride, pair, _ in zip(X.shape[2:], *window)]
    shape = output_shape or [*X.shape[:2], *extents]
    return ops.reshape(ops.scatter(ops.full([dims.product(shape)], 0, X.dtype), [indices], X), shape)


@rule("Col2Im")
def columns_to_image(
    input: Value,
    image_shape: list[Dim],
    block_shape: list[int],
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    window = window_of(image_shape, block_shape, "NOTSET", pads, strides, dilations)
    shape = (input.shape[0], input.shape[1] // math.prod(block_shape), *image_shape)
    total = dims.product(shape)
    places = _patches(ops.reshape(ops.iota(total) + 1, shape), window, 0)  # padding lands in a spare first slot
    sums = ops.scatter(ops.full([total + 1], 0, input.dtype), [places], ops.reshape(input, places.shape), "sum")
    return ops.reshape(ops.narrow(sums, 0, 1, total), shape)


@rule("GlobalAveragePool")
def global_average_pool(X: Value) -> Value:
    return ops.mean(X, axes=range(2, X.rank), keepdims=True)


@rule("GlobalMaxPool")
def global_max_pool(X: Value) -> Value:
    return ops.reduce(X, "max", range(2, X.rank), True)


@rule("GlobalLpPool")
def global_lp_pool(X: Value, p: int = 2) -> Value:
    return common.root(ops.reduce(ops.pow(ops.abs(X), p), "sum", range(2, X.rank), True), p)
