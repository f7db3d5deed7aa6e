"""Operators that read or write at positions that are data."""

from __future__ import annotations

from graphweld import ops
from graphweld.formats import recipes
from graphweld.formats.known import known
from graphweld.formats.onnx.operations.table import rule
from graphweld.formats.onnx.sizes import as_size, elements, sizes, vector
from graphweld.formats.tables import choose
from graphweld.ir import Value, dims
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


@rule("GatherND")
def gather_nd(data: Value, indices: Value, batch_dims: int = 0) -> Value:
    batches = [ops.positions(indices.shape[:-1], axis) for axis in range(batch_dims)]
    if places := [*batches, *recipes.coordinates(indices, data.shape[batch_dims:])]:
        return ops.gather(data, places)
    return ops.broadcast(data, (*indices.shape[:-1], *data.shape))


def _scattered(data: Value, places: list[Value], updates: Value, reduction: str) -> Value:
    if reduction != "mean":
        return ops.scatter(data, places, updates, choose("reduction", reduction, _COMBINATIONS))
    wide = F64 if data.dtype in FLOATS else I64
    sums = ops.scatter(ops.cast(data, wide), places, ops.cast(updates, wide), "sum")
    counts = ops.scatter(ops.full(data.shape, 1, wide), places, ops.scalar(1, wide), "sum")
    return ops.cast(sums / counts if wide == F64 else recipes.floor_divide(sums, counts), data.dtype)


@rule("ScatterElements", "Scatter")
def scatter_elements(data: Value, indices: Value, updates: Value, axis: int = 0, reduction: str = "none") -> Value:
    places = ops.indices_along(ops.wrap_index(indices, data.shape[axis]), axis)
    return _scattered(data, places, updates, reduction)


@rule("ScatterND")
def scatter_nd(data: Value, indices: Value, updates: Value, reduction: str = "none") -> Value:
    if places := recipes.coordinates(indices, data.shape):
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
    (count,) = sizes(ops.cast(depth, I64))
    hot = ops.equal(ops.unsqueeze(ops.wrap_index(ops.cast(indices, I64), count), -1), ops.iota(count))
    off, on = ops.split(values, 0, [1, 1])
    return ops.move_axis(ops.select(hot, on, off), -1, axis)


@rule("NonZero")
def non_zero(X: Value) -> Value:
    return ops.stack(recipes.nonzero(X), 0) if X.rank else ops.full((0, *recipes.flat_nonzero(X).shape), 0, I64)


@rule("Compress")
def compress(input: Value, condition: Value, axis: int | None = None) -> Value:
    return ops.take(
        ops.reshape(input, [input.type.size]) if axis is None else input, recipes.flat_nonzero(condition), axis or 0
    )


@rule("ReverseSequence")
def reverse_sequence(input: Value, sequence_lens: Value, batch_axis: int = 1, time_axis: int = 0) -> Value:
    return recipes.reverse_sequence(input, sequence_lens, time_axis, batch_axis)


@rule("TopK")
def top_k(X: Value, k: Value, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Value, Value]:
    (count,) = elements(vector(k))
    return ops.top_k(X, as_size(count, X.shape[axis]), axis, bool(largest))


@rule("Unique")
def unique(X: Value, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:
    X, axis = (ops.reshape(X, [X.type.size]), 0) if axis is None else (X, axis)
    count, moved = X.shape[axis], ops.move_axis(X, axis, 0)
    rows = ops.reshape(moved, (count, dims.product(moved.shape[1:])))

    def refine(_: Value, order: list[Value], column: list[Value]) -> tuple[list[Value], list[Value]]:
        return [ops.gather(order[0], [ops.top_k(ops.gather(column[0], order), count, largest=False)[1]])], []

    # Stable sorts from the last column to the first put the rows in dictionary order.
    (order,), _ = ops.scan(refine, rows.shape[1], [ops.iota(count)], [ops.swap_axes(rows)], reverse=True)
    ranked, steps = ops.gather(rows, [order]), ops.iota(count)
    differs = ops.reduce(ops.not_equal(ranked, ops.gather(ranked, [ops.maximum(steps - 1, 0)])), "max", 1)
    is_first = differs | ops.equal(steps, 0)
    firsts = ops.gather(order, [recipes.flat_nonzero(is_first)])
    groups = ops.scatter(steps, [order], ops.cumulate(ops.cast(is_first, I64), "sum", 0) - 1)
    if not sorted:
        firsts, moves = ops.top_k(firsts, firsts.shape[0], largest=False)
        groups = ops.gather(ops.scatter(moves, [moves], ops.iota(moves.shape[0])), [groups])
    counts = ops.scatter(ops.full(firsts.shape, 0, I64), [groups], ops.scalar(1, I64), "sum")
    return ops.take(X, firsts, axis), firsts, groups, counts
