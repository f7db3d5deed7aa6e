"""The innermost loops of matrix products. One function serves every product with the same kind of tile.

Each takes a table with a pointer for each tap and row of the left operand, and leaves its sums in a small tile in
memory, where the epilogue finds them.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.kernels.arithmetic import cast
from graphweld.backends.cpu.kernels.evaluation import vector_steps
from graphweld.backends.cpu.kernels.routine import remembered
from graphweld.backends.cpu.loops import ADDRESS, INDEX, Function, Pointer, Reg
from graphweld.backends.cpu.machine import CACHE_LINE, Machine
from graphweld.backends.cpu.schedule.tiles import DOT_SIDE
from graphweld.ir import Dim, DType, dims
from graphweld.ir.types import BOOL, F32, F64, U8


class Tile(NamedTuple):
    """What a microkernel is specialised for. A stride that is None comes as an argument."""

    machine: Machine
    dtype: DType
    right_dtype: DType
    rows: int
    width: int  # the distance between the rows of the sums
    vectors: int = 1
    left_step: int | None = 1
    right_stride: int | None = None
    is_masked: bool = False  # the right operand may end within these vectors
    prefetches: int = 0  # lines at each step
    streams: int = 1


class _Call(NamedTuple):
    """A microkernel's arguments."""

    table: Pointer
    taps_apart: Dim  # in the table
    taps: Dim
    first: Dim  # step of each run
    depth: Dim
    left_step: Dim
    right: Pointer
    right_stride: Dim
    columns: Dim
    sums: Pointer
    resumes: Reg  # the sums already hold an earlier block's
    ahead: Pointer  # the bytes to prefetch
    ahead_step: Dim
    padding: Reg  # the run of zeros, if the table may list it


def _define(name: str, tile: Tile, body: Callable[[_Call], None]) -> Function:
    right = [tile.right_dtype]
    parameters = [ADDRESS], *[INDEX] * 5, right, INDEX, INDEX, [tile.dtype], BOOL, [U8], INDEX, ADDRESS
    return k.function(name, *parameters)(lambda *arguments: body(_Call(*arguments)))


def _live_taps(call: _Call, rows: int) -> Iterator[tuple[Dim, list[Reg]]]:
    """Loops over the taps, but for those at which every row reads padding. Yields each with its rows' runs."""
    for tap in k.loop(call.taps, name="tap"):
        runs = [call.table[tap * call.taps_apart + row] for row in range(rows)]
        with k.when(functools.reduce(operator.or_, (k.not_equal(run, call.padding) for run in runs))):
            yield tap, runs


def _interleaved(count: Dim, streams: int) -> Iterator[tuple[int, Dim]]:
    """Loops over a range that is cut into streams, with a step of each in turn. Yields the stream and the index."""
    length = count // streams
    for at in k.loop(length, name="depth"):
        yield from ((stream, stream * length + at) for stream in range(streams))
    for at in k.loop(streams * length, count, name="rest"):
        yield 0, at


@remembered
def outer_products(tile: Tile) -> Function:
    """Sums, over the depth, one element of each row times a few vectors of the right operand."""
    lanes = tile.machine.lanes(tile.dtype)
    places = [(row, vector * lanes + k.lane(lanes)) for row in range(tile.rows) for vector in range(tile.vectors)]

    def body(call: _Call) -> None:
        first, depth, right, columns, sums = call.first, call.depth, call.right, call.columns, call.sums
        step, stride = tile.left_step or call.left_step, tile.right_stride or call.right_stride
        masks = [k.first_lanes(columns - v * lanes, lanes) if tile.is_masked else None for v in range(tile.vectors)]
        # Too few sums would wait for one another, so then the streams have several banks of them.
        wanted = -(-tile.machine.fma_ports * tile.machine.fma_latency // len(places))
        banks = [[k.Var(k.literal(0, tile.dtype, lanes)) for _ in places] for _ in range(min(tile.streams, wanted))]
        for tap, runs in _live_taps(call, tile.rows):
            lefts = [Pointer(run, tile.dtype, first * step).view(tile.dtype) for run in runs]
            for stream, at in _interleaved(depth, tile.streams):
                start, totals = right + (tap * depth + at) * stride + k.lane(lanes), banks[stream % len(banks)]
                vectors = [cast(k.load(start + v * lanes, mask), tile.dtype) for v, mask in enumerate(masks)]
                for line in range(tile.prefetches):
                    k.prefetch(call.ahead + (tap * depth + at) * call.ahead_step + line * CACHE_LINE, 2)
                for row, left in enumerate(lefts):
                    element = k.splat(left[at * step], lanes)
                    for total, vector in zip(totals[row * tile.vectors :], vectors):
                        total.value = k.fma(element, vector, total.value)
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


@remembered
def dot_products(tile: Tile) -> Function:
    """For a right operand whose columns are contiguous: vectors run along the depth, and are summed at the end."""
    lanes = tile.machine.lanes(tile.dtype)
    side = min(DOT_SIDE, lanes)

    def body(call: _Call) -> None:
        depth, right, stride, columns, sums = call.depth, call.right, call.right_stride, call.columns, call.sums
        lefts = [Pointer(call.table[row], tile.dtype, call.first).view(tile.dtype) for row in range(tile.rows)]
        for group in k.loop(dims.ceil_div(columns, side), name="group"):
            rights = [
                (right + dims.minimum(group * side + at, columns - 1) * stride).view(right.dtype) for at in range(side)
            ]
            totals = [[k.Var(k.literal(0, tile.dtype, lanes)) for _ in rights] for _ in lefts]
            for at, mask in vector_steps(0, dims.ceil_div(depth, lanes), depth, lanes, tile.machine.has_masks):
                xs = [_zero_unless(mask, k.load(left + at, mask)) for left in lefts]
                for column, source in enumerate(rights):
                    y = cast(_zero_unless(mask, k.load(source + at, mask)), tile.dtype)
                    for row, x in enumerate(xs):
                        totals[row][column].value = k.fma(x, y, totals[row][column].value)
            for row, totals_of_row in enumerate(totals):
                place = row * tile.width + group * side + k.lane(side)
                total = k.Var(k.sum_each([total.value for total in totals_of_row]))
                with k.when(call.resumes):
                    total.value += sums[place]
                sums[place] = total.value

    return _define(f"dots_{tile.rows}", tile, body)


@remembered
def accumulate(machine: Machine) -> Function:
    """Adds one block's sums to totals in float64, and replaces the sums with those totals."""
    lanes = machine.lanes(F64)

    @k.function("accumulate", [F32], [F64], INDEX, BOOL)
    def function(sums: Pointer, totals: Pointer, count: Dim, resumes: Reg) -> None:
        for vector in k.loop(count // lanes):
            at = vector * lanes + k.lane(lanes)
            totals[at] = total = k.convert(sums[at], F64) + k.select(resumes, totals[at], 0)
            sums[at] = k.convert(total, F32)

    return function


def _zero_unless(mask: Reg | None, x: Reg) -> Reg:
    return x if mask is None else k.select(mask, x, 0)
