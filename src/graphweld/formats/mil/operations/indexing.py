"""Slices, gathers and scatters. Indices are always checked, so `validate_indices` changes nothing."""

from __future__ import annotations

from collections.abc import Sequence

from graphweld import ops
from graphweld.errors import UnsupportedError
from graphweld.formats import common
from graphweld.formats.mil.operations.table import rule
from graphweld.formats.mil.sizes import elements, sizes_in
from graphweld.formats.tables import choose
from graphweld.ir import Dim, Value, dims
from graphweld.ops.operands import axis_of

Mask = list[bool] | None


def _place(at: Dim | Value, extent: Dim) -> Dim:
    """A position that counts from the end if it is negative."""
    if isinstance(at, Value):
        return ops.define_size(ops.wrap_index(at, extent), extent)
    return at + extent if dims.proves(-at - 1) else at


def _bound(at: Dim | Value | None, extent: Dim, step: int) -> Dim | None:
    if not isinstance(at, Value):
        return at
    if step < 0:
        raise UnsupportedError("a backward slice's bounds depend on data", remedy="Slice forwards, then reverse.")
    return ops.define_size(ops.clip(ops.wrap_index(at, extent), 0, extent), extent)


def _select(x: Value, axis: int, start: Dim | Value | None, stop: Dim | Value | None, step: int, single: bool) -> Value:
    extent = x.shape[axis]
    if single:
        return ops.narrow(x, axis, 0 if start is None else _place(start, extent), 1)
    return ops.slice_range(x, axis, _bound(start, extent, step), _bound(stop, extent, step), step)


def _selections(
    begin: Value, end: Value, stride: list[int] | None, begin_mask: Mask, end_mask: Mask, squeeze_mask: Mask
) -> list[tuple[Dim | Value | None, Dim | Value | None, int, bool]]:
    """For each axis: the start, the stop, the step, and whether one element is taken."""
    unset = [False] * common.fixed(begin.type.size)
    starts, stops = (
        [None if is_open else at for at, is_open in zip(elements(bounds), mask or unset, strict=True)]
        for bounds, mask in ((begin, begin_mask), (end, end_mask))
    )
    return list(zip(starts, stops, stride or [1] * len(unset), squeeze_mask or unset, strict=True))


@rule("slice_by_index")
def slice_by_index(
    x: Value,
    begin: Value,
    end: Value,
    stride: list[int] | None = None,
    begin_mask: Mask = None,
    end_mask: Mask = None,
    squeeze_mask: Mask = None,
) -> Value:
    selections = _selections(begin, end, stride, begin_mask, end_mask, squeeze_mask)
    for axis, selection in zip(range(x.rank), selections, strict=True):
        x = _select(x, axis, *selection)
    return ops.squeeze(x, [axis for axis, flag in enumerate(squeeze_mask or ()) if flag])


@rule("slice_update")
def slice_update(
    x: Value,
    update: Value,
    begin: Value,
    end: Value,
    stride: list[int] | None = None,
    begin_mask: Mask = None,
    end_mask: Mask = None,
    squeeze_mask: Mask = None,
) -> Value:
    selections = _selections(begin, end, stride, begin_mask, end_mask, squeeze_mask)
    places = [_select(ops.iota(extent), 0, *selection) for extent, selection in zip(x.shape, selections, strict=True)]
    update = ops.unsqueeze(update, [axis for axis, flag in enumerate(squeeze_mask or ()) if flag])
    places = [ops.relabel(index, [size]) for index, size in zip(places, update.shape, strict=True)]
    # Trailing axes that are replaced whole need no index, so their elements move as rows.
    while len(places) > 1 and places[-1].shape[0] == x.shape[len(places) - 1] and selections[len(places) - 1][2] == 1:
        places.pop()
    return ops.scatter(x, [ops.per_channel(index, len(places), axis) for axis, index in enumerate(places)], update)


@rule("slice_by_size")
def slice_by_size(x: Value, begin: Value, size: Value) -> Value:
    starts = [_place(at, extent) for at, extent in zip(elements(begin), x.shape, strict=True)]
    sizes = zip(starts, sizes_in(size), x.shape, strict=True)
    return ops.slice(x, starts, [extent - at if n == -1 else n for at, n, extent in sizes])


@rule("sliding_windows")
def sliding_windows(x: Value, axis: int, size: int, stride: int = 1) -> Value:
    starts = ops.iota((x.shape[axis] - size) // stride + 1) * stride
    return ops.take(x, ops.unsqueeze(starts, 1) + ops.iota(size), axis)


@rule("reverse_sequence")
def reverse_sequence(x: Value, lengths: Value, seq_axis: int = 0, batch_axis: int = 0) -> Value:
    return common.reverse_sequence(x, lengths, seq_axis, batch_axis)


def _along(x: Value, indices: Value, axis: int) -> Value:
    return ops.wrap_index(indices, x.shape[axis_of(axis, x.rank)])


@rule("gather")
def gather(x: Value, indices: Value, axis: int = 0, batch_dims: int = 0, validate_indices: bool = False) -> Value:
    return common.gather_batched(x, _along(x, indices, axis), axis, batch_dims)


@rule("gather_along_axis")
def gather_along_axis(x: Value, indices: Value, axis: int = 0, validate_indices: bool = False) -> Value:
    return ops.take_along(x, _along(x, indices, axis), axis)


@rule("gather_nd")
def gather_nd(x: Value, indices: Value, batch_dims: int = 0, validate_indices: bool = False) -> Value:
    return common.gather_nd(x, indices, batch_dims)


_KINDS = {"update": "set", "add": "sum", "sub": "sum", "mul": "prod", "div": "prod", "max": "max", "min": "min"}


def _scatter(data: Value, indices: Sequence[Value], updates: Value, mode: str) -> Value:
    kind = choose("mode", mode, _KINDS)
    if mode == "div":
        return data / ops.scatter(ops.full(data.shape, 1, data.dtype), indices, updates, kind)
    return ops.scatter(data, indices, -updates if mode == "sub" else updates, kind)


@rule("scatter")
def scatter(
    data: Value, indices: Value, updates: Value, axis: int = 0, mode: str = "add", validate_indices: bool = False
) -> Value:
    axis = axis_of(axis, data.rank)
    leading = updates.shape[: axis + indices.rank]
    places = [*(ops.positions(leading, at) for at in range(axis)), _along(data, indices, axis)]
    return _scatter(data, places, updates, mode)


@rule("scatter_along_axis")
def scatter_along_axis(
    data: Value, indices: Value, updates: Value, axis: int = 0, mode: str = "add", validate_indices: bool = False
) -> Value:
    return _scatter(data, ops.indices_along(_along(data, indices, axis), axis), updates, mode)


@rule("scatter_nd")
def scatter_nd(data: Value, indices: Value, updates: Value, mode: str = "add", validate_indices: bool = False) -> Value:
    return _scatter(data, common.coordinates(indices, data.shape), updates, mode)


@rule("one_hot")
def one_hot(
    indices: Value,
    one_hot_vector_size: Value,
    axis: int = -1,
    on_value: Value | None = None,
    off_value: Value | None = None,
) -> Value:
    (depth,) = sizes_in(one_hot_vector_size)
    on = on_value or ops.scalar(1, off_value.dtype if off_value else "int32")
    return common.one_hot(indices, depth, axis, on, off_value or 0)


@rule("non_zero")
def non_zero(x: Value) -> Value:
    return ops.cast(ops.stack(common.nonzero(x), 1), "int32")
