"""Derivatives of matrix products and convolutions, which are matrix products and convolutions again."""

from __future__ import annotations

import itertools
import math

from graphweld import ops
from graphweld.autodiff.rules.table import derivative, zeros_like
from graphweld.ir import Node, Shape, Value, dims
from graphweld.ops.transposed import cropping_conv
from graphweld.ops.windows import Window


def is_transposed(x: Value) -> bool:
    """Whether `x` is a view whose last axis is not last in memory."""
    node = x.made_by(ops.transpose)
    return node is not None and node.attrs["axes"][-1] != x.rank - 1


def product_like(like: Value, a: Value, b: Value) -> Value:
    """`a @ b`, laid out as `like` is, so that an update of `like` reads both in one order."""
    if is_transposed(like) and a.rank == b.rank:
        return ops.swap_axes(ops.swap_axes(b) @ ops.swap_axes(a))
    return a @ b


@derivative(ops.matmul, ops.conv)
def _product(node: Node, at: int, g: Value) -> Value:
    """A cotangent is summed in the accumulator's type, and rounded once to its operand's."""
    a, b = (ops.cast(x, g.dtype) for x in node.inputs)
    return ops.cast(_matmul(a, b, at, g) if node.op is ops.matmul else _conv(node, a, b, at, g), node.inputs[at].dtype)


def _matmul(a: Value, b: Value, at: int, g: Value) -> Value:
    if at == 0:
        return product_like(a, g, ops.swap_axes(b))
    if b.rank == 2:
        a, g = (ops.reshape(x, (dims.product(x.shape[:-1]), x.shape[-1])) for x in (a, g))
    return product_like(b, ops.swap_axes(a), g)


def _conv(node: Node, x: Value, weight: Value, at: int, g: Value) -> Value:
    groups = node.attrs["groups"]
    window = Window(weight.shape[2:], *(node.attrs[key] for key in ("strides", "pads", "dilations")))
    if 0 in g.shape or 0 in x.shape:
        return zeros_like(node.inputs[at])
    if at == 0:
        starts = [before for before, _ in window.pads]
        return ops.conv_transpose(
            g,
            weight,
            strides=window.strides,
            starts=starts,
            extents=x.shape[2:],
            dilations=window.dilations,
            groups=groups,
        )
    return conv_weight_gradient(g, x, window, groups)


def conv_weight_gradient(g: Value, x: Value, window: Window, groups: int) -> Value:
    """The cotangent of the weights: `x` convolved with `g`, with the batch as the channels that are summed."""
    channels = x.shape[1] // groups
    shape = (g.shape[1], channels, *window.sizes)
    if all(isinstance(size, int) for size in window.sizes):
        if channels == 1 and groups > 1:
            return ops.reshape(_depthwise_weight_gradient(g, x, window), shape)
        if groups == 1 and math.prod(window.sizes) == 1:
            rows, columns = (_channels_last(value) for value in (g, *_taps(x, window, g.shape[2:])))
            return ops.reshape(ops.swap_axes(rows) @ columns, shape)
    split = ops.reshape(x, (x.shape[0], groups, channels, *x.shape[2:]))
    images = ops.merge_axes(ops.swap_axes(split, 0, 2), 1)
    pads = [
        (before, (count - 1) * stride + (size - 1) * dilation + 1 - extent - before)
        for extent, count, size, stride, (before, _), dilation in zip(x.shape[2:], g.shape[2:], *window)
    ]
    spans = zip(pads, window.sizes, window.dilations)
    if any(dims.proves(before - 1 - (size - 1) * dilation) for (before, _), size, dilation in spans):
        # If even the last window lies in the leading padding, the crop reaches into that.
        images = ops.pad(images, [(0, 0), (0, 0), *((before, 0) for before, _ in pads)])
        pads = [(0, after) for _, after in pads]
    result = cropping_conv(images, ops.swap_axes(g, 0, 1), window.dilations, pads, window.strides, groups)
    return ops.relabel(ops.swap_axes(result, 0, 1), shape)


def _depthwise_weight_gradient(g: Value, x: Value, window: Window) -> Value:
    """With one channel to a group there is no matrix to multiply, only a dot product for each tap."""
    g = ops.reshape(g, (*x.shape[:2], g.shape[1] // x.shape[1], *g.shape[2:]))
    over = (0, *range(3, g.rank))
    return ops.stack([ops.reduce(g * ops.unsqueeze(tap, 2), "sum", over) for tap in _taps(x, window, g.shape[3:])], 2)


def _taps(x: Value, window: Window, positions: Shape) -> list[Value]:
    """What each tap reads at every position."""
    padded = ops.pad(x, [(0, 0), (0, 0), *window.pads])
    starts = itertools.product(*(range(0, size * step, step) for size, step in zip(window.sizes, window.dilations)))
    return [ops.slice(padded, (0, 0, *start), (*x.shape[:2], *positions), (1, 1, *window.strides)) for start in starts]


def _channels_last(x: Value) -> Value:
    return ops.reshape(ops.move_axis(x, 1, -1), (x.shape[0] * dims.product(x.shape[2:]), x.shape[1]))
