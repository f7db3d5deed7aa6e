"""Undoing the steps that spelling an operation and reading it back add, so that a second trip changes nothing."""

from __future__ import annotations

from collections.abc import Callable

from graphweld import ops
from graphweld.formats.writing.spelling import filling
from graphweld.ir import Node, Op, Value, dims
from graphweld.ir.types import INTEGERS


def tidied(node: Node, *operands: Value) -> Value | None:
    """A simpler way to the node's result, if there is one."""
    return _RULES[node.op](node, *operands) if node.op in _RULES else None


def _reshape(node: Node, x: Value) -> Value | None:
    earlier = x.made_by(ops.reshape)
    return earlier and ops.reshape(earlier.inputs[0], node.output.shape)


def _broadcast(node: Node, x: Value) -> Value | None:
    earlier = x.made_by(ops.broadcast)
    return earlier and ops.broadcast(earlier.inputs[0], node.output.shape)


def _divide(node: Node, a: Value, b: Value) -> Value | None:
    return a if filling(b) == 1 else None


def _multiply(node: Node, a: Value, b: Value) -> Value | None:
    """A dialect that pools by averaging spells a sum as the average times the window's size."""
    if (quotient := a.made_by(ops.div)) and (pool := quotient.inputs[0].made_by(ops.pool)):
        taps = dims.product(pool.attrs["sizes"])
        if a.dtype not in INTEGERS and filling(b) == filling(quotient.inputs[1]) == taps:
            return pool.output
    return a if filling(b) == 1 else None


def _add(node: Node, a: Value, b: Value) -> Value | None:
    return a if a.dtype in INTEGERS and filling(b) == 0 else None


def _gather(node: Node, x: Value, *indices: Value) -> Value | None:
    """One known index is a slice."""
    source = indices[0].made_by(ops.constant)
    if len(indices) > 1 or source is None or source.attrs["name"] is not None or source.attrs["value"].size != 1:
        return None
    place = source.attrs["value"].item()
    is_inside = place >= 0 and dims.proves(x.shape[0] - place - 1)
    return ops.reshape(ops.narrow(x, 0, place, 1), node.output.shape) if is_inside else None


_RULES: dict[Op, Callable[..., Value | None]] = {
    ops.reshape: _reshape,
    ops.broadcast: _broadcast,
    ops.div: _divide,
    ops.mul: _multiply,
    ops.add: _add,
    ops.gather: _gather,
}
