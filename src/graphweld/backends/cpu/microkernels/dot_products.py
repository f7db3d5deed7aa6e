"""The microkernel for an rhs whose columns are contiguous."""

from __future__ import annotations

import functools

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.loops import Function, Pointer, Reg
from graphweld.backends.cpu.machine import Machine
from graphweld.backends.cpu.microkernels.interface import (
    MOST_VECTORS,
    Call,
    Microkernel,
    Tile,
    TileShape,
    define,
)
from graphweld.ir import dims

DOT_SIDE = 4  # a tile has at most this many rows, and this many columns at a time
_LONGEST_SUM = 1024  # terms that one lane adds in a row, which bounds its rounding error


def dot_product_tile(machine: Machine, kind: Microkernel, rows: int, columns: int, width: int | None) -> TileShape:
    m, lanes = min(rows, DOT_SIDE, (machine.registers - 2) // (DOT_SIDE + 1)), machine.lanes(kind.accumulator)
    return TileShape(m, MOST_VECTORS * lanes, _LONGEST_SUM * lanes, 2 * max(m, DOT_SIDE))


@functools.lru_cache(maxsize=256)
def dot_products(tile: Tile) -> Function:
    """Vectors run along the depth, and are summed at the end."""
    lanes = tile.machine.lanes(tile.dtype)
    side = min(DOT_SIDE, lanes)

    def body(call: Call) -> None:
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

    return define(f"dots_{tile.rows}", tile, body)


def _zero_unless(mask: Reg | None, x: Reg) -> Reg:
    return x if mask is None else k.select(mask, x, 0)
