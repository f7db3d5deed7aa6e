"""Where tensors lie: buffers, and a tensor's place in one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphweld.backends.cpu.machine import CACHE_LINE
from graphweld.ir import Array, Dim, DType, Shape, TensorType, dims

Order = tuple[int, ...]  # a tensor's axes as they lie in memory, outermost first


@dataclass(eq=False)
class Buffer:
    """A stretch of the arena, unless it is one of the call's tensors or a weight."""

    dtype: DType
    size: Dim
    tensor: int | None = None  # which of the call's inputs and outputs it is
    fill: Callable[[Array], None] | None = None  # writes a weight's elements into a flat array of zeros
    is_pinned: bool = False  # it must be written even if no later kernel reads it

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    @property
    def is_temporary(self) -> bool:
        return self.tensor is None and self.fill is None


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


def with_whole_lines(type: TensorType) -> Placement:
    """Row-major, with each row starting on a cache line, so that no vector straddles two."""
    line = CACHE_LINE // type.dtype.itemsize
    return new_placement(TensorType((*type.shape[:-1], dims.ceil_div(type.shape[-1], line) * line), type.dtype))


def new_placement(type: TensorType, order: Order | None = None, *, tensor: int | None = None) -> Placement:
    buffer = Buffer(type.dtype, type.size, tensor, is_pinned=tensor is not None)
    return Placement(buffer, 0, dense_strides(type.shape, order))
