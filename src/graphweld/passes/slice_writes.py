"""A long chain of writes to slices becomes a chain of scatters, which the compiler can do in place.

>>> def five_writes(x):
...     for _ in range(5):
...         x = ops.concat([ops.narrow(x, 0, 0, 1), weight(1, 3)], 0)
...     return x
>>> show(five_writes)  # doctest: +ELLIPSIS
before: concat(slice(concat(...)), ...
after:  scatter(scatter(...

A reader turns `out[a:b] = part` into `concat(out[:a], part, out[b:])`. A few of those fuse well, but n of them would
copy the whole tensor n times.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from graphweld import ops
from graphweld.ir import Dim, Node, Region, Value
from graphweld.passes.rewriter import Rule

_LONGEST_FUSED = 4


class _Write(NamedTuple):
    whole: Value
    piece: int  # the operand of the concat that is new
    start: Dim


def find_rewrites(root: Region) -> dict[Node, Rule]:
    """They must run without the rules for views, which would take the concats apart."""
    writes = {node: write for node in root.walk() if node.op is ops.concat and (write := _as_write(node))}
    first: dict[Value, Value] = {}  # for each write's result, the tensor that its chain began with
    chains: dict[Value, list[Node]] = {}
    for node, write in writes.items():
        first[node.output] = first.get(write.whole, write.whole)
        chains.setdefault(first[node.output], []).append(node)
    # A loop's body stands for as many writes as it has steps.
    repeated = {x for node in root.walk() if node.op in (ops.scan, ops.while_loop) for x in _carried(node)}
    return {
        node: partial(_scatter, writes[node])
        for x, chain in chains.items()
        if len(chain) > _LONGEST_FUSED or x in repeated
        for node in chain
    }


def _scatter(write: _Write, concat: Node) -> Value:
    axis, kept = concat.attrs["axis"], concat.inputs[write.piece - 1].node
    assert kept
    whole, part = (ops.move_axis(x, axis, 0) for x in (kept.inputs[0], concat.inputs[write.piece]))
    return ops.move_axis(ops.scatter(whole, [ops.iota(part.shape[0]) + write.start], part), 0, axis)


def _carried(loop: Node) -> Sequence[Value]:
    return loop.attrs["body"].params[1 : 1 + loop.attrs["carried"]]


def _as_write(concat: Node) -> _Write | None:
    """Matches if all the pieces but one are slices of one tensor, and stay where they were in it."""
    axis, shape = concat.attrs["axis"], concat.output.shape
    corner: list[Dim] = [0] * len(shape)
    sources, new = set(), []
    for at, piece in enumerate(concat.inputs):
        cut = piece.made_by(ops.slice)
        if cut and (cut.inputs[0].shape, [*cut.attrs["starts"]], {*cut.attrs["steps"]}) == (shape, corner, {1}):
            sources.add(cut.inputs[0])
        else:
            new.append((at, corner[axis]))
        corner[axis] += piece.shape[axis]
    return _Write(sources.pop(), *new[0]) if len(sources) == len(new) == 1 else None
