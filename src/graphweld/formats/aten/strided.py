"""Views by explicit strides. They are not in the table, since a reader must first see that the strides are true."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphweld import ops
from graphweld.errors import GraphError, ReadError, UnsupportedError
from graphweld.formats.aten import layout
from graphweld.formats.aten.scalars import Dims
from graphweld.formats.aten.signatures import Mismatch, bind
from graphweld.formats.aten.tensors import Tensor, with_view_replaced
from graphweld.formats.reading import note
from graphweld.ir import Dim, Value, dims
from graphweld.ir.types import I64


def _memory(x: Tensor, value: Value) -> Value:
    """The elements of `x` in the order in which they lie."""
    if x.strides is not None and all(view.op in (ops.reshape, ops.transpose) for view in x.views):
        order = layout.axis_order(x.strides)
        if layout.is_contiguous(*(tuple(items[axis] for axis in order) for items in (x.shape, x.strides))):
            note("as_strided takes inputs and weights to be contiguous, unless the source prints their strides")
            return ops.reshape(ops.transpose(value, order), [x.type.size])
    raise UnsupportedError("as_strided of a part of a tensor is not supported", remedy="Use slices and reshapes.")


def _picked(x: Tensor, value: Value, size: Dims, stride: Dims, offset: Dim | None) -> Value:
    memory, start = _memory(x, value), offset or 0
    last = start + sum((count - 1) * step for count, step in zip(size, stride))
    is_outside = dims.proves(last - memory.shape[0]) or any(dims.proves(-1 - step) for step in (start, *stride))
    if len(size) != len(stride) or (is_outside and 0 not in size):
        raise GraphError(f"the sizes {size} with strides {stride} from {start} do not lie within {x}")
    if layout.is_contiguous(tuple(size), tuple(stride)):
        return ops.reshape(ops.narrow(memory, 0, start, dims.product(size)), size)
    places = sum((ops.positions(size, axis) * step for axis, step in enumerate(stride)), ops.scalar(start, I64))
    return ops.gather(memory, [ops.broadcast(places, size)])


def _as_strided(self: Tensor, size: Dims, stride: Dims, storage_offset: Dim | None = None) -> Tensor:
    source = self.value
    alias = self.view(source, _picked(self, source, size, stride, storage_offset))
    alias.strides = tuple(stride)
    return alias


def _in_place(self: Tensor, size: Dims, stride: Dims, storage_offset: Dim | None = None) -> Tensor:
    self.become(_as_strided(self, size, stride, storage_offset))
    return self


def _copy(self: Tensor, size: Dims, stride: Dims, storage_offset: Dim | None = None) -> Tensor:
    return Tensor(_picked(self, self.value, size, stride, storage_offset))


def _scatter(self: Tensor, src: Value, size: Dims, stride: Dims, storage_offset: Dim | None = None) -> Tensor:
    base = self.value
    return Tensor(with_view_replaced(base, _picked(self, base, size, stride, storage_offset), src), self.strides)


OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "as_strided": _as_strided,
    "as_strided_": _in_place,
    "as_strided_copy": _copy,
    "as_strided_scatter": _scatter,
}


def call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    try:
        bound = bind(OPERATIONS[name], args, kwargs)
    except Mismatch as mismatch:
        raise ReadError(f"{name} cannot take these arguments: {mismatch}", remedy="Check them.") from None
    return bound()
