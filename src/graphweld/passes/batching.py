"""Running one node on many frames at once. A value that differs from frame to frame gains a leading axis.

Frames become the batch of a convolution and the rows of a product, so that weights are read once for all of them.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence

from graphweld import ops
from graphweld.ir import Dim, Node, Op, Value, dims
from graphweld.ir.copying import copy_node

Rule = Callable[..., Sequence[Value]]  # (node, frames, *operands), where an operand may or may not have the new axis


def can_batch(node: Node, steady: Container[Value]) -> bool:
    """Whether `batched` serves a primitive, of whose operands those in `steady` are the same for every frame."""
    if node.op in (ops.conv, ops.pad) or "accumulator" in node.attrs:
        return node.inputs[1] in steady
    return node.op in _RULES or isinstance(node.op, ops.Elementwise)


def batched(node: Node, operands: Sequence[Value], frames: Dim) -> Sequence[Value]:
    """The node's results for every frame."""
    return _RULES.get(node.op, _alike)(node, frames, *operands)


def _lifted(node: Node, frames: Dim, operands: Sequence[Value]) -> list[Value]:
    return [ops.broadcast(new, (frames, *old.shape)) for old, new in zip(node.inputs, operands)]


def _alike(node: Node, frames: Dim, *operands: Value) -> Sequence[Value]:
    """For operations whose only change, if any, is that the axes they name move up by one."""
    moved = {"axis": node.attrs["axis"] + 1} if "axis" in node.attrs else {}
    if node.op is ops.reduce:
        moved["axes"] = tuple(axis + 1 for axis in node.attrs["axes"])
    return copy_node(node, _lifted(node, frames, operands), **moved)


def _reshape(node: Node, frames: Dim, x: Value) -> Sequence[Value]:
    return [ops.reshape(x, (frames, *node.output.shape))]


def _transpose(node: Node, frames: Dim, x: Value) -> Sequence[Value]:
    return [ops.transpose(x, [0, *(axis + 1 for axis in node.attrs["axes"])])]


def _broadcast(node: Node, frames: Dim, x: Value) -> Sequence[Value]:
    shape = (frames, *node.output.shape)
    return [ops.broadcast(ops.unsqueeze(x, range(1, 1 + len(shape) - x.rank)), shape)]


def _slice(node: Node, frames: Dim, x: Value) -> Sequence[Value]:
    return [ops.slice(x, (0, *node.attrs["starts"]), (frames, *node.attrs["sizes"]), (1, *node.attrs["steps"]))]


def _pad(node: Node, frames: Dim, x: Value, fill: Value) -> Sequence[Value]:
    return copy_node(node, [x, fill], pads=((0, 0), *node.attrs["pads"]))


def _windowed(node: Node, frames: Dim, x: Value, *weight: Value) -> Sequence[Value]:
    if node.output.rank > len(node.attrs["strides"]):
        x = ops.reshape(x, (frames * x.shape[1], *x.shape[2:]))
    return _reshape(node, frames, *copy_node(node, [x, *weight]))


def _matmul(node: Node, frames: Dim, a: Value, b: Value) -> Sequence[Value]:
    left, right = node.inputs
    if right.rank > 2:
        return _alike(node, frames, a, b)
    if b.rank == 2:
        return copy_node(node, [a, b])
    rows = (dims.product(left.shape[:-1]), left.shape[-1])
    if a.rank == left.rank:  # the weight is on the left
        return _reshape(node, frames, ops.swap_axes(ops.swap_axes(b) @ ops.swap_axes(ops.reshape(a, rows))))
    return _reshape(node, frames, ops.reshape(a, (frames, *rows)) @ b)


def _gather(node: Node, frames: Dim, *operands: Value) -> Sequence[Value]:
    x, (_, *indices) = operands[0], _lifted(node, frames, operands)
    own_frame = [ops.positions(indices[0].shape, 0)] if x.rank > node.inputs[0].rank else []
    return [ops.gather(x, [*own_frame, *indices])]


def _scatter(node: Node, frames: Dim, *operands: Value) -> Sequence[Value]:
    x, updates, *indices = _lifted(node, frames, operands)
    return [ops.scatter(x, [ops.positions(indices[0].shape, 0), *indices], updates, node.attrs["kind"])]


_RULES: dict[Op, Rule] = {
    **dict.fromkeys((ops.concat, ops.reduce, ops.arg_reduce, ops.cumulate, ops.top_k), _alike),
    **dict.fromkeys((ops.conv, ops.pool), _windowed),
    ops.reshape: _reshape,
    ops.transpose: _transpose,
    ops.broadcast: _broadcast,
    ops.slice: _slice,
    ops.pad: _pad,
    ops.matmul: _matmul,
    ops.block_matmul: lambda node, frames, *operands: copy_node(node, operands),  # its weights are constants
    ops.gather: _gather,
    ops.scatter: _scatter,
}
