"""Matmul batching: slices of one tensor, each multiplied by the same matrix, become slices of a single matmul.

>>> show(lambda x: (lambda w: [ops.narrow(x, 0, step, 1) @ w for step in range(2)])(weight(3, 4)))
before: matmul(slice(x), [3x4]), matmul(slice(x), [3x4])
after:  slice(a), slice(a) where a = matmul(x, [3x4])

This takes the input projection out of an unrolled recurrence, so that its weights are read once and not at each step.
"""

from __future__ import annotations

from collections import defaultdict

from graphweld import ops
from graphweld.ir import Node, Region, Value, dims
from graphweld.passes.rewriter import Rewrites

_FEW_ROWS = 32  # a product with more already runs at full speed


def find_rewrites(root: Region) -> Rewrites:
    groups: dict[tuple[Value, Value], list[Node]] = defaultdict(list)
    for node in root.walk():
        if node.op is ops.matmul and (part := _rows_taken(node)):
            groups[part.inputs[0], node.inputs[1]].append(node)
    return {
        node: _multiply_first
        for (whole, _), nodes in groups.items()
        if dims.proves(sum(node.inputs[0].type.size for node in nodes) - whole.type.size)  # no row is wasted
        for node in nodes
    }


def _rows_taken(matmul: Node) -> Node | None:
    """The slice that gives the left operand, if that is a few whole rows."""
    left, right = matmul.inputs
    part = (reshape.inputs[0] if (reshape := left.made_by(ops.reshape)) else left).made_by(ops.slice)
    if part is None or right.rank != 2 or not dims.proves(_FEW_ROWS - dims.product(left.shape[:-1])):
        return None
    is_whole = part.inputs[0].shape[-1:] == part.output.shape[-1:] == left.shape[-1:]
    return part if is_whole and part.output.rank > 1 and part.attrs["steps"][-1] == 1 else None


def _multiply_first(node: Node) -> Value | None:
    if (part := _rows_taken(node)) is None:
        return None
    whole = ops.matmul(part.inputs[0], node.inputs[1], **node.attrs)  # the engine merges the equal ones
    sizes = *part.attrs["sizes"][:-1], whole.shape[-1]
    return ops.reshape(ops.slice(whole, part.attrs["starts"], sizes, part.attrs["steps"]), node.output.shape)
