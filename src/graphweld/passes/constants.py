"""What rules can learn about a value at compile time."""

from __future__ import annotations

from typing import Any

from graphweld import ops
from graphweld.ir import Array, Value
from graphweld.ir.types import FLOATS, NARROW_FLOATS

# A constant with more elements than this is a weight: it is not read without need, and stays as narrow as it is.
_LARGE = 4096


def is_large(array: Array) -> bool:
    return array.size > _LARGE


def unbroadcast(value: Value) -> Value:
    """What `value` repeats, or `value` itself."""
    return node.inputs[0] if (node := value.made_by(ops.broadcast)) else value


def literal(value: Value) -> Array | None:
    """The array of a constant."""
    return node.attrs["value"] if (node := value.made_by(ops.constant)) else None


def known(value: Value) -> Array | None:
    """An array that broadcasts to `value`, if that is a constant or a broadcast of one."""
    return literal(unbroadcast(value))


def uniform(value: Value) -> Any:
    """The Python number that every element of `value` is known to equal, or None."""
    array = known(value)
    if array is None or not array.size or is_large(array):
        return None
    first = array.flat[0]
    return first.item() if array.size == 1 or (array == first).all() else None


def narrow_source(value: Value) -> Value | None:
    """The 16-bit constant of which `value` is a widened copy."""
    node = value.made_by(ops.cast)
    if node is None or value.dtype not in FLOATS - NARROW_FLOATS:
        return None
    (source,) = node.inputs
    return source if source.dtype in NARROW_FLOATS and source.made_by(ops.constant) else None
