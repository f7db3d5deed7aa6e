"""Derivatives of the operations that only rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence

from graphweld import ops
from graphweld.autodiff.rules.table import derivative, zeros_like
from graphweld.ir import Dim, Node, Shape, Value


def pad_axis(x: Value, axis: int, before: Dim, after: Dim, fill: float = 0) -> Value:
    return ops.pad(x, [(before, after) if at == axis else (0, 0) for at in range(x.rank)], fill)


def resize(x: Value, axis: int, start: Dim, extent: Dim) -> Value:
    """`x` placed at `start` among zeros on an axis of `extent`. What falls outside is dropped."""
    placed = pad_axis(x, axis, start, extent - start - x.shape[axis])
    return ops.relabel(placed, (*x.shape[:axis], extent, *x.shape[axis + 1 :]))


def spread(x: Value, axis: int, step: int) -> Value:
    """Follows each element along `axis` with `step - 1` zeros."""
    return x if step == 1 else ops.merge_axes(pad_axis(ops.unsqueeze(x, axis + 1), axis + 1, 0, step - 1), axis)


def sum_to(g: Value, shape: Shape) -> Value:
    """Undoes a broadcast from `shape`."""
    padded: Sequence[Dim] = (1,) * (g.rank - len(shape)) + shape
    axes = [axis for axis, size in enumerate(padded) if size != g.shape[axis]]
    return ops.reshape(ops.reduce(g, "sum", axes, keepdims=True), shape)


@derivative(ops.reshape)
def _reshape(node: Node, at: int, g: Value) -> Value:
    return ops.reshape(g, node.inputs[0].shape)


@derivative(ops.transpose)
def _transpose(node: Node, at: int, g: Value) -> Value:
    return ops.transpose(g, map(node.attrs["axes"].index, range(g.rank)))


@derivative(ops.broadcast)
def _broadcast(node: Node, at: int, g: Value) -> Value:
    return sum_to(g, node.inputs[0].shape)


@derivative(ops.slice)
def _slice(node: Node, at: int, g: Value) -> Value:
    (x,) = node.inputs
    if 0 in g.shape:
        return zeros_like(x)
    for axis, (start, size, step) in enumerate(zip(node.attrs["starts"], g.shape, node.attrs["steps"])):
        if step < 0:
            g, start = ops.flip(g, axis), start + (size - 1) * step
        g = resize(spread(g, axis, abs(step)), axis, start, x.shape[axis])
    return g


@derivative(ops.concat)
def _concat(node: Node, at: int, g: Value) -> Value:
    axis = node.attrs["axis"]
    return ops.narrow(g, axis, ops.concat.starts(node)[at], node.inputs[at].shape[axis])


@derivative(ops.pad)
def _pad(node: Node, at: int, g: Value) -> Value:
    x, pads = node.inputs[0], node.attrs["pads"]
    if at == 0:
        return ops.slice(g, [before for before, _ in pads], x.shape)
    return ops.reduce(ops.select(ops.pad(ops.full(x.shape, False, bool), pads, True), g, 0), "sum")
