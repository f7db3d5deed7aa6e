"""Which nodes are unsafe to speculate. A pass must not make one that can fail run where it would not have."""

from __future__ import annotations

from graphweld import ops
from graphweld.ir import Node, dims
from graphweld.ir.types import FLOATS


def can_fail(node: Node) -> bool:
    """Whether some values or sizes could make the node fail."""
    op, types = node.op, [value.type for value in node.inputs]
    if op.has_effect or op in (ops.gather, ops.scatter):
        return True
    if op in (ops.div, ops.rem):
        return node.output.dtype not in FLOATS
    regions = [op.decomposition(*types, **node.attrs)] if isinstance(op, ops.Composite) else node.regions.values()
    if any(can_fail(inner) for region in regions for inner in region.nodes):
        return True
    return not all(map(dims.proves, op.conditions(*types, **node.attrs)))
