"""Reading and writing at positions that other tensors give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphweld import ops
from graphweld.errors import GraphError, UnsupportedError
from graphweld.formats import common
from graphweld.formats.aten.elementwise import div, scaled
from graphweld.formats.aten.layout import inverse
from graphweld.formats.aten.reductions import vector_norm
from graphweld.formats.aten.scalars import Operand, convert
from graphweld.formats.aten.table import row
from graphweld.formats.aten.tensors import Tensor
from graphweld.ir import Dim, Value, dims
from graphweld.ir.types import BOOL, FLOATS, I64, U8

_REDUCTIONS = {"sum": "sum", "add": "sum", "prod": "prod", "multiply": "prod", "amax": "max", "amin": "min"}


def _with_an_axis(x: Value) -> Value:
    return x if x.rank else ops.reshape(x, [1])


@row()
def embedding(
    weight: Value, indices: Value, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Value:
    rows = ops.gather(weight, [indices])
    if scale_grad_by_freq:
        counts = ops.scatter(ops.full((weight.shape[0], 1), 0, I64), [indices], ops.scalar(1, I64), "sum")
        rows = ops.with_slopes(rows, rows, 1 / ops.cast(ops.gather(counts, [indices]), rows.dtype))
    if padding_idx < 0:
        return rows
    return ops.select(ops.unsqueeze(ops.equal(indices, padding_idx), -1), ops.stop_gradient(rows), rows)


@row()
def embedding_renorm(self: Value, indices: Value, max_norm: float, norm_type: float) -> Value:
    places = ops.wrap_index(indices, self.shape[0])
    rows = ops.gather(self, [places])
    norms = vector_norm(rows, norm_type, [-1], keepdim=True)
    shrunk = ops.select(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    return ops.differentiated_as(ops.scatter(self, [places], shrunk), self)


@row()
def index_select(self: Value, dim: int, index: Value) -> Value:
    return ops.take(self, ops.reshape(index, [index.type.size]), dim)


@row()
def gather(self: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    if not index.type.size:
        return ops.full(index.shape, 0, self.dtype)
    return ops.reshape(ops.take_along(_with_an_axis(self), _with_an_axis(index), dim), index.shape)


@row()
def scatter(self: Value, dim: int, index: Value, src: Operand, reduce: str | None = None) -> Value:
    if not index.type.size:
        return self
    updates, index = convert(src, self.dtype), _with_an_axis(index)
    if updates.rank:
        updates = ops.slice(updates, [0] * index.rank, index.shape)
    kind = "set" if reduce is None else _kind(reduce)
    return ops.reshape(ops.scatter(_with_an_axis(self), ops.indices_along(index, dim), updates, kind), self.shape)


@row("scatter")
def scatter_value(self: Value, dim: int, index: Value, value: Operand, reduce: str | None = None) -> Value:
    return scatter(self, dim, index, value, reduce)


@row()
def scatter_add(self: Value, dim: int, index: Value, src: Value) -> Value:
    return scatter(self, dim, index, src, "sum")


@row()
def scatter_reduce(self: Value, dim: int, index: Value, src: Value, reduce: str, include_self: bool = True) -> Value:
    if reduce == "mean":
        counts = scatter(ops.full(self.shape, int(include_self), I64), dim, index, 1, "sum")
        totals = scatter_reduce(self, dim, index, src, "sum", include_self)
        return div(totals, ops.cast(ops.maximum(counts, 1), self.dtype), None if self.dtype in FLOATS else "floor")
    if include_self:
        return scatter(self, dim, index, src, reduce)
    cleared = scatter(self, dim, index, ops.reductions.identity(_kind(reduce), self.dtype))
    result = scatter(cleared, dim, index, src, reduce)
    if reduce not in ("amax", "amin"):
        return result
    # In PyTorch an element that was left out still counts in a tie, and its share of the gradient is lost.
    rivals = ops.select(ops.equal(self, result) & ops.not_equal(self, cleared), ops.stop_gradient(self), cleared)
    return ops.differentiated_as(result, scatter(rivals, dim, index, src, reduce))


def _kind(reduce: str) -> str:
    if reduce not in _REDUCTIONS:
        raise UnsupportedError(f"reduce={reduce!r} is not supported", remedy=f"Use one of {', '.join(_REDUCTIONS)}.")
    return _REDUCTIONS[reduce]


def _put_rows(x: Value, dim: int, index: Value, rows: Value, kind: str) -> Value:
    updates = ops.move_axis(rows, dim, 0) if rows.rank else rows
    written = ops.scatter(ops.move_axis(x, dim, 0), [ops.reshape(index, [index.type.size])], updates, kind)
    return ops.move_axis(written, 0, dim)


@row()
def index_add(self: Value, dim: int, index: Value, source: Value, alpha: Operand = 1) -> Value:
    return _put_rows(self, dim, index, scaled(source, alpha), "sum")


@row()
def index_reduce(self: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool = True) -> Value:
    spread = ops.broadcast(ops.per_channel(index, source.rank, dim), source.shape) if source.rank else index
    return scatter_reduce(self, dim, spread, source, reduce, include_self)


@row()
def index_copy(self: Value, dim: int, index: Value, source: Value) -> Value:
    return _put_rows(self, dim, index, source, "set")


@row()
def index_fill(self: Value, dim: int, index: Value, value: Operand) -> Value:
    """By a mask, since a place that is named twice counts once in the gradient of `value`."""
    size = self.shape[dim]
    is_named = _put_rows(ops.full([size], False, BOOL), 0, ops.wrap_index(index, size), ops.scalar(True, BOOL), "set")
    return ops.select(ops.per_channel(is_named, self.rank, dim), convert(value, self.dtype), self)


@row()
def nonzero(self: Value) -> Value:
    return ops.narrow(ops.stack(common.nonzero(_with_an_axis(self)), 1), 1, 0, self.rank)


@row()
def nonzero_static(self: Value, size: Dim, fill_value: int = -1) -> Value:
    found = nonzero(self)
    return ops.relabel(ops.pad(found, [(0, size - found.shape[0]), (0, 0)], fill_value), (size, self.rank))


@row()
def put(self: Value, index: Value, source: Value, accumulate: bool = False) -> Value:
    flat, places = ops.reshape(self, [self.type.size]), ops.wrap_index(index, self.type.size)
    written = ops.scatter(flat, [places], ops.reshape(source, index.shape), "sum" if accumulate else "set")
    return ops.reshape(written, self.shape)


@row()
def masked_select(self: Value, mask: Value) -> Value:
    shape = ops.broadcast_shape(self.shape, mask.shape, (1,))
    return ops.gather(ops.broadcast(self, shape), common.nonzero(ops.broadcast(mask, shape)))


@row()
def masked_scatter(self: Value, mask: Value, source: Value) -> Value:
    shape = ops.broadcast_shape(self.shape, mask.shape)
    chosen = ops.reshape(ops.broadcast(mask, shape), [dims.product(shape)])
    supply = ops.pad(ops.reshape(source, [source.type.size]), [(1, 0)])  # the places that are not chosen read the pad
    taken = ops.gather(supply, [ops.cumulate(ops.cast(chosen, I64), "sum", 0)])
    return ops.select(mask, ops.reshape(taken, shape), self)


class _Advanced:
    """NumPy's advanced indexing, as an order of axes that brings the indexed ones to the front."""

    def __init__(self, x: Value, indices: Sequence[Any]) -> None:
        by_axis: list[Value | None] = []
        for index in indices:
            if index is None:
                by_axis.append(None)
            elif not isinstance(index, Tensor):
                raise GraphError(f"an index must be a tensor or None, not {index!r}")
            elif index.dtype in (BOOL, U8):
                by_axis += common.nonzero(ops.relabel(index.value, x.shape[len(by_axis) :][: len(index.shape)]))
            else:
                by_axis.append(ops.wrap_index(index.value, x.shape[len(by_axis)]))
        axes = [axis for axis, index in enumerate(by_axis) if index is not None]
        self.indices = [index for index in by_axis if index is not None]
        self.order = [*axes, *(axis for axis in range(x.rank) if axis not in axes)]
        block = ops.broadcast_shape(*(index.shape for index in self.indices))
        self.gathered: list[Dim] = [*block, *(x.shape[axis] for axis in self.order[len(axes) :])]
        # The indices' own axes take the place of the indexed ones if those are adjacent, and otherwise stay in front.
        ahead = range(len(block), len(block) + (axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0))
        self.result_order = [*ahead, *range(len(block)), *range(ahead.stop, len(self.gathered))]


@row("index", "_unsafe_index")
def index(self: Value, indices: Sequence[Any]) -> Value:
    plan = _Advanced(self, indices)
    return ops.transpose(ops.gather(ops.transpose(self, plan.order), plan.indices), plan.result_order)


@row("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(
    self: Value, indices: Sequence[Any], values: Operand, accumulate: bool = False, unsafe: bool = False
) -> Value:
    updates = convert(values, self.dtype)
    match indices:
        case [Tensor() as mask] if mask.dtype == BOOL and not updates.rank and not accumulate:
            return ops.select(ops.unsqueeze(mask.value, range(len(mask.shape), self.rank)), updates, self)
    plan = _Advanced(self, indices)
    updates = ops.squeeze(updates, range(updates.rank - len(plan.gathered)))
    updates = ops.broadcast(updates, [plan.gathered[axis] for axis in plan.result_order])
    updates = ops.transpose(updates, inverse(plan.result_order))
    written = ops.scatter(ops.transpose(self, plan.order), plan.indices, updates, "sum" if accumulate else "set")
    return ops.transpose(written, inverse(plan.order))


@row()
def one_hot(self: Value, num_classes: Dim = -1) -> Value:
    classes = ops.define_size(ops.reduce(self, "max") + 1) if num_classes == -1 else num_classes
    return scatter(ops.full((*self.shape, classes), 0, I64), -1, ops.unsqueeze(self, -1), 1)
