"""The innermost loops of GEMMs, and the table that lists them. One function serves every GEMM with the same tile.

Each takes a table with a pointer for each tap and row of the lhs, and leaves its sums in a small tile in memory, where
the epilogue finds them. A new dot instruction is a row of `MICROKERNELS` and a function in `dots`.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from graphweld.backends.cpu import dots
from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.loops import ADDRESS, INDEX, Function, Pointer, Reg
from graphweld.backends.cpu.machine import Machine
from graphweld.backends.cpu.outliers import outlier_rate
from graphweld.ir import Array, Dim, DType, dims
from graphweld.ir.types import BF16, BOOL, F16, F32, F64, I8, I16, I32, U8
from graphweld.system import CACHE_LINE

# How the rhs lies: packed in panels of one tile's width, or in place with contiguous rows or columns.
Packing = Literal["panels", "rows", "columns"]

DOT_SIDE = 4  # a tile of dot products has at most this many rows, and this many columns at a time
MOST_ROWS = 8  # each row of a tile takes a general register for its pointer

_MOST_VECTORS = 4
_MOST_SPLITS = 3  # more gain nothing
_L2_BYTES_PER_CYCLE = 32
_ODD_WIDTH_COST = 1.01  # such panels seldom divide the columns, or share out evenly
_LOOP_CYCLES = 0.5  # what a step costs beyond its loads and multiplications
_LOAD_CYCLES = 0.25  # what a load's misses cost on average, even when a port is free for it
_BLOCK_BYTES = 128 << 10  # a block of a panel shares the second cache with the next one, and with the lhs
_LONGEST_SUM = 1024  # terms that one lane of a dot product adds in a row, which bounds its rounding error


class TileShape(NamedTuple):
    rows: int
    width: int  # in columns
    block_depth: int  # the most steps of depth for one call
    cycles: float  # for one step
    splits: int = 1  # the depth is read at this many places at once


class Microkernel(NamedTuple):
    lhs: DType
    rhs: DType
    accumulator: DType
    packings: tuple[Packing, ...]
    choose_tile: Callable[[Machine, Microkernel, int, int, int | None], TileShape]  # for rows, columns and any width
    generate: Callable[[Tile], Function]
    dot: Callable[[Reg, Reg, Reg], Reg] = dots.fma
    depth_group: int = 1  # how many elements of the depth one step takes
    features: frozenset[str] = frozenset()  # that the processor must have
    multiplies: float = 1  # instructions for each step and vector
    narrow_steps: int = 0  # it sums this many steps in 16 bits, and needs a constant rhs without its `outliers`
    most_outliers: float = 0  # with a larger share of those, a later row is faster
    temporaries: int = 0  # registers that it needs


def find_microkernel(
    machine: Machine, lhs: DType, rhs: DType, packing: Packing, weights: Array | None = None
) -> Microkernel | None:
    """The first row for these operands. `weights` are a constant rhs, as [..., depth, columns]."""

    def suits(row: Microkernel) -> bool:
        if not (steps := row.narrow_steps):
            return True
        if weights is None or weights.shape[-2] % (steps * row.depth_group):
            return False
        return outlier_rate(weights, steps) <= row.most_outliers

    fitting = (row for row in MICROKERNELS if (row.lhs, row.rhs) == (lhs, rhs) and packing in row.packings)
    return next((row for row in fitting if row.features <= machine.features and suits(row)), None)


class Tile(NamedTuple):
    """What a microkernel is specialised for. A stride that is None comes as an argument."""

    machine: Machine
    kind: Microkernel
    rows: int
    width: int  # the distance between the rows of the sums
    vectors: int = 1
    lhs_step: int | None = 1
    rhs_stride: int | None = None
    is_masked: bool = False  # the rhs may end within these vectors
    prefetches: int = 0  # lines at each step
    splits: int = 1

    @property
    def dtype(self) -> DType:
        return self.kind.accumulator


class _Call(NamedTuple):
    """A microkernel's arguments."""

    table: Pointer
    taps_apart: Dim  # in the table
    taps: Dim
    first: Dim  # step of each run
    depth: Dim
    lhs_step: Dim
    rhs: Pointer
    rhs_stride: Dim
    columns: Dim
    sums: Pointer
    resumes: Reg  # the sums already hold an earlier block's
    ahead: Pointer  # the bytes to prefetch
    ahead_step: Dim
    padding: Reg  # the run of zeros, if the table may list it


def _define(name: str, tile: Tile, body: Callable[[_Call], None]) -> Function:
    rhs = [tile.kind.rhs]
    parameters = [ADDRESS], *[INDEX] * 5, rhs, INDEX, INDEX, [tile.dtype], BOOL, [U8], INDEX, ADDRESS
    return k.function(name, *parameters)(lambda *arguments: body(_Call(*arguments)))


def _live_taps(call: _Call, rows: int) -> Iterator[tuple[Dim, list[Reg]]]:
    """Loops over the taps, but for those at which every row reads padding. Yields each with its rows' runs."""
    for tap in k.loop(call.taps, name="tap"):
        runs = [call.table[tap * call.taps_apart + row] for row in range(rows)]
        with k.when(functools.reduce(operator.or_, (k.not_equal(run, call.padding) for run in runs))):
            yield tap, runs


def _interleaved(count: Dim, splits: int) -> Iterator[tuple[int, Dim]]:
    """Loops over a range that is cut into splits, with a step of each in turn. Yields the split and the index."""
    length = count // splits
    for at in k.loop(length, name="depth"):
        yield from ((split, split * length + at) for split in range(splits))
    for at in k.loop(splits * length, count, name="rest"):
        yield 0, at


def _outer_product_tile(machine: Machine, kind: Microkernel, rows: int, columns: int, width: int | None) -> TileShape:
    """The tile of m rows and v vectors that covers the result in the fewest cycles."""
    lanes = machine.lanes(kind.accumulator)
    vectors = -(-columns // lanes)

    def step(m: int, v: int) -> float:
        arithmetic = m * v * kind.multiplies / machine.fma_ports
        limits = arithmetic, (m + v) / machine.load_ports, v * machine.vector_bytes / _L2_BYTES_PER_CYCLE
        return max(*limits, machine.fma_latency) + _LOOP_CYCLES

    def total(tile: tuple[int, int]) -> float:
        pieces = itertools.product(_pieces(rows, tile[0]), _pieces(vectors, tile[1]))
        return sum(a * b * (step(m, v) + (m + v) * _LOAD_CYCLES) for (m, a), (v, b) in pieces)

    tiles = [
        (m, v)
        for v in ([width // lanes] if width else range(min(_MOST_VECTORS, vectors), 0, -1))
        for m in range(min(MOST_ROWS, rows), 0, -1)
        if m * v + v + 1 + kind.temporaries <= machine.registers
    ]
    m, v = min(tiles, key=lambda tile: total(tile) * (_ODD_WIDTH_COST if tile[1] % 2 else 1))
    # A lone tile reads each weight once, so it waits for memory, which serves several places faster than one.
    splits = min(_MOST_SPLITS, MOST_ROWS // m) if rows <= m and (m + 2) * v < machine.registers else 1
    return TileShape(m, v * lanes, _BLOCK_BYTES // (v * machine.vector_bytes) * splits, step(m, v), splits)


def _pieces(count: int, size: int) -> list[tuple[int, int]]:
    """The sizes of the pieces that `count` is cut into, and how many there are of each."""
    return [(size, count // size), *[(count % size, 1)] * bool(count % size)]


@functools.lru_cache(maxsize=256)
def outer_products(tile: Tile) -> Function:
    """Sums, over the depth, one group of elements of each row times a few vectors of the rhs."""
    kind, lanes = tile.kind, tile.machine.lanes(tile.dtype)
    word = kind.lhs if kind.depth_group == 1 else I32  # a group, which is broadcast as one
    rhs_dtype = kind.rhs if kind.rhs.itemsize == kind.lhs.itemsize else kind.lhs
    length = lanes * kind.depth_group
    places = [(row, vector * lanes + k.lane(lanes)) for row in range(tile.rows) for vector in range(tile.vectors)]

    def body(call: _Call) -> None:
        first, depth, rhs, columns, sums = call.first, call.depth, call.rhs, call.columns, call.sums
        step, stride = tile.lhs_step or call.lhs_step, tile.rhs_stride or call.rhs_stride
        masks = [k.first_lanes(columns - v * lanes, lanes) if tile.is_masked else None for v in range(tile.vectors)]
        # Too few sums would wait for one another, so then the splits have several banks of them.
        wanted = -(-tile.machine.fma_ports * tile.machine.fma_latency // len(places))
        banks = [[k.Var(k.literal(0, tile.dtype, lanes)) for _ in places] for _ in range(min(tile.splits, wanted))]
        for tap, runs in _live_taps(call, tile.rows):
            lhs_runs = [Pointer(run, word, first * step).view(word) for run in runs]
            for split, at in _interleaved(depth, tile.splits):
                start, totals = rhs + (tap * depth + at) * stride + k.lane(length), banks[split % len(banks)]
                vectors = [k.convert(k.load(start + v * length, mask), rhs_dtype) for v, mask in enumerate(masks)]
                for line in range(tile.prefetches):
                    k.prefetch(call.ahead + (tap * depth + at) * call.ahead_step + line * CACHE_LINE, 2)
                for row, lhs in enumerate(lhs_runs):
                    element = k.bitcast(k.splat(lhs[at * step], lanes), kind.lhs)
                    for total, vector in zip(totals[row * tile.vectors :], vectors):
                        total.value = kind.dot(total.value, element, vector)
        totals, *others = banks
        for bank in others:
            for total, other in zip(totals, bank):
                total.value += other.value
        with k.when(call.resumes):  # adding the earlier blocks last keeps a deep sum accurate
            for total, (row, column) in zip(totals, places):
                total.value += sums[row * tile.width + column]
        for total, (row, column) in zip(totals, places):
            sums[row * tile.width + column] = total.value

    return _define(f"tile_{tile.rows}x{tile.vectors * lanes}", tile, body)


def _narrow_tile(machine: Machine, kind: Microkernel, rows: int, columns: int, width: int | None) -> TileShape:
    """With the sums in memory, a tile can be as large as is useful."""
    lanes, m = machine.lanes(I32), -(-rows // -(-rows // MOST_ROWS))
    m = next((m for m in (MOST_ROWS, MOST_ROWS - 1) if rows % m == 0), m)
    v = width // lanes if width else min(-(-columns // lanes), _MOST_VECTORS)
    cycles = m * v * kind.multiplies / machine.fma_ports + _LOOP_CYCLES
    return TileShape(m, v * lanes, _BLOCK_BYTES // (v * machine.vector_bytes), cycles)


@functools.lru_cache(maxsize=256)
def narrow_outer_products(tile: Tile) -> Function:
    """The same for bytes, in runs of steps that add up in 16 bits. A run's weights fill the registers, so the sums
    wait in memory."""
    steps, lanes = tile.kind.narrow_steps, tile.machine.lanes(I32)
    vectors, together = range(0, tile.vectors * lanes, lanes), tile.machine.registers // 2 // steps

    def body(call: _Call) -> None:
        sums = call.sums + k.lane(lanes)
        with k.when(~call.resumes):
            for row, at in itertools.product(range(tile.rows), vectors):
                sums[row * tile.width + at] = 0
        for tap, runs in _live_taps(call, tile.rows):
            words = [Pointer(run, I32, call.first).view(I32) for run in runs]
            for run in k.loop(call.depth // steps, name="depth"):
                first = tap * call.depth + run * steps
                for step, line in itertools.product(range(steps), range(tile.prefetches)):
                    k.prefetch(call.ahead + (first + step) * call.ahead_step + line * CACHE_LINE, 2)
                start = call.rhs + first * 4 * tile.width + k.lane(4 * lanes)
                for some in (vectors[at : at + together] for at in range(0, tile.vectors, together)):
                    columns = [[start[4 * (step * tile.width + at)] for step in range(steps)] for at in some]
                    for row, word in enumerate(words):
                        groups = [k.bitcast(k.splat(word[run * steps + step], lanes), U8) for step in range(steps)]
                        for at, weights in zip(some, columns):
                            total = functools.reduce(operator.add, map(dots.byte_pairs, groups, weights))
                            sums[row * tile.width + at] += dots.widened_pairs(total)

    return _define(f"tile_{tile.rows}x{tile.vectors * lanes}", tile, body)


def _dot_product_tile(machine: Machine, kind: Microkernel, rows: int, columns: int, width: int | None) -> TileShape:
    m, lanes = min(rows, DOT_SIDE, (machine.registers - 2) // (DOT_SIDE + 1)), machine.lanes(kind.accumulator)
    return TileShape(m, _MOST_VECTORS * lanes, _LONGEST_SUM * lanes, 2 * max(m, DOT_SIDE))


@functools.lru_cache(maxsize=256)
def dot_products(tile: Tile) -> Function:
    """For an rhs whose columns are contiguous: vectors run along the depth, and are summed at the end."""
    lanes = tile.machine.lanes(tile.dtype)
    side = min(DOT_SIDE, lanes)

    def body(call: _Call) -> None:
        depth, rhs, stride, columns, sums = call.depth, call.rhs, call.rhs_stride, call.columns, call.sums
        lhs_runs = [Pointer(call.table[row], tile.dtype, call.first).view(tile.dtype) for row in range(tile.rows)]
        for group in k.loop(dims.ceil_div(columns, side), name="group"):
            rhs_runs = [
                (rhs + dims.minimum(group * side + at, columns - 1) * stride).view(rhs.dtype) for at in range(side)
            ]
            totals = [[k.Var(k.literal(0, tile.dtype, lanes)) for _ in rhs_runs] for _ in lhs_runs]
            for at, mask in k.vector_steps(0, dims.ceil_div(depth, lanes), depth, lanes, tile.machine.has_masks):
                xs = [_zero_unless(mask, k.load(lhs + at, mask)) for lhs in lhs_runs]
                for column, source in enumerate(rhs_runs):
                    y = k.convert(_zero_unless(mask, k.load(source + at, mask)), tile.dtype)
                    for row, x in enumerate(xs):
                        totals[row][column].value = k.fma(x, y, totals[row][column].value)
            for row, totals_of_row in enumerate(totals):
                place = row * tile.width + group * side + k.lane(side)
                total = k.Var(k.sum_each([total.value for total in totals_of_row]))
                with k.when(call.resumes):
                    total.value += sums[place]
                sums[place] = total.value

    return _define(f"dots_{tile.rows}", tile, body)


def _zero_unless(mask: Reg | None, x: Reg) -> Reg:
    return x if mask is None else k.select(mask, x, 0)


def _integers(lhs: DType, dot: Callable[[Reg, Reg, Reg], Reg], *features: str, **facts: Any) -> Microkernel:
    group = I32.itemsize // lhs.itemsize
    return Microkernel(
        lhs, I8, I32, ("panels",), _outer_product_tile, outer_products, dot, group, frozenset(features), **facts
    )


def _narrow(steps: int, most_outliers: float) -> Microkernel:
    row = _integers(
        U8, dots.pmaddubsw, "avx2", multiplies=1 + 1 / steps, narrow_steps=steps, most_outliers=most_outliers
    )
    return row._replace(choose_tile=_narrow_tile, generate=narrow_outer_products)


_OUTER_PRODUCTS = _outer_product_tile, outer_products
_FLOAT_PAIRS = (F32, F32), (F32, F16), (F32, BF16), (F32, I8), (F64, F64)  # a narrow rhs is widened as it is loaded

# The first row that fits is used.
MICROKERNELS = (
    *(Microkernel(a, b, a, ("panels", "rows"), *_OUTER_PRODUCTS) for a, b in _FLOAT_PAIRS),
    *(Microkernel(a, b, a, ("columns",), _dot_product_tile, dot_products) for a, b in _FLOAT_PAIRS),
    _integers(U8, dots.vpdpbusd, "avx512vnni"),
    _integers(U8, dots.vpdpbusd, "avxvnni"),
    _narrow(steps=4, most_outliers=0.001),
    _narrow(steps=2, most_outliers=0.004),
    _narrow(steps=1, most_outliers=0.005),
    _integers(I16, dots.pmaddwd, "avx2", temporaries=1),
    _integers(U8, dots.usdot, "i8mm"),
    _integers(I8, dots.sdot, "dotprod"),
    _integers(I16, dots.plain)._replace(depth_group=1),  # which LLVM makes NEON's smlal
    Microkernel(BF16, BF16, F32, ("panels",), *_OUTER_PRODUCTS, dots.vdpbf16ps, 2, frozenset({"avx512bf16"})),
    Microkernel(BF16, BF16, F32, ("panels",), *_OUTER_PRODUCTS, dots.bfdot, 2, frozenset({"bf16"})),
)
