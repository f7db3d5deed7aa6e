"""Checks on operands and axes that many operations share."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from graphweld.errors import GraphError
from graphweld.ir import Dim, DType, Op, TensorType, current


def axis_of(axis: int, rank: int) -> int:
    """`axis` counted from the front."""
    if not -rank <= axis < rank:
        raise GraphError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return int(axis) % rank


def axes_of(axes: int | Iterable[int] | None, rank: int) -> tuple[int, ...]:
    """Distinct axes in rising order; None is all of them."""
    listed = range(rank) if axes is None else axes if isinstance(axes, Iterable) else [axes]
    found = sorted(axis_of(axis, rank) for axis in listed)
    if len(set(found)) != len(found):
        raise GraphError(f"the axes {found} repeat")
    return tuple(found)


def common_dtype(op: Op, types: Iterable[TensorType], allowed: Collection[DType]) -> DType:
    dtypes = list(dict.fromkeys(type.dtype for type in types))
    if len(dtypes) != 1:
        raise GraphError(f"{op} needs operands of one dtype, not {' and '.join(map(str, dtypes))}")
    if dtypes[0] not in allowed:
        raise GraphError(f"{op} is not defined for {dtypes[0]}")
    return dtypes[0]


def same_size(a: Dim, b: Dim, problem: str) -> Dim:
    """Insists that two sizes are equal, at run time if need be, and returns the one that is simpler to write."""
    if a != b:
        current().require(a - b, problem)
        current().require(b - a, problem)
    return min(a, b, key=lambda size: (not isinstance(size, int), len(str(size)), str(size)))
