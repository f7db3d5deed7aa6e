"""Operators that read or write at positions that are data."""

from __future__ import annotations

from graphweld import ops
from graphweld.formats import common
from graphweld.formats.known import known
from graphweld.formats.onnx.operations.table import rule
from graphweld.formats.onnx.sizes import as_size, elements, sizes, vector
from graphweld.formats.tables import choose
from graphweld.ir import Value
from graphweld.ir.types import F64, FLOATS, I64
from graphweld.ops.operands import axis_of

_COMBINATIONS = {"none": "set", "add": "sum", "mul": "prod", "max": "max", "min": "min"}


@rule("Gather")
def gather(data: Value, indices: Value, axis: int = 0) -> Value:
    extent = data.shape[axis]
    if indices.type.size == 1 and indices.made_by(ops.constant) and (array := known(indices)) is not None:
        place, axis = int(array.item()), axis_of(axis, data.rank)
        row = ops.narrow(data, axis, place + extent if place < 0 else place, 1)
        return ops.reshape(row, (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]))
    return ops.take(data, ops.wrap_index(indices, extent), axis)


@rule("GatherElements")
def gather_elements(data: Value, indices: Value, axis: int = 0) -> Value:
    return ops.gather(data, ops.indices_along(ops.wrap_index(indices, data.shape[axis]), axis))


rule("GatherND")(common.gather_nd)


def _scattered(data: Value, places: list[Value], updates: Value, reduction: str) -> Value:
    if reduction != "mean":
        return ops.scatter(data, places, updates, choose("reduction", reduction, _COMBINATIONS))
    wide = F64 if data.dtype in FLOATS else I64
    sums = ops.scatter(ops.cast(data, wide), places, ops.cast(updates, wide), "sum")
    counts = ops.scatter(ops.full(data.shape, 1, wide), places, ops.scalar(1, wide), "sum")
    return ops.cast(sums / counts if wide == F64 else common.floor_divide(sums, counts), data.dtype)


@rule("ScatterElements", "Scatter")
def scatter_elements(data: Value, indices: Value, updates: Value, axis: int = 0, reduction: str = "none") -> Value:
    places = ops.indices_along(ops.wrap_index(indices, data.shape[axis]), axis)
    return _scattered(data, places, updates, reduction)


@rule("ScatterND")
def scatter_nd(data: Value, indices: Value, updates: Value, reduction: str = "none") -> Value:
    if places := common.coordinates(indices, data.shape):
        return _scattered(data, places, updates, reduction)
    return ops.squeeze(
        _scattered(ops.unsqueeze(data, 0), [ops.full(indices.shape[:-1], 0, I64)], updates, reduction), 0
    )


@rule("TensorScatter")
def tensor_scatter(
    past_cache: Value, update: Value, write_indices: Value | None = None, axis: int = -2, mode: str = "linear"
) -> Value:
    cache, rows = ops.move_axis(past_cache, axis, 1), ops.move_axis(update, axis, 1)
    places = ops.positions(rows.shape[:2], 1)
    places = places if write_indices is None else places + ops.unsqueeze(write_indices, 1)
    if choose("mode", mode, {"linear": False, "circular": True}):
        places = ops.rem(places, cache.shape[1])
    return ops.move_axis(ops.scatter(cache, [ops.positions(rows.shape[:2], 0), places], rows), 1, axis)


@rule("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, axis: int = -1) -> Value:
    (count,), (off, on) = sizes(ops.cast(depth, I64)), ops.split(values, 0, [1, 1])
    return common.one_hot(ops.wrap_index(ops.cast(indices, I64), count), count, axis, on, off)


@rule("NonZero")
def non_zero(X: Value) -> Value:
    return ops.stack(common.nonzero(X), 0) if X.rank else ops.full((0, *common.flat_nonzero(X).shape), 0, I64)


@rule("Compress")
def compress(input: Value, condition: Value, axis: int | None = None) -> Value:
    data = ops.reshape(input, [input.type.size]) if axis is None else input
    return ops.take(data, common.flat_nonzero(condition), axis or 0)


@rule("ReverseSequence")
def reverse_sequence(input: Value, sequence_lens: Value, batch_axis: int = 1, time_axis: int = 0) -> Value:
    return common.reverse_sequence(input, sequence_lens, time_axis, batch_axis)


@rule("TopK")
def top_k(X: Value, k: Value, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Value, Value]:
    (count,) = elements(vector(k))
    return ops.top_k(X, as_size(count, X.shape[axis]), axis, bool(largest))


rule("Unique")(common.unique)
