"""Reading and writing at positions that are data. A position out of range is an error, never a stray access."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from graphweld.errors import GraphError, RunError
from graphweld.ir import Array, Dim, Op, Shape, TensorType, Value, current
from graphweld.ir.types import DTYPES, F64, FLOATS, I32, I64, INTEGERS, NUMBERS, SIGNED
from graphweld.ops.arithmetic import broadcast_together
from graphweld.ops.elementwise import cast, select
from graphweld.ops.operands import axis_of, common_dtype
from graphweld.ops.samples import Sample, floats, ints
from graphweld.ops.sources import iota
from graphweld.ops.views import broadcast, move_axis, reshape, transpose

INDEX_PROBLEM = "an index is out of range"
INDEX_REMEDY = "Check the inputs that this operation takes its indices from."


def _indexed_shape(op: Op, x: TensorType, indices: Sequence[TensorType]) -> Shape:
    if not 0 < len(indices) <= x.rank or any(index != TensorType(indices[0].shape, I64) for index in indices):
        raise GraphError(f"{op} cannot index {x} with {list(indices)}")
    return (*indices[0].shape, *x.shape[len(indices) :])


def _as_indices(indices: Sequence[Value]) -> list[Value]:
    if not indices or any(index.dtype not in INTEGERS for index in indices):
        raise GraphError(f"indices must be integers, not {[index.type for index in indices]}")
    return broadcast_together([cast(index, I64) for index in indices])


def _check_range(x: Array, indices: Sequence[Array]) -> None:
    for size, index in zip(x.shape, indices):
        if (outside := index[(index < 0) | (index >= size)]).size:
            raise RunError(f"{INDEX_PROBLEM}: {outside.flat[0]} on an axis of size {size}", remedy=INDEX_REMEDY)


class Gather(Op):
    """`x[i, j, ...]`, with one index tensor for each of the leading axes. Negative indices do not wrap."""

    def __call__(self, x: Value, indices: Sequence[Value]) -> Value:
        return current().emit(self, [x, *_as_indices(indices)])[0]

    def infer(self, x: TensorType, *indices: TensorType) -> TensorType:
        return TensorType(_indexed_shape(self, x, indices), x.dtype)

    def evaluate(self, x: Array, *indices: Array) -> Array:
        _check_range(x, indices)
        return x[indices]

    def samples(self) -> Iterable[Sample]:
        yield Sample(floats(7, 19), [ints(2, 3, low=0, high=7, dtype=I32)])
        yield Sample(ints(5, 6), [ints(35, low=0, high=5), ints(2, 1, low=0, high=6)])


class Scatter(Op):
    """A copy of `x` with `updates` combined into `x[i, j, ...]` in order: "set", "sum", "prod", "max" or "min".

    "append" is "set" with a promise: nothing will read those places of `x` again, so compiled code need not copy it.
    """

    _UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}

    def __call__(self, x: Value, indices: Sequence[Value], updates: Value, kind: str = "set") -> Value:
        indices = _as_indices(indices)
        updates = broadcast(updates, _indexed_shape(self, x.type, [index.type for index in indices]))
        return current().emit(self, [x, updates, *indices], kind=kind)[0]

    def infer(self, x: TensorType, updates: TensorType, *indices: TensorType, kind: str) -> TensorType:
        if updates.shape != _indexed_shape(self, x, indices) or kind not in ("set", "append", *self._UFUNCS):
            raise GraphError(f"cannot scatter {updates} into {x} at {list(indices)} by {kind!r}")
        return TensorType(x.shape, common_dtype(self, (x, updates), NUMBERS if kind in ("sum", "prod") else DTYPES))

    def evaluate(self, x: Array, updates: Array, *indices: Array, kind: str) -> Array:
        _check_range(x, indices)
        result = x.astype(F64 if kind == "sum" and x.dtype in FLOATS else x.dtype)
        if kind in ("set", "append"):
            flat = tuple(index.ravel() for index in indices)  # in one dimension, NumPy lets the last write win
            result[flat] = updates.reshape(flat[0].size, *x.shape[len(flat) :])
        else:
            self._UFUNCS[kind].at(result, indices, updates)
        return result

    def samples(self) -> Iterable[Sample]:
        for kind in ("set", "sum", "max"):
            yield Sample(floats(5, 19), [ints(9, low=0, high=5)], floats(9, 19), kind)
        yield Sample(ints(4, 3), [ints(2, 9, low=0, high=4), ints(9, low=0, high=3)], ints(2, 9), "sum")


gather = Gather("gather")
scatter = Scatter("scatter")


def wrap_index(index: Value, size: Dim) -> Value:
    """An int64 index in which negative values count from the end."""
    (wide,) = _as_indices([index])
    return select(wide < 0, wide + size, wide) if index.dtype in SIGNED else wide


def positions(shape: Sequence[Dim], axis: int) -> Value:
    """Each element's own index along `axis`, ready to broadcast to `shape`."""
    axis = axis_of(axis, len(shape))
    return reshape(iota(shape[axis]), [size if at == axis else 1 for at, size in enumerate(shape)])


def take(x: Value, index: Value, axis: int) -> Value:
    """NumPy's `take`: the index's axes replace `axis`."""
    axis = axis_of(axis, x.rank)
    found = gather(move_axis(x, axis, 0), [index])
    before = range(index.rank, index.rank + axis)
    return transpose(found, [*before, *range(index.rank), *range(before.stop, found.rank)])


def indices_along(index: Value, axis: int) -> list[Value]:
    """Indices for `gather` or `scatter` that follow `index` along `axis`, and stay in place along the others."""
    return [index if at == axis_of(axis, index.rank) else positions(index.shape, at) for at in range(index.rank)]


def take_along(x: Value, index: Value, axis: int) -> Value:
    """PyTorch's `gather`: the result has the index's shape."""
    if index.rank != x.rank:
        raise GraphError(f"the index {index.type} must have the rank of {x.type}")
    return gather(x, indices_along(index, axis))
