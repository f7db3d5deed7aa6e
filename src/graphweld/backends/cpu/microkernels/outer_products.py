"""The usual microkernel: a tile of sums in registers, to which each step adds an outer product."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.loops import Function, Pointer
from graphweld.backends.cpu.machine import Machine
from graphweld.backends.cpu.microkernels.interface import (
    BLOCK_BYTES,
    LOOP_CYCLES,
    MOST_ROWS,
    MOST_VECTORS,
    Call,
    Microkernel,
    Tile,
    TileShape,
    define,
    live_taps,
)
from graphweld.ir import Dim
from graphweld.ir.types import I32
from graphweld.system import CACHE_LINE

_MOST_SPLITS = 3  # more gain nothing
_L2_BYTES_PER_CYCLE = 32
_ODD_WIDTH_COST = 1.01  # such panels seldom divide the columns, or share out evenly
_LOAD_CYCLES = 0.25  # what a load's misses cost on average, even when a port is free for it


def _interleaved(count: Dim, splits: int) -> Iterator[tuple[int, Dim]]:
    """Loops over a range that is cut into splits, with a step of each in turn. Yields the split and the index."""
    length = count // splits
    for at in k.loop(length, name="depth"):
        yield from ((split, split * length + at) for split in range(splits))
    for at in k.loop(splits * length, count, name="rest"):
        yield 0, at


def outer_product_tile(machine: Machine, kind: Microkernel, rows: int, columns: int, width: int | None) -> TileShape:
    """The tile of m rows and v vectors that covers the result in the fewest cycles."""
    lanes = machine.lanes(kind.accumulator)
    vectors = -(-columns // lanes)

    def step(m: int, v: int) -> float:
        arithmetic = m * v * kind.multiplies / machine.fma_ports
        limits = arithmetic, (m + v) / machine.load_ports, v * machine.vector_bytes / _L2_BYTES_PER_CYCLE
        return max(*limits, machine.fma_latency) + LOOP_CYCLES

    def total(tile: tuple[int, int]) -> float:
        pieces = itertools.product(_pieces(rows, tile[0]), _pieces(vectors, tile[1]))
        return sum(a * b * (step(m, v) + (m + v) * _LOAD_CYCLES) for (m, a), (v, b) in pieces)

    tiles = [
        (m, v)
        for v in ([width // lanes] if width else range(min(MOST_VECTORS, vectors), 0, -1))
        for m in range(min(MOST_ROWS, rows), 0, -1)
        if m * v + v + 1 + kind.temporaries <= machine.registers
    ]
    m, v = min(tiles, key=lambda tile: total(tile) * (_ODD_WIDTH_COST if tile[1] % 2 else 1))
    # A lone tile reads each weight once, so it waits for memory, which serves several places faster than one.
    splits = min(_MOST_SPLITS, MOST_ROWS // m) if rows <= m and (m + 2) * v < machine.registers else 1
    return TileShape(m, v * lanes, BLOCK_BYTES // (v * machine.vector_bytes) * splits, step(m, v), splits)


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

    def body(call: Call) -> None:
        first, depth, rhs, columns, sums = call.first, call.depth, call.rhs, call.columns, call.sums
        step, stride = tile.lhs_step or call.lhs_step, tile.rhs_stride or call.rhs_stride
        masks = [k.first_lanes(columns - v * lanes, lanes) if tile.is_masked else None for v in range(tile.vectors)]
        # Too few sums would wait for one another, so then the splits have several banks of them.
        wanted = -(-tile.machine.fma_ports * tile.machine.fma_latency // len(places))
        banks = [[k.Var(k.literal(0, tile.dtype, lanes)) for _ in places] for _ in range(min(tile.splits, wanted))]
        for tap, runs in live_taps(call, tile.rows):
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

    return define(f"tile_{tile.rows}x{tile.vectors * lanes}", tile, body)
