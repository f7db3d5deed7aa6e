"""Loop-invariant code motion: what is the same in every step of a loop is computed once, before it.

>>> show(lambda x: ops.scan(lambda _, h, rows: ([h[0] * ops.tanh(x)], []), 5, [x])[0])
before: scan(x, x, {mul(p1, tanh(p2))})
after:  scan(x, x, tanh(x), {mul(p1, p3)})

Only what cannot fail is moved, since the loop may take no step at all.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from graphweld import ops
from graphweld.constants import narrow_source
from graphweld.ir import Expr, Node, Region, Value
from graphweld.ir.copying import copy_node, inline
from graphweld.passes.constant_sinking import captured
from graphweld.passes.rewriter import Rules, nested
from graphweld.passes.speculation import can_fail

RULES = Rules()

# These cost nothing where they are used, but would fill a buffer to be passed in.
_FREE = (ops.constant, ops.iota, ops.size_value, ops.reshape, ops.transpose, ops.broadcast, ops.slice)


@RULES.on(ops.scan, ops.while_loop)
def hoist_invariants(node: Node) -> Sequence[Value] | None:
    body: Region = node.attrs["body"]
    outer = captured(node)
    fixed = body.params[len(body.params) - len(outer) :]
    invariant = _invariant_nodes(body, fixed)
    moved = {n for n in invariant if n.op not in _FREE and narrow_source(n.outputs[0]) is None}
    if not moved:
        return None
    staying = tuple(inner for inner in body.nodes if inner not in moved)
    needed = Region(body.params, staying, body.results).pruned()
    results = tuple(value for value in needed.use_counts() if value.node in moved)
    computed = inline(Region(fixed, tuple(invariant), results).pruned(), outer)
    rest = Region((*body.params, *results), needed.nodes, body.results)
    region = nested([param.type for param in rest.params], lambda params: inline(rest, params))
    return copy_node(node, [*node.inputs, *computed], body=region)


def _invariant_nodes(body: Region, fixed: Sequence[Value]) -> list[Node]:
    steady = set(fixed)
    local_sizes = {name for node in body.nodes for name in _symbols(node.attrs.get("symbol"))}
    found = []
    for node in body.nodes:
        if not node.outputs or not steady.issuperset(node.inputs) or node.regions or not node.op.is_repeatable:
            continue
        if local_sizes.isdisjoint(_symbols(tuple(node.attrs.values()))) and not can_fail(node):
            found.append(node)
            steady.update(node.outputs)
    return found


def _symbols(attr: Any) -> Iterator[str]:
    if isinstance(attr, Expr):
        yield from attr.symbols
    elif isinstance(attr, tuple):
        for item in attr:
            yield from _symbols(item)
