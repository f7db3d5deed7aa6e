"""The sizes that a graph computes with, all of which must fit the 64 bits of an index."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from graphweld.errors import GraphError
from graphweld.ir import Expr, Region, TensorType, dims

LARGEST = 2**62  # leaves room to round a size up


def variable_sizes(region: Region) -> list[Expr]:
    """The expressions in a region's types and attributes. A fixed size that is too large is refused now."""
    found: dict[Expr, None] = {}
    seen: set[TensorType] = set()
    for node in region.walk():
        found |= {size: None for size in _expressions(tuple(node.attrs.values())) if not dims.as_symbol(size)}
        for type in (value.type for value in node.outputs if value.type not in seen):
            seen.add(type)
            sizes = (*type.shape, type.size * type.dtype.itemsize)
            if any(isinstance(size, int) and size >= LARGEST for size in sizes):
                raise GraphError(f"{type} is too large to index", where=node.origin, remedy="Use smaller sizes.")
            found |= dict.fromkeys(_expressions(sizes))
    return list(found)


def _expressions(attr: Any) -> Iterator[Expr]:
    if isinstance(attr, Expr):
        yield attr
    elif isinstance(attr, tuple):
        for item in attr:
            yield from _expressions(item)
