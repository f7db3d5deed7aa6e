"""Operators whose positions, or the size of whose result, come from data."""

from __future__ import annotations

from typing import Any

from graphweld import ops
from graphweld.formats import common
from graphweld.formats.known import known, shape_tensor
from graphweld.formats.printed_types import Printed
from graphweld.formats.relay.operations import shapes
from graphweld.formats.relay.operations.table import rule
from graphweld.formats.relay.syntax import Type
from graphweld.formats.tables import choose, only
from graphweld.ir import Dim, Value
from graphweld.ir.types import I32, I64
from graphweld.ops.operands import axis_of

_COMBINING = {"update": "set", "add": "sum", "mul": "prod", "min": "min", "max": "max"}


def _rows(x: Value) -> list[Value]:
    """The rows of `x`, which are often there from before they were stacked."""
    count, joined = common.fixed(x.shape[0]), x.made_by(ops.concat)
    is_stack = joined and joined.attrs["axis"] == 0 and all(part.shape[0] == 1 for part in joined.inputs)
    rows = joined.inputs if joined and is_stack else ops.split(x, 0, [1] * count)
    return [ops.reshape(node.inputs[0] if (node := row.made_by(ops.reshape)) else row, x.shape[1:]) for row in rows]


@rule("take")
def take(data: Value, indices: Value, axis: int | None = None, batch_dims: int = 0, mode: str = "clip") -> Value:
    only("mode", mode, "clip", "wrap", "fast")
    data, axis = (ops.reshape(data, [-1]), 0) if axis is None else (data, axis)
    extent, indices = data.shape[axis_of(axis, data.rank)], ops.cast(indices, I64)
    if mode == "clip":
        indices = ops.clip(indices, 0, extent - 1)
    elif mode == "wrap":
        indices = common.floor_mod(indices, ops.scalar(extent, I64))
    return common.gather_batched(data, indices, axis, batch_dims)


@rule("gather")
def gather(data: Value, indices: Value, axis: int) -> Value:
    return ops.take_along(data, indices, axis)


@rule("gather_nd")
def gather_nd(data: Value, indices: Value, batch_dims: int = 0, index_rank: int | None = None) -> Value:
    batches = [ops.positions(indices.shape[1:], axis) for axis in range(batch_dims or 0)]
    return ops.gather(data, [*batches, *_rows(indices)])


@rule("adv_index")
def adv_index(inputs: tuple[Value, ...]) -> Value:
    data, *indices = inputs
    return ops.gather(data, [ops.wrap_index(index, size) for index, size in zip(indices, data.shape)])


@rule("scatter", "scatter_elements")
def scatter_elements(data: Value, indices: Value, updates: Value, axis: int = 0, reduction: str = "update") -> Value:
    places = ops.indices_along(ops.wrap_index(indices, data.shape[axis]), axis)
    updates = ops.slice(updates, [0] * updates.rank, indices.shape)
    return ops.scatter(data, places, updates, choose("reduction", reduction, _COMBINING))


@rule("scatter_add")
def scatter_add(data: Value, indices: Value, updates: Value, axis: int = 0) -> Value:
    return scatter_elements(data, indices, updates, axis, "add")


@rule("scatter_nd")
def scatter_nd(data: Value, indices: Value, updates: Value, mode: str = "update") -> Value:
    return ops.scatter(data, _rows(indices), updates, choose("mode", mode, _COMBINING))


@rule("strided_set")
def strided_set(data: Value, updates: Value, begin: list[int], end: list[int], strides: list[int]) -> Value:
    flat = ops.reshape(data, [-1])
    places = shapes.strided_slice(ops.reshape(ops.iota(flat.shape[0]), data.shape), begin, end, strides)
    return ops.reshape(ops.scatter(flat, [places], updates), data.shape)


@rule("sparse_to_dense")
def sparse_to_dense(indices: Value, values: Value, default: Value, output_shape: list[Dim]) -> Value:
    places = _rows(ops.swap_axes(indices)) if indices.rank == 2 else [indices]
    return ops.scatter(ops.broadcast(default, output_shape), places, values)


@rule("invert_permutation")
def invert_permutation(data: Value) -> Value:
    return ops.scatter(data, [data], ops.cast(ops.iota(data.shape[0]), data.dtype))


@rule("unravel_index")
def unravel_index(indices: Value, shape: Value) -> Value:
    places: list[Value] = []
    for size in reversed(_rows(ops.cast(shape, indices.dtype))):
        places.insert(0, ops.rem(indices, size))
        indices = indices / size
    return ops.stack(places, 0)


@rule("searchsorted")
def searchsorted(sequence: Value, values: Value, right: bool = False, dtype: str = "int32") -> Value:
    steps, values = ops.unsqueeze(sequence, -2) if sequence.rank > 1 else sequence, ops.unsqueeze(values, -1)
    return ops.reduce(ops.cast(steps <= values if right else steps < values, dtype), "sum", -1)


@rule("unique")
def unique(data: Value, sorted: bool = True, return_counts: bool = False) -> tuple[Value, ...]:
    """The values, their first places, each element's group, and how many there are. Zeros fill the rest."""
    values, *places = common.unique(data, None, sorted)
    count = values.shape[0]
    values, firsts, groups, counts = (
        ops.pad(x, [(0, data.shape[0] - x.shape[0])]) for x in (values, *(ops.cast(x, I32) for x in places))
    )
    results = values, firsts, groups, shape_tensor([count], I32)
    return (*results, counts) if return_counts else results


@rule("sliding_window")
def sliding_window(data: Value, axis: int, window_shape: list[int], strides: list[int]) -> Value:
    """The axes from `axis` on become the windows' positions, and then the places in a window."""
    first = axis_of(axis, data.rank)
    for at, size, stride in zip(range(first, data.rank), window_shape, strides, strict=True):
        data = common.sliding_windows(data, at, size, stride)
    return data


@rule("one_hot")
def one_hot(indices: Value, on: Value, off: Value, depth: Dim, axis: int = -1, dtype: str = "float32") -> Value:
    return common.one_hot(indices, depth, axis, ops.cast(on, dtype), ops.cast(off, dtype))


@rule("trilu")
def trilu(data: Value, k: Value, upper: bool = True) -> Value:
    return common.triangle(data, ops.cast(k, I64), upper)


@rule("sequence_mask")
def sequence_mask(data: Value, valid_length: Value, mask_value: float = 0, axis: int = 0) -> Value:
    lengths = ops.per_channel(ops.cast(valid_length, I64), data.rank, 1 - axis)
    return ops.select(ops.positions(data.shape, axis) < lengths, data, mask_value)


@rule("reverse_sequence")
def reverse_sequence(data: Value, seq_lengths: Value, seq_axis: int = 1, batch_axis: int = 0) -> Value:
    lengths = ops.minimum(ops.cast(seq_lengths, I64), data.shape[seq_axis])
    return common.reverse_sequence(data, lengths, seq_axis, batch_axis)


@rule("argwhere")
def argwhere(condition: Value) -> Value:
    columns = common.nonzero(condition) if condition.rank > 1 else [common.flat_nonzero(condition)]
    return ops.cast(ops.stack(columns, 1), I32)


@rule("dyn.strided_slice")
def dynamic_strided_slice(
    data: Value,
    starts: Value,
    stops: Value,
    steps: list[int],
    slice_mode: str = "end",
    begin: None = None,
    end: None = None,
    strides: None = None,
    axes: list[int] | None = None,
    *,
    printed: Type,
) -> Value:
    first, last = known(starts), known(stops)
    if first is not None and last is not None:
        return shapes.strided_slice(data, first.tolist(), last.tolist(), steps, slice_mode, axes)
    by_size = choose("slice_mode", slice_mode, {"end": False, "size": True})
    for at, (start, stop) in enumerate(zip(_rows(ops.cast(starts, I64)), _rows(ops.cast(stops, I64)))):
        axis, step = axes[at] if axes else at, 1 if by_size else steps[at]
        extent = data.shape[axis]
        if step == 1 and first is not None and first[at] == 0:
            whole = ops.select(stop < 0, extent, stop) if by_size else ops.wrap_index(stop, extent)
            kept = stop if _is_within(stop, extent) else ops.clip(whole, 0, extent)
            data = ops.narrow(data, axis, 0, _size(kept, printed, axis, extent))
            continue
        limits = (0, extent) if step > 0 else (-1, extent - 1)
        start = ops.clip(ops.wrap_index(start, extent), *limits)
        stop = (
            ops.select(stop < 0, extent, start + ops.minimum(stop, extent)) if by_size else ops.wrap_index(stop, extent)
        )
        span = (ops.clip(stop, *limits) - start) * (1 if step > 0 else -1)
        count = _size(ops.maximum(span + abs(step) - 1, 0) / abs(step), printed, axis, extent)
        data = ops.take(data, ops.iota(count) * step + start, axis)
    return data


def _is_within(count: Value, extent: Dim) -> bool:
    """Whether `count` was just clamped. Clamping it again would lengthen a dump with each trip."""
    upper = count.made_by(ops.minimum)
    lower = upper and upper.inputs[0].made_by(ops.maximum)
    return bool(upper and lower and known(lower.inputs[1]) == 0 and known(upper.inputs[1]) == extent)


def _size(count: Value, printed: Type, axis: int, bound: Dim) -> Dim:
    """A size from a tensor. If the printed type fixes it, each run checks that."""
    if (found := known(count)) is not None:
        return found.item()
    size: Any = printed.shape[axis] if isinstance(printed, Printed) else None
    if size is None:
        return ops.define_size(count, bound)
    ops.check(ops.equal(count, size), f"a slice does not have the printed size {size}")
    return size
