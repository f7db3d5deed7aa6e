"""The microkernel for Arm's matrix instructions, which multiply two rows by two columns into a 2x2 block of sums."""

from __future__ import annotations

import functools
import itertools

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.loops import Function, Pointer
from graphweld.backends.cpu.machine import Machine
from graphweld.backends.cpu.microkernels.interface import (
    BLOCK_BYTES,
    LOOP_CYCLES,
    MOST_VECTORS,
    Call,
    Microkernel,
    Tile,
    TileShape,
    define,
    live_taps,
)
from graphweld.ir.types import I64
from graphweld.system import CACHE_LINE

_MOST_PAIRS = 3  # of rows, which with four vectors of columns take 24 registers


def pair_tile(machine: Machine, kind: Microkernel, rows: int, columns: int, width: int | None) -> TileShape:
    lanes = machine.lanes(kind.accumulator)
    m, v = min(rows, 2 * _MOST_PAIRS), width // lanes if width else min(-(-columns // lanes), MOST_VECTORS)
    cycles = m * v / machine.fma_ports + LOOP_CYCLES
    return TileShape(m, v * lanes, BLOCK_BYTES // (2 * v * machine.vector_bytes), cycles)


@functools.lru_cache(maxsize=256)
def pair_products(tile: Tile) -> Function:
    """A depth group is half a vector, so a vector of the rhs holds two columns."""
    kind, length = tile.kind, 2 * tile.kind.depth_group
    pairs = [(row, min(row + 1, tile.rows - 1)) for row in range(0, tile.rows, 2)]

    def body(call: Call) -> None:
        totals = [[k.Var(k.literal(0, tile.dtype, 4)) for _ in range(2 * tile.vectors)] for _ in pairs]
        for tap, runs in live_taps(call, tile.rows):
            groups = [Pointer(run, I64, call.first).view(I64) for run in runs]
            for at in k.loop(call.depth, name="depth"):
                step = tap * call.depth + at
                for line in range(tile.prefetches):
                    k.prefetch(call.ahead + step * call.ahead_step + line * CACHE_LINE, 2)
                lhs = [k.bitcast(k.vector([groups[row][at] for row in pair]), kind.lhs) for pair in pairs]
                for column, blocks in enumerate(zip(*totals)):
                    rhs = call.rhs[step * tile.width * kind.depth_group + column * length + k.lane(length)]
                    for total, rows in zip(blocks, lhs):
                        total.value = kind.dot(total.value, rows, rhs)
        for row, vector in itertools.product(range(tile.rows), range(tile.vectors)):
            left, right = (total.value for total in totals[row // 2][2 * vector : 2 * vector + 2])
            place = row * tile.width + 4 * vector + k.lane(4)
            sums = k.shuffle(left, right, [2 * (row % 2) + lane for lane in (0, 1, 4, 5)])
            call.sums[place] = k.select(call.resumes, sums + call.sums[place], sums)

    return define(f"pairs_{tile.rows}x{tile.vectors * 4}", tile, body)
