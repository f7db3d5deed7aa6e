"""Horizontal fusion: convolutions or matmuls of one input by constant weights become slices of a single wider one.

>>> show(lambda x: [ops.tanh(x @ weight(3, 4) + 1), x @ weight(3, 5)])
before: tanh(add(matmul(x, [3x4]), 1)), matmul(x, [3x5])
after:  tanh(add(slice(a), 1)), slice(a) where a = matmul(x, [3x9])

The input is then read once. Each slice keeps its own bias and activation.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from functools import partial

from graphweld import ops
from graphweld.ir import Array, Node, Region, Value
from graphweld.ir.types import NARROW_FLOATS
from graphweld.passes.linear_layers import LinearLayer, WeightUses
from graphweld.passes.rewriter import Rewrites
from graphweld.rearranging import concatenated

_WIDE_COLUMNS, _WIDE_BYTES = 1536, 3 << 20


def find_rewrites(root: Region) -> Rewrites:
    groups: dict[Hashable, list[LinearLayer]] = defaultdict(list)
    for layer in filter(None, map(LinearLayer.of, root.walk())):
        node, weight = layer.node, layer.weight
        if layer.bias is not None and node.output.dtype in NARROW_FLOATS:
            continue  # under the strict precision, adding the bias apart would round once more
        if weight is not None and weight.size and not _is_wide(layer, weight) and node.attrs.get("groups", 1) == 1:
            others = weight.shape[: layer.weight_axis] + weight.shape[layer.weight_axis + 1 :]
            window = tuple(node.attrs.items()) if node.op is ops.conv else ()
            groups[node.op, node.inputs[0], window, others, weight.dtype].append(layer)
    candidates = [group for group in groups.values() if len(group) > 1]
    if not candidates:
        return {}
    found: Rewrites = {}
    weights = WeightUses(root)
    for group in candidates:
        members = list(filter(weights.has_one_use, group))
        if len(members) > 1:
            combined, start = _Combined([member.weight for member in members]), 0
            for member, weight in zip(members, combined.weights):
                found[member.node] = partial(combined.part, start=start)
                start += weight.shape[member.weight_axis]
    return found


def _is_wide(layer: LinearLayer, weight: Array) -> bool:
    """Such a product gains nothing to repay copying its weight."""
    return weight.shape[layer.weight_axis] >= _WIDE_COLUMNS and weight.nbytes >= _WIDE_BYTES


class _Combined:
    """The wide operation, built where the first of its parts stood."""

    def __init__(self, weights: list[Array]) -> None:
        self.weights = weights
        self._result: Value | None = None

    def part(self, node: Node, start: int) -> Value:
        layer = LinearLayer.of(node)
        assert layer is not None
        if self._result is None:
            self._result = layer.with_weight(concatenated(self.weights, layer.weight_axis))
            self.weights.clear()
        part = ops.narrow(self._result, layer.axis, start, node.output.shape[layer.axis])
        return part if layer.bias is None else part + layer.bias
