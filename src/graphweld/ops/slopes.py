"""Stating a derivative, where that of the formula for a value would be another one, or not finite."""

from __future__ import annotations

from collections.abc import Sequence

from graphweld.errors import GraphError
from graphweld.ir import Node, Region, Value
from graphweld.ir.copying import copy_node, rebuild
from graphweld.ir.types import BOOL, FLOATS
from graphweld.ops.composite import composite
from graphweld.ops.samples import Sample, bools, floats
from graphweld.ops.sources import scalar


@composite(Sample(floats(3, 19), floats(3, 19), floats(19), floats(3, 1), bools(3, 19)))
def with_slopes(y: Value, *pairs: Value) -> Value:
    """`y`, which to differentiation depends only on each `x` of the pairs `x, slope`.

    The cotangent of `x` is that of `y` times the slope, summed to the shape of `x`. A slope of bools is a mask, which
    also holds back a NaN. Slopes are differentiated like any other value, and cost nothing where no gradient is taken.
    """
    if len(pairs) % 2 or any(slope.dtype not in (y.dtype, BOOL) for slope in pairs[1::2]):
        raise GraphError(f"with_slopes needs pairs of a tensor and a slope, which is {y.dtype} or bool")
    return y


@composite(Sample(floats(3, 19), times=2))
def differentiable(y: Value, *sources: Value, times: int) -> Value:
    """`y`, through which only so many derivatives may be taken, by it or by its `sources`."""
    return y


def differentiated_as(y: Value, twin: Value) -> Value:
    """`y`, with the gradient of `twin`, which is not computed."""
    return with_slopes(y, twin, scalar(True, BOOL)) if y.dtype in FLOATS else y


def without_slopes(region: Region) -> Region:
    """The region without the arithmetic that only differentiation reads."""

    def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node.op is with_slopes:
            return inputs[:1]
        return copy_node(node, inputs, **{key: without_slopes(inner) for key, inner in node.regions.items()})

    return rebuild(region, visit).pruned() if any(node.op is with_slopes for node in region.walk()) else region
