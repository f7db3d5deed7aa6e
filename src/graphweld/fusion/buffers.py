"""Where tensors lie: buffers, layouts, and a tensor's place in a buffer."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphweld.ir import Array, Dim, DType, Shape, TensorType, dims

Order = tuple[int, ...]  # a tensor's axes as they lie in memory, outermost first


class Layout(NamedTuple):
    """How a back end wants a tensor to lie, should it be stored. It decides speed alone."""

    order: Order
    row_multiple: int = 1  # the innermost axis is padded to a multiple of this


@dataclass(eq=False)
class Buffer:
    """A stretch of the arena, unless it is one of the call's tensors or a weight."""

    dtype: DType
    size: Dim
    tensor: int | None = None  # which of the call's inputs and outputs it is
    constant: Array | None = None  # a weight's elements, which are indexed in row-major order
    is_pinned: bool = False  # it must be written even if no later kernel reads it

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    @property
    def is_temporary(self) -> bool:
        return self.tensor is None and self.constant is None


class Address(NamedTuple):
    buffer: Buffer
    offset: Dim = 0  # in elements, like every offset and stride


class Placement(NamedTuple):
    buffer: Buffer
    offset: Dim
    strides: Shape

    @property
    def address(self) -> Address:
        return Address(self.buffer, self.offset)

    def at(self, index: Sequence[Dim]) -> Dim:
        return self.offset + dims.dot(index, self.strides)


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def dense_strides(shape: Shape, order: Order | None = None) -> Shape:
    """An axis of size 1 gets the stride 0, so that orders that differ only in such axes compare equal."""
    strides: list[Dim] = [0] * len(shape)
    stride: Dim = 1
    for axis in reversed(order or row_major(len(shape))):
        strides[axis] = 0 if shape[axis] == 1 else stride
        stride = stride * shape[axis]
    return tuple(strides)


def new_placement(type: TensorType, layout: Layout | None = None, *, tensor: int | None = None) -> Placement:
    order, multiple = layout or Layout(row_major(type.rank))
    shape = tuple(
        dims.ceil_div(size, multiple) * multiple if axis == order[-1] else size for axis, size in enumerate(type.shape)
    )
    buffer = Buffer(type.dtype, dims.product(shape), tensor, is_pinned=tensor is not None)
    return Placement(buffer, 0, dense_strides(shape, order))


def identity(array: Array) -> Hashable:
    """What constants have in common if they are one weight. Passes clone nodes, but the clones share their memory."""
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype
