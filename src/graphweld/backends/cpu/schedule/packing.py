"""The constants that kernels read, each kept once, and packed into panels where a GEMM reads them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from graphweld.backends.cpu.microkernels.outliers import split_outliers
from graphweld.backends.cpu.schedule.winograd import transform_filters
from graphweld.backends.weights import Packed, fingerprint
from graphweld.fusion.buffers import Address, Buffer, identity
from graphweld.fusion.formula import Formula, Operand, Term
from graphweld.ir import Array, DType
from graphweld.passes.block_weights import packed_rows
from graphweld.rearranging import Field, Part, reshaped
from graphweld.runtime.executable import Listing

_SHARED_BYTES = 1 << 20  # a smaller constant is worth a second copy in a better order


@dataclass(eq=False)
class Panels(Packed):
    """A constant of [*batch, *depth, columns], stored as [*batch, panel, *depth, width, depth group].

    A depth group is the neighbours along the depth that one instruction multiplies. Zeros fill the last panel.
    """

    shape: tuple[int, ...] = ()  # as stored
    batch_rank: int = 0
    bits: int = 0  # of each code, if a depth group is the codes that share a word
    winograd: int = 0  # the patch size for which the filters are transformed, if they are
    fingerprint: str = ""

    @property
    def width(self) -> int:  # type: ignore[override]
        return self.shape[-2]

    def fill(self, target: Array) -> list[Part]:
        constant, panels = self.constant, np.moveaxis(target.reshape(self.shape), self.batch_rank, 0)
        assert constant is not None
        columns = constant.shape[-1]
        if self.winograd:
            for start, panel in zip(range(0, columns, self.width), panels):
                filters = constant[..., start : start + self.width]
                transform_filters(self.winograd, filters, panel[..., : columns - start, 0])
            return []
        count = 8 // self.bits if self.bits else 1
        groups = constant.reshape(*constant.shape[:-2], -1, count, self.shape[-1], columns).swapaxes(-2, -1)
        whole, rest = divmod(columns, self.width)
        parts = []
        for at in range(count):
            field, source = Field(0, at * self.bits, self.bits) if count > 1 else None, groups[..., at, :, :]
            cut = source[..., : columns - rest, :].reshape(*source.shape[:-2], whole, self.width, self.shape[-1])
            parts += [Part(panels[:whole], np.moveaxis(cut, -3, 0), field)] if whole else []
            parts += [Part(panels[-1, ..., :rest, :], source[..., columns - rest :, :], field)] if rest else []
        return parts


class Packer:
    """Hands out buffers for constants. Nothing is copied until the model is put together."""

    def __init__(self, offered: Sequence[Listing] = ()) -> None:
        self._buffers: dict[Hashable, Buffer] = {}
        self._splits: dict[Hashable, tuple[Array, list[Address]]] = {}
        self._unsplit: dict[Hashable, Array] = {}
        self._widths: dict[Hashable, int] = {}
        self._offered = {listing.fingerprint: listing.width for listing in offered if listing.width}

    def zeros(self, dtype: DType, count: int) -> Address:
        return Address(self._buffers.setdefault((dtype, count), Buffer(dtype, count, constant=np.zeros(count, dtype))))

    def width(self, matrices: Array) -> int | None:
        """The width at which these are already packed, in this program or in one that it may borrow from."""
        return self._widths.get(identity(matrices)) or (
            self._offered.get(fingerprint(matrices)) if self._offered else None
        )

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
        if depth_group == 1:
            self._widths[identity(matrices)] = width
        return self._address(matrices, shape, batch_rank, 0, winograd)

    def _address(self, matrices: Array, shape: tuple[int, ...], rank: int, bits: int, winograd: int) -> Address:
        if (key := (identity(matrices), shape, bits, winograd)) not in self._buffers:
            mark = fingerprint(self._unsplit.get(identity(matrices), matrices))
            self._buffers[key] = Panels(
                matrices.dtype, math.prod(shape), None, matrices, False, shape, rank, bits, winograd, mark
            )
        return Address(self._buffers[key])

    def without_outliers(self, matrices: Array, batch_rank: int, steps: int, width: int) -> tuple[Array, list[Address]]:
        """What is left of the matrices, and the table of outliers if there are any."""
        if (key := (identity(matrices), steps, width)) not in self._splits:
            rest, table = split_outliers(reshaped(matrices, (-1, *matrices.shape[batch_rank:])), steps, width)
            tables = [] if table is None else [Address(Buffer(table.dtype, table.size, constant=table))]
            self._splits[key] = (rest := rest.reshape(matrices.shape) if tables else matrices), tables
            self._unsplit[identity(rest)] = matrices
        return self._splits[key]

    def codes(self, matrix: Array, bits: int, width: int) -> Address:
        """Panels in which the codes are packed as `Blockwise` says."""
        shape = -(-matrix.shape[1] // width), len(matrix) * bits // 32, width, 4
        return self._address(matrix, shape, 0, bits, 0)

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
