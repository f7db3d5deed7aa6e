"""Derivatives of elementwise primitives, which are part of their definitions."""

from __future__ import annotations

from graphweld import ops
from graphweld.autodiff.rules.table import derivative
from graphweld.ir import Node, Value
from graphweld.ops.elementwise import ARITHMETIC


@derivative(*ARITHMETIC, ops.select, ops.cast, ops.bitcast)
def _elementwise(node: Node, at: int, g: Value) -> Value | None:
    assert isinstance(node.op, ops.Elementwise)
    vjp = node.op.vjps and node.op.vjps[at]
    return vjp(g, node.output, *node.inputs) if vjp else None
