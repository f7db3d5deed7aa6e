"""The constants that kernels read, each kept once, and packed into panels where a GEMM reads them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from graphweld.backends.cpu.microkernels.outliers import split_outliers
from graphweld.backends.cpu.schedule.winograd import transform_filters
from graphweld.backends.plans import copy_weight
from graphweld.fusion.buffers import Address, Buffer, identity
from graphweld.fusion.formula import Formula, Operand, Term
from graphweld.ir import Array, DType
from graphweld.passes.block_weights import packed_rows

_SHARED_BYTES = 1 << 20  # a smaller constant is worth a second copy in a better order


@dataclass(eq=False)
class Panels(Buffer):
    """A constant of [*batch, *depth, columns], stored as [*batch, panel, *depth, width, depth group].

    A depth group is the neighbours along the depth that one instruction multiplies. Zeros fill the last panel.
    """

    shape: tuple[int, ...] = ()  # as stored
    batch_rank: int = 0
    bits: int = 0  # of each code, if a depth group is the codes that share a word
    winograd: int = 0  # the patch size for which the filters are transformed, if they are


def fill(buffer: Buffer, target: Array) -> None:
    """Writes a weight into a flat array of zeros."""
    if not isinstance(buffer, Panels):
        return copy_weight(buffer, target)
    constant = buffer.constant
    assert constant is not None
    columns, width = constant.shape[-1], buffer.shape[-2]
    if buffer.bits:
        fields = constant.reshape(-1, 8 // buffer.bits, 4, columns)
        constant = functools.reduce(np.bitwise_or, (fields[:, at] << at * buffer.bits for at in range(fields.shape[1])))
        constant = constant.reshape(-1, columns)
    groups = np.moveaxis(constant.reshape(*constant.shape[:-2], -1, buffer.shape[-1], columns), -2, -1)
    for start, panel in zip(range(0, columns, width), np.moveaxis(target.reshape(buffer.shape), buffer.batch_rank, 0)):
        if buffer.winograd:
            transform_filters(buffer.winograd, constant[..., start : start + width], panel[..., : columns - start, 0])
        else:
            panel[..., : columns - start, :] = groups[..., start : start + width, :]


class Packer:
    """Hands out buffers for constants. Nothing is copied until the model is put together."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, Buffer] = {}
        self._splits: dict[Hashable, tuple[Array, list[Address]]] = {}
        self._widths: dict[Hashable, int] = {}

    def zeros(self, dtype: DType, count: int) -> Address:
        return Address(self._buffers.setdefault((dtype, count), Buffer(dtype, count, constant=np.zeros(count, dtype))))

    def width(self, matrices: Array) -> int | None:
        """The width at which these are already packed."""
        return self._widths.get(identity(matrices))

    def panels(self, matrices: Array, batch_rank: int, width: int, winograd: int = 0, depth_group: int = 1) -> Address:
        depth = ((winograd + 2) ** 2, matrices.shape[-2]) if winograd else matrices.shape[batch_rank:-1]
        shape = (
            *matrices.shape[:batch_rank],
            -(-matrices.shape[-1] // width),
            *depth[:-1],
            depth[-1] // depth_group,
            width,
            depth_group,
        )
        buffer = Panels(matrices.dtype, math.prod(shape), None, matrices, False, shape, batch_rank, 0, winograd)
        if depth_group == 1:
            self._widths[identity(matrices)] = width
        return Address(self._buffers.setdefault((identity(matrices), shape, winograd), buffer))

    def without_outliers(self, matrices: Array, batch_rank: int, steps: int, width: int) -> tuple[Array, list[Address]]:
        """What is left of the matrices, and the table of outliers if there are any."""
        if (key := (identity(matrices), steps, width)) not in self._splits:
            rest, table = split_outliers(matrices.reshape(-1, *matrices.shape[batch_rank:]), steps, width)
            tables = [] if table is None else [Address(Buffer(table.dtype, table.size, constant=table))]
            self._splits[key] = rest.reshape(matrices.shape), tables
        return self._splits[key]

    def codes(self, matrix: Array, bits: int, width: int) -> Address:
        """Panels in which the codes are packed as `Blockwise` says."""
        shape = -(-matrix.shape[1] // width), len(matrix) * bits // 32, width, 4
        buffer = Panels(matrix.dtype, math.prod(shape), None, matrix, False, shape, 0, bits)
        return Address(self._buffers.setdefault((identity(matrix), shape, "codes"), buffer))

    def share(self, formulas: Sequence[Formula], operands: Sequence[Operand]) -> tuple[list[Formula], list[Operand]]:
        """Has a kernel read a large matrix from its panels, if it is packed anyway, as a tied embedding is."""
        listed = list(operands)

        def redirected(term: Term) -> Term:
            address = operands[term.operand] if term.op == "load" else None
            if not isinstance(address, Address) or (array := address.buffer.constant) is None:
                return term
            if array.ndim != 2 or array.nbytes <= _SHARED_BYTES:
                return term
            index = (flat := address.offset + term.offset) // array.shape[1], flat % array.shape[1]
            for buffer in self._buffers.values():
                if isinstance(buffer, Panels) and (step := _order_in(buffer, array)):
                    (row, column), (_, groups, width, group) = index[::step], buffer.shape
                    place = (column // width * groups + row // group) * width + column % width
                    listed[term.operand] = Address(buffer)
                    return term._replace(offset=place * group + row % group)
            return term

        return [dataclasses.replace(x, terms=tuple(map(redirected, x.terms))) for x in formulas], listed


def _order_in(panels: Panels, array: Array) -> int:
    """1 if the panels hold this matrix, -1 if they hold its transpose, and otherwise 0."""
    matrix, bits = panels.constant, panels.bits
    if matrix is None or matrix.ndim != 2 or panels.winograd:
        return 0
    if not bits:
        return {identity(array): 1, identity(array.T): -1}.get(identity(matrix), 0)
    is_alike = (array.dtype, array.shape) == (matrix.dtype, (matrix.shape[1], len(matrix) * bits // 8))
    return -(is_alike and np.array_equal(packed_rows(matrix.T, bits), array))
