"""The constants that kernels read, each kept once."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable

import numpy as np

from graphweld.backends.cpu.schedule.winograd import channel_gains, transform_filters
from graphweld.fusion.buffers import Address, Buffer, dense_strides
from graphweld.ir import Array, DType, Shape, dims

SHARED_BYTES = 1 << 20  # a smaller constant is worth a second copy in a better order


def _identity(array: Array) -> Hashable:
    """Passes clone constant nodes, but the clones share their memory."""
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype


class Weights:
    """Hands out buffers that know how to fill themselves. Nothing is copied until the model is put together."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, Buffer] = {}
        self._widths: dict[Hashable, int] = {}

    def _buffer(self, key: Hashable, dtype: DType, size: int, fill: Callable[[Array], None]) -> Buffer:
        return self._buffers.setdefault(key, Buffer(dtype, size, fill=fill))

    def element(self, array: Array, index: Shape) -> Address:
        """Where one element is: in the panels of a large matrix that is packed anyway, or else in a row-major copy."""
        for matrix, at in ((array, index), (array.T, index[::-1])):
            if array.ndim == 2 and array.nbytes > SHARED_BYTES and (width := self.packed_width(matrix)):
                row, column = at
                return Address(
                    self.packed(matrix, 0, width), (column // width * len(matrix) + row) * width + column % width
                )

        def fill(target: Array) -> None:
            target.reshape(array.shape)[...] = array

        buffer = self._buffer(_identity(array), array.dtype, array.size, fill)
        return Address(buffer, dims.dot(index, dense_strides(array.shape)))

    def zeros(self, dtype: DType, count: int) -> Buffer:
        return self._buffer((dtype, count), dtype, count, lambda target: None)

    def gains(self, filters: Array) -> Buffer:
        """What Winograd's method weighs each input channel by, when it judges a patch."""

        def fill(target: Array) -> None:
            target[...] = channel_gains(filters)

        return self._buffer((_identity(filters), "gains"), filters.dtype, filters.shape[1], fill)

    def packed_width(self, matrices: Array) -> int | None:
        """The width at which these are already packed."""
        return self._widths.get(_identity(matrices))

    def packed(self, matrices: Array, batch_rank: int, width: int, winograd: int = 0) -> Buffer:
        """[*batch, *depth, columns] as [*batch, panel, *depth, width], with the last panel filled up with zeros."""
        columns = matrices.shape[-1]
        depth = ((winograd + 2) ** 2, matrices.shape[-2]) if winograd else matrices.shape[batch_rank:-1]
        shape = (*matrices.shape[:batch_rank], -(-columns // width), *depth, width)

        def fill(target: Array) -> None:
            panels = np.moveaxis(target.reshape(shape), batch_rank, 0)
            for start, panel in zip(range(0, columns, width), panels):
                if winograd:
                    transform_filters(winograd, matrices[..., start : start + width], panel[..., : columns - start])
                else:
                    panel[..., : columns - start] = matrices[..., start : start + width]

        self._widths[_identity(matrices)] = width
        return self._buffer((_identity(matrices), batch_rank, width, winograd), matrices.dtype, math.prod(shape), fill)
