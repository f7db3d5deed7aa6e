"""ONNX Runtime's searches for an extreme skip a NaN that is not first. Ours find it."""

from __future__ import annotations

from collections.abc import Sequence

from graphweld import ops
from graphweld.ir import Node, Value
from graphweld.ir.copying import copy_node
from graphweld.ir.types import FLOATS


def may_skip_nan(node: Node) -> bool:
    if node.attrs["kind"] not in ("max", "min") or node.inputs[0].dtype not in FLOATS:
        return False
    x = node.inputs[0]
    for op in (ops.select, ops.equal, ops.reduce, ops.select):  # what `with_nan_spread` builds
        spread = x.made_by(ops.broadcast)
        if (source := (spread.inputs[0] if spread else x).made_by(op)) is None:
            return True
        x = source.inputs[0]
    test = x.made_by(ops.equal)
    return test is None or test.inputs[0] is not test.inputs[1]


def with_nan_spread(node: Node, x: Value) -> Sequence[Value] | None:
    """A line with a NaN is replaced: by NaNs, or for a position by numbers whose extremes are where they were."""
    if not may_skip_nan(node):
        return None
    is_number = ops.equal(x, x)
    axes = node.attrs["axes"] if node.op is ops.reduce else node.attrs["axis"]
    other = total = ops.reduce(ops.select(is_number, 0, x), "sum", axes, keepdims=True)
    if node.op is ops.arg_reduce:
        other = ops.select(is_number, ops.scalar(0, x.dtype), 1 if node.attrs["kind"] == "max" else -1)
    return copy_node(node, [ops.select(ops.equal(total, 0), x, other)])
