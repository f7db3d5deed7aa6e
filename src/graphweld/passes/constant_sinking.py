"""Constant sinking: the constant operands of a branch or a loop move inside it, to be folded and packed there.

>>> show(lambda x: (lambda w: ops.scan(lambda _, h, rows: ([h[0] @ ops.swap_axes(w)], []), 5, [x])[0])(weight(3, 3)))
before: scan(x, [3x3], {matmul(p1, transpose(p2))})
after:  scan(x, {matmul(p1, [3x3])})
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphweld import ops
from graphweld.constants import broadcast_literal, narrow_source, unbroadcast
from graphweld.ir import Node, Region, Value
from graphweld.ir.copying import copy_node, inline
from graphweld.passes.rewriter import Rules, nested

RULES = Rules()


def captured(node: Node) -> tuple[Value, ...]:
    """The operands of a branch or a loop that its regions see unchanged, as their last parameters."""
    flags = 0 if node.op is ops.scan else 1
    return node.inputs[flags + node.attrs.get("carried", 0) + node.attrs.get("scanned", 0) :]


@RULES.on(ops.branch, ops.scan, ops.while_loop)
def move_constants_inside(node: Node) -> Sequence[Value] | None:
    return sink(node, lambda v: broadcast_literal(v) is not None or narrow_source(unbroadcast(v)) is not None)


def sink(node: Node, is_constant: Callable[[Value], bool]) -> Sequence[Value] | None:
    """Also merges operands that are the same value."""
    outer = captured(node)
    passed = list(dict.fromkeys(v for v in outer if not is_constant(v)))
    if len(passed) == len(outer):
        return None

    def close(region: Region) -> Region:
        own = region.params[: -len(outer)]

        def build(params: list[Value]) -> Sequence[Value]:
            inside = dict(zip(passed, params[len(own) :]))
            return inline(region, [*params[: len(own)], *(inside.get(v) or _remake(v) for v in outer)])

        return nested([value.type for value in (*own, *passed)], build)

    regions = {key: close(region) for key, region in node.regions.items()}
    return copy_node(node, [*node.inputs[: -len(outer)], *passed], **regions)


def _remake(value: Value) -> Value:
    """Builds a constant again, from the arrays that it is made of."""
    node = value.node
    assert node is not None
    if node.op is ops.constant:
        return ops.constant(node.attrs["value"])
    return copy_node(node, [_remake(x) for x in node.inputs])[0]
