"""Order statistics, searching and counting."""

from __future__ import annotations

import math

from graphweld import ops
from graphweld.autodiff.rules.reductions import attains
from graphweld.formats import common
from graphweld.formats.aten.indexing import embedding
from graphweld.formats.aten.reductions import topk
from graphweld.formats.aten.scalars import Operand, promote
from graphweld.formats.aten.table import row
from graphweld.formats.aten.views import flatten
from graphweld.formats.tables import only
from graphweld.ir import Dim, Value, dims
from graphweld.ir.types import F32, F64, FLOATS, I32, I64


@row()
def kthvalue(self: Value, k: Dim, dim: int = -1, keepdim: bool = False) -> tuple[Value, ...]:
    found = topk(self, k, dim, largest=False)
    if not self.rank:
        return found
    return tuple(ops.squeeze(ops.narrow(x, dim, k - 1, 1), () if keepdim else dim) for x in found)


@row("median")
def median_along(self: Value, dim: int, keepdim: bool = False) -> tuple[Value, ...]:
    """The lower of two middle elements, or else the first NaN."""
    if not self.rank:
        return kthvalue(self, 1)
    middle = kthvalue(self, (self.shape[dim] + 1) // 2, dim, keepdim=True)[1]
    has_nan = ops.reduce(ops.not_equal(self, self), "max", dim, keepdims=True)
    position = ops.select(has_nan, ops.arg_reduce(self, "max", dim, True), middle)
    return tuple(ops.squeeze(x, () if keepdim else dim) for x in (ops.take_along(self, position, dim), position))


@row()
def median(self: Value) -> Value:
    return _shared_by_equals(self, median_along(flatten(self), 0)[0])


def _shared_by_equals(self: Value, middle: Value) -> Value:
    """Elements that equal the median share its gradient."""
    if self.dtype not in FLOATS:
        return middle
    return ops.differentiated_as(middle, ops.reduce(ops.select(attains(self, middle), self, -math.inf), "max"))


@row("nanmedian")
def median_of_numbers_along(self: Value, dim: int, keepdim: bool = False) -> tuple[Value, ...]:
    if not self.rank:
        return kthvalue(self, 1)
    count = ops.reduce(ops.cast(ops.equal(self, self), I64), "sum", dim, keepdims=True)
    order = topk(self, self.shape[dim], dim, largest=False)[1]  # NaN comes last
    position = ops.take_along(order, ops.maximum(count - 1, 0) / 2, dim)
    return tuple(ops.squeeze(x, () if keepdim else dim) for x in (ops.take_along(self, position, dim), position))


@row()
def nanmedian(self: Value) -> Value:
    return _shared_by_equals(self, median_of_numbers_along(flatten(self), 0)[0])


def _running(kind: str) -> None:
    @row(f"cum{kind}")
    def running(self: Value, dim: int) -> tuple[Value, Value]:
        """Of equal elements, the last is the one reported."""
        if not self.rank:
            return self, ops.scalar(0, I64)
        best = ops.cumulate(self, kind, dim)
        reached = ops.select(attains(self, best), ops.positions(self.shape, dim), 0)
        return best, ops.cumulate(reached, "max", dim)


_running("max")
_running("min")


def _search(ordered: Value, x: Value, right: bool) -> Value:
    """Bisects along the last axis. Any other axes of `ordered` are those of `x`."""
    length = ordered.shape[-1]
    if length == 0:
        return ops.full(x.shape, 0, I64)

    def halve(_: Value, bounds: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        low, high = bounds
        middle = ops.minimum(ops.shift_right(low + high, 1), length - 1)
        seen = ops.gather(ordered, [middle]) if ordered.rank == 1 else ops.take_along(ordered, middle, -1)
        is_further, is_open = ~(seen > x if right else seen >= x), low < high
        return [ops.select(is_open & is_further, middle + 1, low), ops.select(is_open & ~is_further, middle, high)], []

    steps = length.bit_length() if isinstance(length, int) else dims.minimum(length, 63)
    return ops.scan(halve, steps, [ops.full(x.shape, end, I64) for end in (0, length)])[0][0]


@row()
def searchsorted(
    sorted_sequence: Value,
    self: Operand,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    ordered, x = promote(sorted_sequence if sorter is None else ops.take_along(sorted_sequence, sorter, -1), self)
    return ops.cast(_search(ordered, x, right or side == "right"), I32 if out_int32 else I64)


@row("repeat_interleave")
def repeat_positions(repeats: Value, output_size: Dim | None = None) -> Value:
    counts = ops.cast(repeats, I64)
    total = ops.define_size(ops.reduce(counts, "sum")) if output_size is None else output_size
    return ops.cast(_search(ops.cumulate(counts, "sum", 0), ops.iota(total), right=True), repeats.dtype)


@row("repeat_interleave")
def repeat_each(self: Value, repeats: Value, dim: int | None = None, output_size: Dim | None = None) -> Value:
    x, axis = (flatten(self), 0) if dim is None else (self, dim)
    return ops.take(x, repeat_positions(ops.broadcast(repeats, [x.shape[axis]]), output_size), axis)


@row()
def bincount(self: Value, weights: Value | None = None, minlength: Dim = 0) -> Value:
    bins = ops.define_size(ops.maximum(ops.reduce(ops.cast(self, I64) + 1, "max"), minlength))
    amounts = ops.scalar(1, I64) if weights is None else ops.cast(weights, F32 if weights.dtype == F32 else F64)
    return ops.scatter(ops.full([bins], 0, amounts.dtype), [self], amounts, "sum")


@row()
def unique_consecutive(
    self: Value, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Value, Value, Value]:
    x = flatten(self) if dim is None else ops.move_axis(self, dim, 0)
    steps = ops.iota(x.shape[0])
    differs = ops.reduce(ops.not_equal(x, ops.gather(x, [ops.maximum(steps - 1, 0)])), "max", range(1, x.rank))
    is_first = differs | ops.equal(steps, 0)
    firsts, groups = common.flat_nonzero(is_first), ops.cumulate(ops.cast(is_first, I64), "sum", 0) - 1
    counts = ops.scatter(ops.full(firsts.shape, 0, I64), [groups], ops.scalar(1, I64), "sum")
    groups, nothing = ops.reshape(groups, self.shape) if dim is None else groups, ops.full([0], 0, I64)
    return (
        ops.move_axis(ops.gather(x, [firsts]), 0, dim or 0),
        groups if return_inverse or dim is not None else nothing,
        counts if return_counts or dim is not None else nothing,
    )


@row("_unique2")
def unique(
    self: Value, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Value, Value, Value]:
    values, _, groups, counts = common.unique(self)
    nothing = ops.full([0], 0, I64)
    return values, ops.reshape(groups, self.shape) if return_inverse else nothing, counts if return_counts else nothing


@row()
def unique_dim(
    self: Value, dim: int, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Value, Value, Value]:
    values, _, groups, counts = common.unique(self, dim)
    return values, groups, counts


_SUM, _MEAN, _MAX = range(3)  # ATen's codes for the mode of an embedding bag


def _first_winners(rows: Value, bags: Value, maxima: Value) -> Value:
    """The maxima again, each as the first element of its bag that attains it."""
    turns, last = ops.positions(rows.shape, 0), rows.shape[0]
    winning = ops.select(ops.equal(rows, ops.gather(maxima, [bags])), turns, last)
    first = ops.scatter(ops.full(maxima.shape, last, I64), [bags], winning, "min")
    winners = ops.select(ops.equal(turns, ops.gather(first, [bags])), rows, 0)
    return ops.scatter(ops.full(maxima.shape, 0, rows.dtype), [bags], winners, "sum")


@row("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    weight: Value,
    indices: Value,
    offsets: Value,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Value, None, None, None]:
    """The other results are for PyTorch's own backward kernel."""
    only("mode", mode, _SUM, _MEAN, _MAX)
    count, rows = offsets.shape[0] - include_last_offset, embedding(weight, indices, -1, scale_grad_by_freq)
    bags = _search(ops.cast(offsets, I64), ops.iota(indices.shape[0]), right=True) - 1
    if padding_idx is not None and padding_idx >= 0:
        bags = ops.select(ops.equal(indices, padding_idx), count, bags)  # one more bag takes what is left out
    rows = rows if per_sample_weights is None else rows * ops.unsqueeze(per_sample_weights, 1)
    kind = "max" if mode == _MAX else "sum"
    empty = ops.full((count + 1, weight.shape[1]), ops.reductions.identity(kind, weight.dtype), weight.dtype)
    sizes = ops.scatter(ops.full((count + 1, 1), 0, I64), [bags], ops.scalar(1, I64), "sum")
    totals = ops.scatter(empty, [bags], rows, kind)
    if mode == _MAX:
        totals = ops.differentiated_as(totals, _first_winners(rows, bags, totals))
    totals = totals / ops.cast(sizes, weight.dtype) if mode == _MEAN else totals
    return ops.narrow(ops.select(sizes > 0, totals, 0), 0, 0, count), None, None, None
