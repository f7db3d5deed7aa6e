"""Convolutions or matmuls of one input by constant weights become one wider operation, and slices of its channels.

>>> show(lambda x: [ops.tanh(x @ weight(3, 4) + 1), x @ weight(3, 5)])
before: tanh(add(matmul(x, [3x4]), 1)), matmul(x, [3x5])
after:  tanh(add(slice(a), 1)), slice(a) where a = matmul(x, [3x9])

The input is then read once. Each slice keeps its own bias and activation.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from functools import partial

import numpy as np

from graphweld import ops
from graphweld.ir import Array, Node, Region, Value
from graphweld.ir.types import NARROW_FLOATS
from graphweld.passes.engine import Plan
from graphweld.passes.products import Product, Weights


def plan(root: Region) -> Plan:
    groups: dict[Hashable, list[Product]] = defaultdict(list)
    for product in filter(None, map(Product.of, root.walk())):
        node, weight = product.node, product.weight
        if product.bias is not None and node.output.dtype in NARROW_FLOATS:
            continue  # under the strict precision, adding the bias apart would round once more
        if weight is not None and weight.size and node.attrs.get("groups", 1) == 1:
            others = weight.shape[: product.weight_axis] + weight.shape[product.weight_axis + 1 :]
            window = tuple(node.attrs.items()) if node.op is ops.conv else ()
            groups[node.op, node.inputs[0], window, others, weight.dtype].append(product)
    candidates = [group for group in groups.values() if len(group) > 1]
    if not candidates:
        return {}
    found: Plan = {}
    weights = Weights(root)
    for group in candidates:
        members = list(filter(weights.is_private, group))
        if len(members) > 1:
            combined, start = _Combined([member.weight for member in members]), 0
            for member, weight in zip(members, combined.weights):
                found[member.node] = partial(combined.part, start=start)
                start += weight.shape[member.weight_axis]
    return found


class _Combined:
    """The wide operation, built where the first of its parts stood."""

    def __init__(self, weights: list[Array]) -> None:
        self.weights = weights
        self._result: Value | None = None

    def part(self, node: Node, start: int) -> Value:
        product = Product.of(node)
        assert product is not None
        if self._result is None:
            self._result = product.with_weight(np.concatenate(self.weights, product.weight_axis))
            self.weights.clear()
        part = ops.narrow(self._result, product.axis, start, node.output.shape[product.axis])
        return part if product.bias is None else part + product.bias
