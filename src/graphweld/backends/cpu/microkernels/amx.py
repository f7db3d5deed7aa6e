"""The microkernel for Intel's AMX, whose eight tile registers each hold a matrix of 16 rows.

Four hold a 32x32 tile of sums, two the lhs and two the rhs. A register is loaded from evenly spaced rows, so the first
two entries of the table say where all the rows are, and each has all its taps in one run.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.loops import Function, Pointer
from graphweld.backends.cpu.machine import Machine
from graphweld.backends.cpu.microkernels.interface import (
    Call,
    Microkernel,
    Tile,
    TileShape,
    define,
)
from graphweld.ir.types import I8, I32, I64, U8, U16
from graphweld.system import CACHE_LINE

SIDE = 16  # rows of a register, and 32-bit words in a row
LEAST_STEPS = 6  # an instruction takes as long however few it has, and with fewer the vector units keep up
SUMS, LHS, RHS = 0, 4, 6  # the first register of each

_CYCLES_PER_STEP = 8  # twice the instructions' own time, since they wait for the second cache
_ANY_DEPTH = 1 << 40


def amx_tile(machine: Machine, kind: Microkernel, rows: int, columns: int, width: int | None) -> TileShape:
    """The whole depth takes one call: reloading the sums would cost as much as the cache misses that it saved."""
    return TileShape(2 * SIDE, SIDE * (2 if columns > SIDE else 1), _ANY_DEPTH, _CYCLES_PER_STEP)


def steps_at_once(depth: int) -> int:
    """The registers are cut to a size that divides the depth, so that neither operand needs padding."""
    return next(steps for steps in range(SIDE, 0, -1) if depth % steps == 0)


def instruction(name: str, *operands: Any, registers: tuple[int, ...] = ()) -> None:
    k.call(k.External(f"llvm.x86.{name}"), *(k.literal(register, I8) for register in registers), *operands)


@contextmanager
def configured(steps: int) -> Iterator[None]:
    """Shapes this thread's registers, and frees them afterwards. Other libraries shape them otherwise."""
    config = np.zeros(64, U8)
    config[0] = 1  # the palette
    config[16:32].view(U16)[:] = [4 * SIDE] * 4 + [4 * steps] * 2 + [4 * SIDE] * 2  # bytes in a row
    config[48:56] = [SIDE] * 6 + [steps] * 2  # rows
    instruction("ldtilecfg", k.table(config))
    yield
    instruction("tilerelease")


def multiply(kind: Microkernel, row: int, column: int) -> None:
    name = "tdpbusd" if kind.accumulator == I32 else "tdpbf16ps"
    instruction(name, registers=(SUMS + 2 * row + column, LHS + row, RHS + column))


@functools.lru_cache(maxsize=256)
def tile_products(tile: Tile) -> Function:
    places = list(itertools.product(range(tile.rows // SIDE), range(tile.vectors)))
    row_bytes = 4 * tile.width  # of the sums, and of one step of the rhs

    def body(call: Call) -> None:
        lhs, rhs, sums = Pointer(call.table[0], U8), call.rhs.view(U8), call.sums.view(U8)
        stride = k.as_index(call.table.view(I64)[1] - call.table.view(I64)[0], low=None)
        for row, column in places:
            instruction("tilezero", registers=(SUMS + 2 * row + column,))
        for at in k.loop(call.taps * call.depth // tile.steps, name="depth"):
            step = at * tile.steps
            for row, column in places:
                if column == 0:  # with the hint that it passes through, so that the panel stays in the nearest cache
                    instruction("tileloaddt164", lhs + row * SIDE * stride + 4 * step, stride, registers=(LHS + row,))
                if row == 0:
                    start = rhs + step * row_bytes + 4 * SIDE * column
                    instruction("tileloadd64", start, row_bytes, registers=(RHS + column,))
                multiply(tile.kind, row, column)
            for line in range(tile.prefetches):
                k.prefetch(call.ahead + step * call.ahead_step + line * CACHE_LINE, 2)
        for row, column in places:
            start = sums + SIDE * (row * row_bytes + 4 * column)
            instruction("tilestored64", start, row_bytes, registers=(SUMS + 2 * row + column,))

    return define(f"amx_{tile.rows}x{tile.vectors * SIDE}", tile, body)
