"""Convolutions, matmuls and linear layers seen alike: an input times a weight, giving channels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.array_utils import byte_bounds

from graphweld import ops
from graphweld.constants import literal, narrow_source
from graphweld.ir import Array, Node, Region, Value
from graphweld.ir.copying import copy_node


@dataclass(frozen=True)
class LinearLayer:
    node: Node
    weight_axis: int  # where the output channels are in the weight
    axis: int  # and in the result

    @classmethod
    def of(cls, node: Node) -> LinearLayer | None:
        if "accumulator" in node.attrs:
            return None  # its weights stay narrow, so nothing is folded into them
        if node.op is ops.conv:
            return cls(node, 0, 1)
        if node.op is ops.matmul:
            return cls(node, node.inputs[1].rank - 1, node.output.rank - 1)
        if node.op is ops.linear and node.inputs[1].rank == 2:
            is_per_channel = all(bias.shape == node.inputs[1].shape[:1] for bias in node.inputs[2:])
            return cls(node, 0, node.output.rank - 1) if is_per_channel else None
        return None

    @property
    def bias(self) -> Value | None:
        return self.node.inputs[2] if len(self.node.inputs) > 2 else None

    @property
    def weight(self) -> Array | None:
        """The constant weight as it is stored, which may be narrower than the operand."""
        return literal(narrow_source(self.node.inputs[1]) or self.node.inputs[1])

    def with_weight(self, weight: Array, bias: Value | None = None) -> Value:
        """Builds the operation with another weight, and with this bias in place of its own."""
        x = self.node.inputs[0]
        operand = ops.cast(ops.constant(weight), x.dtype)
        if self.node.op is ops.linear:
            return ops.linear(x, operand, bias)
        assert bias is None
        return copy_node(self.node, [x, operand])[0]


def regions_of(root: Region) -> Iterator[Region]:
    yield root
    for node in root.walk():
        yield from node.regions.values()


# Deciding exactly whether two strided arrays overlap can take very long. Past this much work, they are taken to.
_OVERLAP_WORK = 1000


class WeightUses:
    """Knows which weights have one use. Changing any other would leave the model with two copies of it."""

    def __init__(self, root: Region) -> None:
        self._uses = {value: n for region in regions_of(root) for value, n in region.use_counts().items()}
        self._arrays = [node.attrs["value"] for node in root.walk() if node.op is ops.constant]
        self._starts, self._ends = np.array([byte_bounds(a) for a in self._arrays], np.uint64).reshape(-1, 2).T

    def has_one_use(self, layer: LinearLayer) -> bool:
        operand, weight = layer.node.inputs[1], layer.weight
        if weight is None or self._uses[operand] > 1 or self._uses[narrow_source(operand) or operand] > 1:
            return False
        start, end = byte_bounds(weight)
        near = np.flatnonzero((self._starts < end) & (self._ends > start))
        try:
            return sum(np.shares_memory(weight, self._arrays[at], _OVERLAP_WORK) for at in near) <= 1  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return False
