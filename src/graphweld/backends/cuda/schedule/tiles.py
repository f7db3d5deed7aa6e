"""The cost model that cuts a formula into tiles. Nothing is tuned by running it."""

from __future__ import annotations

import itertools

from graphweld.backends.cuda.architectures import Architecture
from graphweld.backends.cuda.schedule.formulas import counters, flattened, in_memory_order, points, stride, substituted
from graphweld.backends.cuda.schedule.products import DEPTH
from graphweld.backends.cuda.schedule.specs import ACROSS, DOWN, Tile, Tiled, is_dot
from graphweld.fusion.formula import Formula
from graphweld.fusion.indices import Axis, ample, typical
from graphweld.ir import DType
from graphweld.ir.types import F32, F64, I32, I64

_THREADS = 128  # of four warps
_LARGEST_TILE = 1024  # elements, which gives each thread two loads of 16 bytes
_SQUARE = 32  # the side of a tile that is transposed
_LONGEST_ROW = 4096  # that stays in registers
_SHORT_SUM = 32  # a thread takes so few terms alone

_SIDES = 16, 32, 64, 128, 256  # of a product's tile
_LARGEST_SUMS = {1: 128 * 256, 2: 128 * 256, 4: 128 * 128}  # by the operands' size
_PRODUCTS_PER_CYCLE = {1: 4096, 2: 2048, 4: 128}  # on one processor, likewise
_BYTES_PER_CYCLE = 32  # from the second cache to one processor
_STEP_CYCLES = 64  # what a step of the depth costs at the least
_STEP_BYTES = 128  # of each row, in one step
_MOST_STAGES = 4
_LIGHT_EPILOGUE = 6  # terms. A longer one needs the registers that the largest tiles fill

_ATOMICS = {"sum": (F32, F64, I32, I64), "max": (I32, I64), "min": (I32, I64)}


def power_of_two(size: int) -> int:
    """The first that is no smaller."""
    return 1 << max(size - 1, 0).bit_length()


def _fitted(axis: Axis, most: int, least: int = 1) -> int:
    return max(min(power_of_two(ample(axis.extent)), most), least)


def _shared_out(axis: Axis, gpu: Architecture, least: int, most: int) -> int:
    """A tile's size that leaves every processor a few programs."""
    return _fitted(axis, min(max(power_of_two(typical(axis.extent) // (4 * gpu.processors)), least), most))


def tile_loops(formula: Formula, gpu: Architecture) -> Tiled:
    """For elementwise work and reductions."""
    if not formula.reductions and (across := _across_the_grain(formula)):
        *others, last = (axis for axis in in_memory_order(formula) if axis != across)
        rest = Axis("·rest", points(others))
        width = _fitted(last, _LARGEST_TILE // _fitted(across, _SQUARE))
        tiles = Tile(rest, 1), Tile(across, _fitted(across, _LARGEST_TILE // width)), Tile(last, width, ACROSS)
        return Tiled(substituted(formula, (rest, across, last), counters(others, rest.counter)), tiles)
    return tile_rows(flattened(formula, [Axis("·row", points(formula.axes))]), gpu)


def _across_the_grain(formula: Formula) -> Axis | None:
    """An axis along which a load is contiguous, if the result is so along another."""
    axes = in_memory_order(formula)
    for term, axis in itertools.product(formula.terms, axes[:-1]):
        if term.op == "load" and stride(term.offset, axis) == 1 < stride(term.offset, axes[-1]):
            return axis
    return None


def tile_rows(formula: Formula, gpu: Architecture) -> Tiled:
    """For a formula whose first axis is its rows. All the others run along a row."""
    row = formula.axes[0]
    inner = [Axis(*item) for item in formula.extents.items() if item[0] != row.name]
    tiles = [Tile(axis, _row_tile(formula, row, axis), ACROSS, is_spread=False) for axis in inner]
    width = max((tile.size for tile in tiles), default=1)
    is_by_columns = width > 1 and not any(_is_contiguous(formula, axis) for axis in inner)
    most = max(_LARGEST_TILE * (2 if width > 1 else 1) // width, 1)
    rows = _shared_out(row, gpu, _SQUARE if is_by_columns else max(_THREADS // width, 1), most)
    return Tiled(formula, (Tile(row, rows), *tiles), warps=min(max(rows * width // 512, 4), 8))


def _is_contiguous(formula: Formula, axis: Axis) -> bool:
    return any(abs(stride(term.offset, axis)) == 1 for term in formula.terms if term.op == "load")


def _row_tile(formula: Formula, row: Axis, axis: Axis) -> int:
    if _is_contiguous(formula, row) and not _is_contiguous(formula, axis):
        return 1 if ample(axis.extent) <= _SHORT_SUM else 2 * _SQUARE
    if axis.extent in range(_LONGEST_ROW + 1):
        return _fitted(axis, _LONGEST_ROW)
    return _fitted(axis, _LARGEST_TILE)


def tile_scatter(formula: Formula, ordered: int, gpu: Architecture) -> Tiled:
    """Updates that may meet are atomic, or else each program takes all the indices in order, for its own columns."""
    (store,), steps, others = formula.stores, formula.axes[:ordered], in_memory_order(formula, formula.axes[ordered:])
    step, column = Axis("·step", points(steps)), Axis("·column", points(others))
    formula = substituted(formula, (step, column), counters(steps, step.counter) | counters(others, column.counter))
    width = _fitted(column, _THREADS)
    if formula.terms[store.term].dtype in _ATOMICS.get(store.kind, ()):
        return Tiled(formula, (Tile(step, _fitted(step, 4 * _THREADS // width)), Tile(column, width, ACROSS)))
    return Tiled(formula, (Tile(column, width, ACROSS), Tile(step, 1, is_spread=False)))


def _operand_type(formula: Formula) -> DType:
    return max((formula.terms[x.args[0]].dtype for x in filter(is_dot, formula.terms)), key=lambda x: x.itemsize)


def tile_product(formula: Formula, gpu: Architecture, has_tf32: bool) -> Tiled:
    """The tile that finishes first, given that programs run in waves of one for each processor."""
    (batch, row, column), depth = formula.axes, Axis(DEPTH, formula.extents[DEPTH])
    dtype = _operand_type(formula)
    size = dtype.itemsize
    step = _fitted(depth, _STEP_BYTES // size, least=max(32 // size, 16))
    rate = _PRODUCTS_PER_CYCLE[2] // 2 if has_tf32 and dtype == F32 else _PRODUCTS_PER_CYCLE[size]

    def counts(rows: int, columns: int) -> tuple[int, int]:
        return -(-typical(row.extent) // rows), -(-typical(column.extent) // columns)

    def cycles(tile: tuple[int, int]) -> float:
        down, across = counts(*tile)
        waves = -(-typical(batch.extent) * down * across // gpu.processors)
        return waves * (_STEP_CYCLES + step * max(tile[0] * tile[1] / rate, sum(tile) * size / _BYTES_PER_CYCLE))

    # Hopper's fastest instruction takes 64 rows.
    least = 64 if rate > _PRODUCTS_PER_CYCLE[4] and ample(row.extent) >= 64 else 16
    choices = itertools.product((side for side in _SIDES[:-1] if side >= least), _SIDES)
    is_heavy = sum({row.name, column.name} <= need for need in formula.needs) > _LIGHT_EPILOGUE
    most = _LARGEST_SUMS[4 if is_heavy else size]
    rows, columns = min((tile for tile in choices if tile[0] * tile[1] <= most), key=cycles)
    stages = min(gpu.shared_bytes // ((rows + columns) * step * size), -(-ample(depth.extent) // step), _MOST_STAGES)
    # Programs that run together should share the larger operand's tiles, so that it is read from memory once.
    sides = [Tile(row, rows, DOWN), Tile(column, columns, ACROSS)]
    order = 1 if typical(row.extent) >= typical(column.extent) else -1
    tiles = Tile(batch, 1), *sides[::order], Tile(depth, step, ACROSS, is_spread=False)
    return Tiled(formula, tiles, 8 if rows * columns >= _LARGEST_SUMS[size] // 2 else 4, stages, has_tf32)


def tile_attention(formula: Formula, gpu: Architecture, has_tf32: bool) -> Tiled:
    """A program takes some queries of one head past all the keys."""
    (batch, row, keys, features), depth = formula.axes, Axis(DEPTH, formula.extents[DEPTH])
    heads = [Tile(axis, _fitted(axis, _SIDES[-1], 16), ACROSS, is_spread=False) for axis in (depth, features)]
    head_bytes = max(tile.size for tile in heads) * _operand_type(formula).itemsize
    is_narrow = _operand_type(formula).itemsize == 2
    rows = _fitted(row, 64 if is_narrow else 32, 16)
    whole = _fitted(keys, 2 * _SIDES[-1], 16)
    is_short = isinstance(keys.extent, int) and whole <= 128 * (1 + is_narrow) and whole * head_bytes <= 32 << 10
    count = whole if is_short else max(min(64, (16 << 10) // head_bytes), 16)
    tiles = Tile(batch, 1), Tile(row, rows), Tile(keys, count, ACROSS, is_spread=False), *heads
    return Tiled(formula, tiles, 4, 2, has_tf32)
