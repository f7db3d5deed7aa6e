"""Broadcasting in which a variable size may turn out to be 1.

The graph's own operations repeat only a literal 1, and insist that other sizes are equal. `stretched` makes them equal
first, by reading an operand's first element all along an axis that has only one.

Two kinds of size are still required to be equal, so that a deep model keeps its kernels and its plain shapes: those
that follow a product or an embedding, and two expressions of one symbol, such as `n` and `min(n, 512)`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from graphweld import ops
from graphweld.formats.common.sizes import ancestors
from graphweld.ir import Builder, Dim, Node, Value, current, dims
from graphweld.ir.types import I64
from graphweld.ops.operands import same_size

_PRODUCTS = (ops.matmul, ops.block_matmul, ops.linear, ops.conv, ops.attention, ops.lstm, ops.gru, ops.rnn)

# For each graph: the sizes that stand for the broadcast of several others, and those others.
_joints: WeakKeyDictionary[Builder, dict[Dim, frozenset[Dim]]] = WeakKeyDictionary()


def stretched(operands: Sequence[Value], kept: int = 0) -> list[Value]:
    """The operands, ready for an operation that broadcasts all but their last `kept` axes."""
    results = list(operands)
    for axis in reversed(range(-max(x.rank for x in operands), -kept)):  # so that gathers come last, and are fused
        meeting = {at: x for at, x in enumerate(operands) if x.rank >= -axis and x.shape[axis] != 1}
        sizes = list(dict.fromkeys(x.shape[axis] for x in meeting.values()))
        if len(sizes) < 2 or all(isinstance(size, int) for size in sizes):
            continue
        problem = f"the shapes {' and '.join(str(list(x.shape)) for x in operands)} do not broadcast"
        firm = [x.shape[axis] for x in meeting.values() if _follows_layer(x)]
        target, equal = _broadcast_size(sizes, firm, problem)
        for at, x in meeting.items():
            if x.shape[axis] not in equal:
                results[at] = _stretch(results[at], x.rank + axis, target, problem)
    return results


def expand(x: Value, shape: Sequence[Dim]) -> Value:
    """`x`, broadcast together with a tensor of this shape."""
    target, problem = list(shape), f"{x.type} cannot be expanded to {list(shape)}"
    for axis in reversed(range(-min(len(target), x.rank), 0)):
        have, want = x.shape[axis], target[axis]
        if have != want and 1 not in (have, want):
            target[axis], equal = _broadcast_size([have, want], [], problem)
            if want not in equal:
                _require_one_or(want, target[axis], problem)
            if have not in equal:
                x = _stretch(x, x.rank + axis, target[axis], problem)
    return ops.broadcast(x, ops.broadcast_shape(x.shape, target))


def _broadcast_size(sizes: Sequence[Dim], firm: Sequence[Dim], problem: str) -> tuple[Dim, set[Dim]]:
    """The size of the result, and those of `sizes` that must equal it. The `firm` ones do not stretch."""
    long = [size for size in sizes if not _is_at_most_one(size)] or sizes[:1]
    anchors = [size for size in long if isinstance(size, int) or size in firm]
    target, *others = dict.fromkeys([*anchors, *long])
    equal = {target}
    for size in others:
        if size in anchors or _are_related(size, target):
            equal.add(size)
            target = same_size(target, size, problem)
        elif not anchors and (joint := _joint(target, size)) != target:
            target, equal = joint, {joint}
    return target, equal


def _is_at_most_one(size: Dim) -> bool:
    return not isinstance(size, int) and dims.proves(1 - size)


def _members(size: Dim) -> frozenset[Dim]:
    return _joints.get(current().root, {}).get(size) or frozenset([size])


def _are_related(a: Dim, b: Dim) -> bool:
    ours, theirs = _members(a), _members(b)
    return any(dims.symbols(m) & dims.symbols(n) for m in ours - theirs for n in theirs - ours)


def _joint(a: Dim, b: Dim) -> Dim:
    """The largest, or 0 if any is 0. It is written from the set of members, so that meeting one again adds nothing."""
    members = _members(a) | _members(b)
    most, least = (functools.reduce(pick, sorted(members, key=str)) for pick in (dims.maximum, dims.minimum))
    joint = dims.minimum(most, dims.product(members) if len(members) == 2 else most * least)
    _joints.setdefault(current().root, {})[joint] = members
    return joint


def _require_one_or(size: Dim, target: Dim, problem: str) -> None:
    is_one, is_equal = (dims.minimum(size - other, other - size) for other in (1, target))
    ops.require(dims.maximum(is_one, is_equal), problem)


def _stretch(x: Value, axis: int, target: Dim, problem: str) -> Value:
    size = x.shape[axis]
    _require_one_or(size, target, problem)
    if _is_at_most_one(size):
        return _padded_to_one(x, axis)
    if any(later != 1 for later in x.shape[axis + 1 :]):
        return ops.take(x, ops.minimum(ops.iota(target), size - 1), axis)
    # Along the innermost axis a gather would load one element at a time. So `x` is seen as one whole row or as none,
    # which loads vectors under a mask that never changes.
    count = dims.maximum(1 + dims.minimum(size - target, target - size), 0)
    shape = (*x.shape[:axis], target, *x.shape[axis + 1 :])
    rows = ops.reshape(ops.narrow(x, axis, 0, count * target), (*shape[:axis], count, *shape[axis:]))
    first = _padded_to_one(ops.narrow(x, axis, 0, dims.minimum(size, 1)), axis)
    return ops.select(ops.scalar(count, I64) > 0, ops.reshape(_padded_to_one(rows, axis), shape), first)


def _padded_to_one(x: Value, axis: int) -> Value:
    padded = ops.pad(x, [(0, 1 - x.shape[axis] if at == axis else 0) for at in range(x.rank)])
    return ops.relabel(padded, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))


def _follows_layer(x: Value) -> bool:
    def is_layer(node: Node) -> bool:
        is_embedding = node.op is ops.gather and node.inputs[0].type.is_static and node.inputs[0].rank > 1
        return node.op in _PRODUCTS or is_embedding or bool(node.regions)

    return any(value.node and is_layer(value.node) for value in ancestors(x))
