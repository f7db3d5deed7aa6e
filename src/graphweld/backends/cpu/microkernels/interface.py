"""What describes a microkernel, and how one is called."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.loops import ADDRESS, INDEX, Function, Pointer, Reg
from graphweld.backends.cpu.machine import Machine
from graphweld.backends.cpu.microkernels import dots
from graphweld.ir import Dim, DType
from graphweld.ir.types import BOOL, U8

# How the rhs lies: packed in panels of one tile's width, or in place with contiguous rows or columns.
Packing = Literal["panels", "rows", "columns"]

MOST_ROWS = 8  # each row of a tile takes a general register for its pointer
MOST_VECTORS = 4
LOOP_CYCLES = 0.5  # what a step costs beyond its loads and multiplications
BLOCK_BYTES = 128 << 10  # a block of a panel shares the second cache with the next one, and with the lhs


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
    least_rows: int = 1  # with fewer, a later row is faster
    is_amx: bool = False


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
    steps: int = 1  # that one instruction takes

    @property
    def dtype(self) -> DType:
        return self.kind.accumulator


class Call(NamedTuple):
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


def define(name: str, tile: Tile, body: Callable[[Call], None]) -> Function:
    rhs = [tile.kind.rhs]
    parameters = [ADDRESS], *[INDEX] * 5, rhs, INDEX, INDEX, [tile.dtype], BOOL, [U8], INDEX, ADDRESS
    return k.function(name, *parameters)(lambda *arguments: body(Call(*arguments)))


def live_taps(call: Call, rows: int) -> Iterator[tuple[Dim, list[Reg]]]:
    """Loops over the taps, but for those at which every row reads padding. Yields each with its rows' runs."""
    for tap in k.loop(call.taps, name="tap"):
        runs = [call.table[tap * call.taps_apart + row] for row in range(rows)]
        with k.when(functools.reduce(operator.or_, (k.not_equal(run, call.padding) for run in runs))):
            yield tap, runs
