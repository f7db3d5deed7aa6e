"""Operations on tensors of more than five axes, which Core ML lacks, as operations on tensors with merged axes.

Each substitute reshapes its operands and its result. The reshapes between two of them meet and cancel, so a tensor of
many axes is left only as an input, an output, a missing constant or a block's variable, and there it is refused.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial

from graphweld import ops
from graphweld.formats.mil.builder import MOST_AXES
from graphweld.formats.mil.emission import MIL, has_too_many_axes
from graphweld.formats.writing.dialect import Substitute
from graphweld.ir import Dim, Node, Op, Shape, Value, dims
from graphweld.ir.copying import copy_node
from graphweld.ops.arithmetic import Elementwise


def _narrower(*replaced: Op) -> Callable[[Substitute], Substitute]:
    def register(function: Substitute) -> Substitute:
        return MIL.substitute(*replaced)(lambda node, *xs: function(node, *xs) if has_too_many_axes(node) else None)

    return register


def _merged(shape: Shape) -> Shape:
    """`shape`, with as many of its leading axes joined as it takes."""
    count = len(shape) - MOST_AXES + 1
    return (dims.product(shape[:count]), *shape[count:]) if count > 1 else shape


def _around(x: Value, axis: int) -> Value:
    """`x` with three axes, of which `axis` is the middle one."""
    return ops.reshape(x, (dims.product(x.shape[:axis]), x.shape[axis], dims.product(x.shape[axis + 1 :])))


def _along(x: Value, axis: int, function: Callable[[Value], Value]) -> Value:
    """Applies a function that changes only the middle one of three axes."""
    y = function(_around(x, axis))
    return ops.reshape(y, (*x.shape[:axis], y.shape[1], *x.shape[axis + 1 :]))


@_narrower(*(op for op in vars(ops).values() if isinstance(op, Elementwise)), ops.matmul, ops.top_k)
def _over_leading_axes(node: Node, *operands: Value) -> Sequence[Value]:
    results = copy_node(node, [ops.reshape(x, _merged(x.shape)) for x in operands])
    return [ops.reshape(y, wanted.shape) for y, wanted in zip(results, node.outputs)]


@_narrower(ops.constant)
def _constant(node: Node) -> Value:
    array = node.attrs["value"].reshape(_merged(node.output.shape))
    return ops.reshape(ops.constant(array, name=node.attrs["name"]), node.output.shape)


@_narrower(ops.broadcast)
def _broadcast(node: Node, x: Value) -> Value:
    shape = node.output.shape
    if x.type.size == 1:
        return ops.reshape(ops.broadcast(ops.reshape(x, ()), _merged(shape)), shape)
    x = ops.unsqueeze(x, range(len(shape) - x.rank))
    for axis, size in enumerate(shape):
        x = _along(x, axis, partial(_stretched, size=size))
    return x


def _stretched(x: Value, size: Dim) -> Value:
    return ops.broadcast(x, (x.shape[0], size, x.shape[2]))


@_narrower(ops.transpose)
def _transpose(node: Node, x: Value) -> Value:
    """Axes that stay neighbours are merged. While too many are left, the next one goes to its place by itself."""
    order = [axis for axis in node.attrs["axes"] if x.shape[axis] != 1]
    following = dict(itertools.pairwise(sorted(order)))
    wanted: list[list[int]] = []
    for axis in order:
        if wanted and following.get(wanted[-1][-1]) == axis:
            wanted[-1].append(axis)
        else:
            wanted.append([axis])
    rest, shape = sorted(wanted), x.shape

    def size(runs: list[list[int]]) -> Dim:
        return dims.product(shape[axis] for run in runs for axis in run)

    placed: list[list[int]] = []
    while len(rest) + bool(placed) > MOST_AXES:
        at = rest.index(wanted[len(placed)])
        if at:
            parts = placed, rest[:at], rest[at : at + 1], rest[at + 1 :]
            x = ops.transpose(ops.reshape(x, map(size, parts)), (0, 2, 1, 3))
        placed.append(rest.pop(at))
    head = [size(placed)] if placed else []
    x = ops.reshape(x, (*head, *(size([run]) for run in rest)))
    axes = (*range(len(head)), *(len(head) + rest.index(run) for run in wanted[len(placed) :]))
    return ops.reshape(ops.transpose(x, axes), node.output.shape)


@_narrower(ops.slice)
def _slice(node: Node, x: Value) -> Value:
    for axis, (start, size, step) in enumerate(zip(node.attrs["starts"], node.attrs["sizes"], node.attrs["steps"])):
        x = _along(x, axis, partial(ops.narrow, axis=1, start=start, size=size, step=step))
    return x


@_narrower(ops.concat)
def _concat(node: Node, *parts: Value) -> Value:
    return ops.reshape(ops.concat([_around(x, node.attrs["axis"]) for x in parts], 1), node.output.shape)


@_narrower(ops.reduce)
def _reduce(node: Node, x: Value) -> Value:
    for axis in node.attrs["axes"]:
        x = _along(x, axis, lambda rows: copy_node(node, [rows], axes=(1,))[0])
    return x


@_narrower(ops.arg_reduce, ops.cumulate)
def _over_one_axis(node: Node, x: Value) -> Value:
    return _along(x, node.attrs["axis"], lambda rows: copy_node(node, [rows], axis=1)[0])


def _as_rows(x: Value, count: int) -> Value:
    """A matrix whose rows stand for the first `count` axes."""
    return ops.reshape(x, (dims.product(x.shape[:count]), dims.product(x.shape[count:])))


@_narrower(ops.gather)
def _gather(node: Node, x: Value, index: Value, *others: Value) -> Value | None:
    if others:
        return None
    return ops.reshape(ops.gather(_as_rows(x, 1), [ops.reshape(index, [index.type.size])]), node.output.shape)


@_narrower(ops.scatter)
def _scatter(node: Node, x: Value, updates: Value, index: Value, *others: Value) -> Value | None:
    if others or index.rank != 1:
        return None
    return ops.reshape(copy_node(node, [_as_rows(x, 1), _as_rows(updates, 1), index])[0], x.shape)
