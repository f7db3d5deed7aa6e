"""Outer products of bytes that add up in 16 bits, for x86 processors without VNNI. See `outliers`."""

from __future__ import annotations

import functools
import itertools
import operator

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.loops import Function, Pointer
from graphweld.backends.cpu.machine import Machine
from graphweld.backends.cpu.microkernels import dots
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
from graphweld.ir.types import I32, U8
from graphweld.system import CACHE_LINE


def narrow_tile(machine: Machine, kind: Microkernel, rows: int, columns: int, width: int | None) -> TileShape:
    """With the sums in memory, a tile can be as large as is useful."""
    lanes, m = machine.lanes(I32), -(-rows // -(-rows // MOST_ROWS))
    m = next((m for m in (MOST_ROWS, MOST_ROWS - 1) if rows % m == 0), m)
    v = width // lanes if width else min(-(-columns // lanes), MOST_VECTORS)
    cycles = m * v * kind.multiplies / machine.fma_ports + LOOP_CYCLES
    return TileShape(m, v * lanes, BLOCK_BYTES // (v * machine.vector_bytes), cycles)


@functools.lru_cache(maxsize=256)
def narrow_outer_products(tile: Tile) -> Function:
    """Takes the steps in runs. A run's weights fill the registers, so the sums wait in memory."""
    steps, lanes = tile.kind.narrow_steps, tile.machine.lanes(I32)
    vectors, together = range(0, tile.vectors * lanes, lanes), tile.machine.registers // 2 // steps

    def body(call: Call) -> None:
        sums = call.sums + k.lane(lanes)
        with k.when(~call.resumes):
            for row, at in itertools.product(range(tile.rows), vectors):
                sums[row * tile.width + at] = 0
        for tap, runs in live_taps(call, tile.rows):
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

    return define(f"tile_{tile.rows}x{tile.vectors * lanes}", tile, body)
