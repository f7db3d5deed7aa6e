"""Cotangents that are summed over all the steps of a loop, such as those of its weights.

A sum of products over the steps is one product of stacks. That runs once, after the loop, and near the machine's peak.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TypeAlias

from graphweld import ops
from graphweld.autodiff.rules.contractions import product_like
from graphweld.ir import Region, Value, dims
from graphweld.ir.copying import copy_node

Later: TypeAlias = Callable[[], Value]


class Accumulators:
    """Plans sums of values of a backward body. The loop must carry the sums of `carried`, and stack `stacked`."""

    def __init__(self, body: Region, sequences: Mapping[Value, Value]) -> None:
        # Only a value whose operands have shapes that are known outside the loop can be taken apart.
        local = {str(node.attrs["symbol"]) for node in body.nodes if node.op in (ops.define_size, ops.while_loop)}
        self._inside = {
            value
            for node in body.nodes
            if not any(local & dims.symbols(size) for operand in node.inputs for size in operand.shape)
            for value in node.outputs
        }
        self.stacks = dict(sequences)
        self.sums: dict[Value, Value] = {}
        self.carried: dict[Value, None] = {}
        self.stacked: dict[Value, None] = {}

    def total(self, value: Value, like: Value) -> Later:
        """Sums `value`, a cotangent of `like`. Call it once the loop's results are in `sums` and `stacks`."""
        parts, pending = [], [value]
        while pending:
            term = pending.pop()
            if term in self._inside and (node := term.made_by(ops.add)):
                pending += node.inputs
            else:
                parts.append(self._term(term, like))
        return lambda: functools.reduce(ops.add, [part() for part in parts])

    def _term(self, value: Value, like: Value) -> Later:
        node = value.node
        if node is not None and value in self._inside:
            if node.op in (ops.reshape, ops.transpose, ops.slice, ops.concat, ops.neg):
                parts = [self.total(operand, operand) for operand in node.inputs]
                return lambda: copy_node(node, [part() for part in parts])[0]
            if node.op is ops.matmul:
                a, b = map(self._stack, node.inputs)
                return lambda: product_like(like, _deepened(a(), -1), _deepened(b(), -2))
            if node.op is ops.reduce and node.attrs["kind"] == "sum":
                x, axes = self._stack(node.inputs[0]), [0, *(axis + 1 for axis in node.attrs["axes"])]
                return lambda: ops.reshape(ops.reduce(x(), "sum", axes), value.shape)
            if node.op is ops.scatter and node.attrs["kind"] == "sum" and node.inputs[0].made_by(ops.broadcast):
                return self._scatter(*node.inputs)
            if node.op is ops.broadcast:
                small = self.total(node.inputs[0], node.inputs[0])
                return lambda: ops.broadcast(small(), value.shape)
        self.carried[value] = None
        return lambda: self.sums[value]

    def _scatter(self, x: Value, updates: Value, *indices: Value) -> Later:
        start, rows, places = self.total(x, x), self._stack(updates), [self._stack(index) for index in indices]
        return lambda: ops.scatter(start(), [place() for place in places], rows(), "sum")

    def _stack(self, value: Value) -> Later:
        if value in self._inside and (node := value.made_by(ops.transpose, ops.reshape)):
            whole = self._stack(node.inputs[0])
            if node.op is ops.transpose:
                return lambda: ops.transpose(whole(), [0, *(axis + 1 for axis in node.attrs["axes"])])
            return lambda: ops.reshape(stack := whole(), (stack.shape[0], *value.shape))
        if value not in self.stacks:
            self.stacked[value] = None
        return lambda: self.stacks[value]


def _deepened(stack: Value, depth: int) -> Value:
    """A stack of matrices as one, with the steps joined to the axis that a product sums over."""
    if depth == -1:
        return ops.swap_axes(_deepened(ops.swap_axes(stack), -2))
    return ops.merge_axes(ops.move_axis(stack, 0, -3), stack.rank - 3)
