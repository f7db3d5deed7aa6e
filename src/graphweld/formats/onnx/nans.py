"""ONNX Runtime's searches for an extreme skip a NaN that is not first. Ours find it."""

from __future__ import annotations

from collections.abc import Sequence

from graphweld import ops
from graphweld.constants import splat_value, unbroadcast
from graphweld.ir import Node, Value
from graphweld.ir.copying import copy_node
from graphweld.ir.types import FLOATS


def may_skip_nan(node: Node) -> bool:
    return node.attrs["kind"] in ("max", "min") and node.inputs[0].dtype in FLOATS and not _steps(node.inputs[0])


def _steps(x: Value) -> list[Node]:
    """The nodes that `with_nan_spread` builds, from the last to the first, if such make `x`."""
    steps = []
    for op in (ops.select, ops.equal, ops.reduce, ops.select, ops.equal):
        if (source := unbroadcast(x).made_by(op)) is None:
            return []
        steps.append(source)
        x = source.inputs[0]
    return steps if x is steps[-1].inputs[1] else []


def without_nan_spread(x: Value, axes: tuple[int, ...]) -> Value:
    """What `x` was before its NaNs were spread along these axes, which our own extremes do not need."""
    if not (steps := _steps(x)):
        return x
    choice, is_clean, total, nans, is_number = steps
    source = is_number.inputs[0]
    is_sum = total.attrs["kind"] == "sum" and set(total.attrs["axes"]) == set(axes) and source.shape == x.shape
    has_zeros = splat_value(is_clean.inputs[1]) == splat_value(nans.inputs[1]) == 0
    is_wired = choice.inputs[1] is nans.inputs[2] is source and unbroadcast(choice.inputs[2]) is total.output
    return source if is_sum and has_zeros and is_wired else x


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
