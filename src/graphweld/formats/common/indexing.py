"""Finding positions, and reading at positions that are data."""

from __future__ import annotations

from collections.abc import Sequence

from graphweld import ops
from graphweld.formats.common.sizes import fixed
from graphweld.ir import Dim, Value, dims
from graphweld.ir.types import BOOL, I64
from graphweld.ops.operands import axis_of


def gather_batched(x: Value, index: Value, axis: int, batch_dims: int) -> Value:
    """`take` along `axis`, separately for each position on the first `batch_dims` axes of both."""
    if not batch_dims:
        return ops.take(x, index, axis)
    axis %= x.rank
    found = ops.gather(
        ops.move_axis(x, axis, batch_dims), [*(ops.positions(index.shape, at) for at in range(batch_dims)), index]
    )
    between = range(index.rank, index.rank + axis - batch_dims)
    return ops.transpose(
        found, [*range(batch_dims), *between, *range(batch_dims, index.rank), *range(between.stop, found.rank)]
    )


def coordinates(indices: Value, extents: Sequence[Dim]) -> list[Value]:
    """One index tensor for each entry on the last axis of `indices`. A negative index counts from the end."""
    columns = [ops.squeeze(ops.narrow(indices, -1, at, 1), -1) for at in range(fixed(indices.shape[-1]))]
    return [ops.wrap_index(column, extents[axis]) for axis, column in enumerate(columns)]


def gather_nd(data: Value, indices: Value, batch_dims: int = 0) -> Value:
    """The last axis of `indices` holds coordinates. The first `batch_dims` axes of both go together."""
    batches = [ops.positions(indices.shape[:-1], axis) for axis in range(batch_dims)]
    if places := [*batches, *coordinates(indices, data.shape[batch_dims:])]:
        return ops.gather(data, places)
    return ops.broadcast(data, (*indices.shape[:-1], *data.shape))


def sliding_windows(x: Value, axis: int, size: int, step: int) -> Value:
    """`axis` counts the windows, and a new last axis holds the elements of each."""
    starts = ops.iota((x.shape[axis] - size) // step + 1) * step
    return ops.move_axis(ops.take(x, ops.unsqueeze(starts, 1) + ops.iota(size), axis), axis + 1, -1)


def reverse_sequence(x: Value, lengths: Value, time_axis: int, batch_axis: int) -> Value:
    time = ops.positions(x.shape, axis_of(time_axis, x.rank))
    length = ops.per_channel(ops.cast(lengths, I64), x.rank, batch_axis)
    return ops.take_along(x, ops.broadcast(ops.select(time < length, length - 1 - time, time), x.shape), time_axis)


def one_hot(indices: Value, depth: Dim, axis: int, on: Value, off: Value | int) -> Value:
    """An index that is out of range gives only `off`."""
    classes = ops.per_channel(ops.iota(depth), indices.rank + 1, axis)
    return ops.select(ops.equal(ops.unsqueeze(ops.cast(indices, I64), axis), classes), on, off)


def flat_nonzero(x: Value) -> Value:
    """The places in the flattened `x` that are not 0."""
    places, count = ops.compact(ops.reshape(ops.cast(x, BOOL), [x.type.size]))
    return ops.narrow(places, 0, 0, ops.define_size(count, x.type.size))


def nonzero(x: Value) -> list[Value]:
    """For each axis, the positions at which `x` is not 0."""
    places = flat_nonzero(x)
    strides = [dims.maximum(dims.product(x.shape[axis + 1 :]), 1) for axis in range(x.rank)]
    return [ops.rem(places / stride, dims.maximum(size, 1)) for size, stride in zip(x.shape, strides)]


def unique(x: Value, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:
    """The distinct slices, their first places, the group of each slice, and the size of each group."""
    x, axis = (ops.reshape(x, [x.type.size]), 0) if axis is None else (x, axis)
    count, moved = x.shape[axis], ops.move_axis(x, axis, 0)
    rows = ops.reshape(moved, (count, dims.product(moved.shape[1:])))

    def refine(_: Value, order: list[Value], column: list[Value]) -> tuple[list[Value], list[Value]]:
        return [ops.gather(order[0], [ops.top_k(ops.gather(column[0], order), count, largest=False)[1]])], []

    # Stable sorts from the last column to the first put the rows in dictionary order.
    (order,), _ = ops.scan(refine, rows.shape[1], [ops.iota(count)], [ops.swap_axes(rows)], reverse=True)
    ranked, steps = ops.gather(rows, [order]), ops.iota(count)
    differs = ops.reduce(ops.not_equal(ranked, ops.gather(ranked, [ops.maximum(steps - 1, 0)])), "max", 1)
    is_first = differs | ops.equal(steps, 0)
    firsts = ops.gather(order, [flat_nonzero(is_first)])
    groups = ops.scatter(steps, [order], ops.cumulate(ops.cast(is_first, I64), "sum", 0) - 1)
    if not sorted:
        firsts, moves = ops.top_k(firsts, firsts.shape[0], largest=False)
        groups = ops.gather(ops.scatter(moves, [moves], ops.iota(moves.shape[0])), [groups])
    counts = ops.scatter(ops.full(firsts.shape, 0, I64), [groups], ops.scalar(1, I64), "sum")
    return ops.take(x, firsts, axis), firsts, groups, counts
