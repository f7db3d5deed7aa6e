"""Random bits as a function of one counter, so that a checkpoint holds all the state of dropout."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from graphweld import ops
from graphweld.ir import Builder, Node, Region, TensorType, Value
from graphweld.ir.copying import copy_node, inline
from graphweld.ir.types import U64

KEY = TensorType((), U64)


def is_random(region: Region) -> bool:
    return any(node.op is ops.entropy for node in region.walk())


def keyed(region: Region, is_loop_body: bool = False) -> Region:
    """The region with a key as its last parameter. Each draw is a hash of the key and of its own place in the run."""
    draws = itertools.count()

    def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node.op is not ops.entropy and not any(map(is_random, node.regions.values())):
            return copy_node(node, inputs)
        bits = _mixed(key, ops.scalar(next(draws), U64))
        if node.op is ops.entropy:
            return [bits]
        inner = {name: keyed(each, node.op is not ops.branch) for name, each in node.regions.items()}
        return copy_node(node, [*inputs, bits], **inner)

    with Builder() as builder:
        params, key = [builder.parameter(param.type) for param in region.params], builder.parameter(KEY)
        if is_loop_body:
            key = _mixed(key, ops.cast(params[0], U64))
        return builder.finish(inline(region, params, visit))


def _mixed(key: Value, number: Value) -> Value:
    """Item `number` of the SplitMix64 sequence that starts at `key`."""
    bits = key + (number + 1) * 0x9E3779B97F4A7C15
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ ops.shift_right(bits, shift)) * factor
    return bits ^ ops.shift_right(bits, 31)
