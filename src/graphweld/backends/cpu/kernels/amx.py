"""The kernel for products on AMX, which reads the lhs as evenly spaced rows.

A matrix is read where it lies. A convolution's windows are first unfolded into scratch memory, a block of rows at a
time. So are the last rows of a matrix, if a register would reach beyond them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.kernels.gemm import GemmGenerator, cases, piece_sizes
from graphweld.backends.cpu.kernels.routine import Routine, remembered
from graphweld.backends.cpu.loops import ADDRESS, INDEX, Function, Pointer
from graphweld.backends.cpu.machine import Machine
from graphweld.backends.cpu.microkernels import Tile, amx
from graphweld.backends.cpu.schedule.specs import Gemm
from graphweld.ir import Dim, DType, dims
from graphweld.ir.types import U8
from graphweld.system import CACHE_LINE, aligned

_PANELS_PER_UNFOLDING = 4


class AmxGenerator(GemmGenerator):
    def __init__(self, machine: Machine, spec: Gemm) -> None:
        super().__init__(machine, spec)
        assert isinstance(spec.depth, int)
        self.run_bytes, self.steps = 4 * spec.depth, amx.steps_at_once(self.taps * spec.depth)
        self.row_bytes = aligned(self.taps * self.run_bytes) | CACHE_LINE  # an odd count of lines uses all the cache
        stride = dims.coefficient(spec.lhs.offset, spec.row.name)
        self.is_matrix = self.taps == 1 and not spec.lhs.guards and stride is not None
        self.least_panels = 1 if self.is_matrix else _PANELS_PER_UNFOLDING

    def areas(self) -> dict[str, tuple[DType, int]]:
        rows = self.tiling.rows if self.is_matrix else self.most_rows
        return super().areas() | {"unfolded": (U8, rows * self.row_bytes)}

    def routine(self, *, by_blocks: bool = False) -> Routine:
        routine = super().routine(by_blocks=by_blocks)

        def body(*arguments: Any) -> None:
            with amx.configured(self.steps):
                routine.body(*arguments)

        return dataclasses.replace(routine, body=body)

    def prepare(self, batch: Dim, block: Dim) -> None:
        height, unfold = self.tiling.rows, _unfold(self.machine, self.taps, self.run_bytes, self.row_bytes)
        for tile in k.loop(dims.ceil_div(self.rows, height), below=self.most_rows // height, name="tile"):
            top, count = tile * height, dims.minimum(self.rows - tile * height, height)
            table, copy = (
                self.scratch["table"] + top,
                self.scratch["unfolded"] + top * self.row_bytes * (not self.is_matrix),
            )
            stays = k.equal(k.index(count % amx.SIDE), 0) if self.is_matrix else k.holds(-1)
            for row in k.loop(k.as_index(k.select(stays, 2, k.index(count))), below=height, name="row"):
                self.list_runs(batch, top + row, table + row, self.most_rows)
            with k.when(~stays):
                k.call(unfold, table, self.most_rows, count, copy)
                table[0], table[1] = copy.address, (copy + self.row_bytes).address

    def microkernels(self, rows: Dim, columns: Dim, pace: int) -> Iterator[Function]:
        spec, tiling = self.spec, self.tiling
        assert spec.microkernel

        def registers(count: Dim, total: Dim, most: int) -> Iterator[int]:
            possible = {-(-size // amx.SIDE) for size in piece_sizes(total, most)}
            return cases(dims.ceil_div(count, amx.SIDE), sorted(possible))

        for down in registers(rows, spec.row.extent, tiling.rows):
            for across in registers(columns, spec.columns, tiling.width):
                tile = Tile(self.machine, spec.microkernel, down * amx.SIDE, tiling.width, across, steps=self.steps)
                yield spec.microkernel.generate(tile._replace(prefetches=-(-pace * self.steps // CACHE_LINE)))


@remembered
def _unfold(machine: Machine, taps: int, run: int, row_bytes: int) -> Function:
    """Copies the runs that a table lists, so that each row's lie end to end."""
    lanes = machine.vector_bytes

    @k.function("unfold", [ADDRESS], INDEX, INDEX, [U8])
    def function(table: Pointer, taps_apart: Dim, rows: Dim, target: Pointer) -> None:
        for row in k.loop(rows, name="row"):
            for tap in k.loop(taps, name="tap"):
                source, copy = Pointer(table[tap * taps_apart + row], U8), target + row * row_bytes + tap * run
                for at, mask in k.vector_steps(0, -(-run // lanes), run, lanes, cheap_masks=False):
                    k.store(copy + at, k.load(source + at, mask), mask)

    return function
