"""Serializes sizes, types and attributes as data that JSON can hold. Nothing in that data is ever executed."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphweld.ir import dims
from graphweld.ir.types import DTYPES, TensorType

_DTYPES = {dtype.name: dtype for dtype in DTYPES}


def serialize(item: Any) -> Any:
    """A tuple becomes a list, and what else JSON lacks becomes an object whose one key names its kind."""
    if item is None or (isinstance(item, bool | int | str) and not isinstance(item, dims.Atom)):
        return item
    if isinstance(item, np.generic):
        return serialize(item.item())
    if isinstance(item, float):
        return {"float": item.hex()}
    if isinstance(item, tuple | list):
        return [serialize(part) for part in item]
    if isinstance(item, np.dtype):
        return {"dtype": item.name}
    if isinstance(item, TensorType):
        return {"type": serialize((item.shape, item.dtype))}
    if isinstance(item, dims.Expr):
        return {"sum": serialize([(factor, *atoms) for atoms, factor in sorted(item.terms.items())])}
    if isinstance(item, dims.Symbol):
        return {"symbol": serialize((item.name, item.low, item.high))}
    if isinstance(item, dims.Call):
        return {item.function: serialize((item.a, item.b))}
    raise TypeError(f"a {type(item).__name__} has no plain form")


def deserialize(data: Any) -> Any:
    """Raises `KeyError`, `TypeError` or `ValueError` for what `serialize` cannot have made."""
    if isinstance(data, list):
        return tuple(map(deserialize, data))
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    return _READERS[kind](deserialize(content))


_READERS: dict[str, Any] = {
    "float": float.fromhex,
    "dtype": _DTYPES.__getitem__,
    "type": lambda parts: TensorType(*parts),
    "sum": lambda terms: sum(map(dims.product, terms), start=0),
    "symbol": lambda parts: dims.symbol(*parts),
    "//": lambda parts: parts[0] // parts[1],
    "min": lambda parts: dims.minimum(*parts),
    "max": lambda parts: dims.maximum(*parts),
}
