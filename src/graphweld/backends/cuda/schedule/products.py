"""A contraction as one formula: its operands, a "dot" over all its taps and depth, and its epilogue."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from graphweld.backends.cuda.schedule.formulas import counters, points, substituted, with_buffers, with_own_picks
from graphweld.backends.cuda.schedule.specs import is_dot
from graphweld.fusion.buffers import Address, Buffer, dense_strides, identity
from graphweld.fusion.contractions import Contraction
from graphweld.fusion.formula import Formula, Operand, Reduction, Store
from graphweld.fusion.indices import Axis, Guards, ample, inside
from graphweld.fusion.steps import Launch
from graphweld.fusion.terms import Terms
from graphweld.ir import Array, Dim, DType, dims
from graphweld.ir.types import BF16, F16, F32, I8, I64, U8
from graphweld.passes.block_weights import packed_rows

DEPTH = "·deep"

_FEW = 4  # with fewer rows or columns, or a shorter depth, most of a tensor core's tile would be empty
_TENSOR_CORE_TYPES = F16, BF16, I8


class Products:
    """Lays out each constant rhs once, with its depth contiguous, which is how tensor cores read it."""

    def __init__(self) -> None:
        self._weights: dict[Hashable, Buffer] = {}

    def formula(self, launch: Launch) -> Formula:
        """Its axes are the batch, the row and the column."""
        kernel: Contraction = launch.kernel
        space, terms = kernel.space, Terms()
        depth = Axis(DEPTH, points([*space.taps, space.depth]))
        (index, guards), source = space.lhs(), _address(launch.operands[0])
        offset = source.offset + kernel.lhs.at(index)
        lhs = terms.add("load", kernel.lhs.dtype, operand=source.buffer, offset=offset, guards=guards)
        rhs = self._decoded(launch, depth, terms) if kernel.blocks else self._rhs(launch, depth, terms)
        is_narrow = kernel.lhs.dtype == terms.terms[rhs].dtype in _TENSOR_CORE_TYPES
        operands = (lhs, rhs) if is_narrow else (_cast(terms, x, kernel.dtype) for x in (lhs, rhs))
        product = terms.add("reduction", kernel.dtype, *operands, detail=Reduction("dot", (depth,)))
        stores = [
            store
            for start, part in kernel.epilogue
            for store in _epilogue(with_buffers(part, launch.operands), space.column, start, product, terms)
        ]
        axes = space.batch, space.row, space.column
        whole = Formula(axes, tuple(terms.terms), tuple(stores))
        return substituted(whole, axes, counters([*space.taps, space.depth], depth.counter))

    def _rhs(self, launch: Launch, depth: Axis, terms: Terms) -> int:
        kernel, source = launch.kernel, _address(launch.operands[1])
        space, weights = kernel.space, source.buffer.constant if kernel.is_rhs_constant else None
        if weights is None:
            buffer, offset = source.buffer, source.offset + kernel.rhs.at(space.rhs(space.column.counter))
        elif kernel.is_depthwise:  # its threads run across the channels
            buffer, offset = self._constant(space.matrices(weights)), depth.counter * space.column.extent
            offset += space.column.counter
        else:
            rank, matrices = len(space.batch_shape), space.matrices(weights)
            distinct = matrices[tuple(slice(None if step else 1) for step in matrices.strides[:rank])]
            buffer = self._constant(np.moveaxis(distinct, -1, rank))
            number = dims.dot(space.batches, dense_strides(distinct.shape[:rank]))
            offset = (number * space.column.extent + space.column.counter) * depth.extent + depth.counter
        return terms.add("load", kernel.rhs.dtype, operand=buffer, offset=offset)

    def _decoded(self, launch: Launch, depth: Axis, terms: Terms) -> int:
        """The weights of a `block_matmul`. Its codes stay packed as `packed_rows` leaves them."""
        bits, column, at = launch.kernel.blocks.bits, launch.kernel.space.column.counter, depth.counter
        codes, scales, zero_points = (_address(x).buffer for x in launch.operands[1:4])
        assert codes.constant is not None
        if (key := (identity(codes.constant), bits)) not in self._weights:
            rows = packed_rows(codes.constant.T, bits)
            self._weights[key] = Buffer(U8, rows.size, constant=rows)
        (count, columns), packed, per_word = codes.constant.shape, self._weights[key], 32 // bits
        offset = column * (packed.size // columns) + at // per_word * 4 + at % 4
        shift = terms.add("cast", U8, terms.add("index", I64, offset=at % per_word // 4 * bits))
        field = terms.add("shift_right", U8, terms.add("load", U8, operand=packed, offset=offset), shift)
        code = terms.add("bit_and", U8, field, terms.literal(2**bits - 1, U8))

        def of_block(buffer: Buffer, dtype: DType) -> int:
            assert buffer.constant is not None
            place = at // (count // len(buffer.constant)) * columns + column if buffer.constant.ndim else 0
            return _cast(terms, terms.add("load", buffer.dtype, operand=buffer, offset=place), dtype)

        if scales.constant is not None and scales.constant.ndim == 1:  # palettes
            place = terms.add("add", I64, _cast(terms, code, I64), of_block(zero_points, I64))
            entry = Axis("·pick of a palette", scales.size)
            pick = terms.add("pick", I64, place, offset=entry.extent, detail=entry.name)
            return terms.add("after", F32, _cast(terms, _load(terms, scales, entry.counter), F32), pick)
        centered = terms.add("sub", F32, _cast(terms, code, F32), of_block(zero_points, F32))
        return terms.add("mul", F32, centered, of_block(scales, F32))

    def _constant(self, array: Array) -> Buffer:
        return self._weights.setdefault(identity(array), Buffer(array.dtype, array.size, constant=array))


def fills_a_tile(formula: Formula) -> bool:
    """Whether a product's formula is a true matrix product, of a size and a type for `tl.dot`."""
    _, row, column = formula.axes
    (dot,) = filter(is_dot, formula.terms)
    (lhs, rhs), (depth,) = (formula.needs[arg] for arg in dot.args), dot.detail.axes
    is_matrix = row.name in lhs - rhs and column.name in rhs - lhs
    has_type = formula.terms[dot.args[0]].dtype in (F32, *_TENSOR_CORE_TYPES)
    return is_matrix and has_type and all(ample(axis.extent) >= _FEW for axis in (row, column, depth))


def as_sum(formula: Formula) -> Formula:
    """The formula with an ordinary sum of products in place of its dot."""
    terms, numbers = Terms(), list[int]()
    for term in formula.terms:
        args = [numbers[arg] for arg in term.args]
        if is_dot(term):
            args = [terms.add("mul", term.dtype, *(_cast(terms, arg, term.dtype) for arg in args))]
            term = term._replace(detail=term.detail._replace(kind="sum"))
        numbers.append(terms.put(term._replace(args=tuple(args))))
    return Formula(formula.axes, tuple(terms.terms), tuple(x._replace(term=numbers[x.term]) for x in formula.stores))


def _epilogue(part: Formula, column: Axis, start: Dim, product: int, terms: Terms) -> Sequence[Store]:
    """Adds the terms of one range of columns. They touch memory only within it."""
    own, at = part.axes[-1], column.counter - start
    within: Guards = inside([at], [own.extent])
    part = substituted(with_own_picks(part, len(terms.terms)), (), {own.name: at})
    numbers: list[int] = []
    for term in part.terms:
        guards = term.guards + within if term.op in ("load", "pick", "nonzero") else term.guards
        copy = term._replace(args=tuple(numbers[arg] for arg in term.args), guards=guards)
        numbers.append(product if term.op == "contraction" else terms.put(copy))
    return [
        store._replace(term=terms.add("after", part.terms[store.term].dtype, numbers[store.term], guards=within))
        for store in part.stores
    ]


def _load(terms: Terms, buffer: Buffer, offset: Dim) -> int:
    return terms.add("load", buffer.dtype, operand=buffer, offset=offset)


def _cast(terms: Terms, number: int, dtype: DType) -> int:
    return number if terms.terms[number].dtype == dtype else terms.add("cast", dtype, number)


def _address(operand: Operand) -> Address:
    assert isinstance(operand, Address)
    return operand
