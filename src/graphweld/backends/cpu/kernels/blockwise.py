"""Kernels for weights of 2, 4 or 8 bits with a scale for each block. The weights stay packed in memory."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator

import numpy as np

from graphweld.backends.cpu import dots
from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.kernels.gemm import GemmGenerator, cases, piece_sizes
from graphweld.backends.cpu.kernels.routine import remembered
from graphweld.backends.cpu.kernels.tasks import TASK_NANOSECONDS
from graphweld.backends.cpu.loops import INDEX, Function, Pointer, Reg
from graphweld.backends.cpu.machine import Machine
from graphweld.backends.cpu.microkernels import find_microkernel
from graphweld.backends.cpu.schedule.specs import SCALES, ZERO_POINTS, Blockwise, Gemm
from graphweld.ir import Dim, DType, dims
from graphweld.ir.types import F32, I8, I16, I32, U8, U16, U32
from graphweld.ops.quantization import SMALLEST_BLOCK

_DECODED_BYTES = 16 << 10  # of a panel at a time, which stay in the nearest cache
_LONGEST_CHUNK = 32  # products of a code and an int8 that add up in 16 bits, two to a lane
_ENOUGH_BLOCKS = 8  # for threads to take whole blocks of rows
_PANELS_PER_ROUNDING = 8  # a task rounds its rows for itself, which costs about as much as one panel
_AHEAD_BYTES = 2048


def blockwise_generator(machine: Machine, spec: Gemm) -> GemmGenerator:
    assert isinstance(spec.method, Blockwise)
    return (_IntegerGenerator if spec.method.rounds else _DecodingGenerator)(machine, spec)


class _Generator(GemmGenerator):
    def __init__(self, machine: Machine, spec: Gemm) -> None:
        super().__init__(machine, spec)
        assert isinstance(spec.method, Blockwise) and isinstance(spec.depth, int)
        self.method, self.depth = spec.method, spec.depth

    def weights(self, panel: Dim) -> list[Pointer]:
        """A panel's codes, scales and zero points."""
        width, blocks = self.tiling.width, self.depth // self.method.size
        codes = self.operands[1] + panel * self.depth * self.method.bits // 8 * width
        return [codes, *(self.operands[at] + panel * blocks * width for at in (SCALES, ZERO_POINTS))]


class _DecodingGenerator(_Generator):
    """Decodes part of a panel to floats, which all the rows of a block then multiply."""

    @property
    def part(self) -> int:
        """The most chunks to decode at a time."""
        return max(_DECODED_BYTES // (self.tiling.width * F32.itemsize * _chunk(self.method)), 1)

    def areas(self) -> dict[str, tuple[DType, int]]:
        return super().areas() | {"decoded": (F32, self.part * _chunk(self.method) * self.tiling.width)}

    def rhs_bytes(self, step_bytes: int) -> int:
        return 0

    def multiply(self, batch: Dim, panel: Dim) -> None:
        chunk, width, sums, decoded = (
            _chunk(self.method),
            self.tiling.width,
            self.scratch["sums"],
            self.scratch["decoded"],
        )
        parts = -(-self.depth // (chunk * self.part))
        for part in k.loop(parts, name="deep"):
            first = part * self.part
            count = dims.minimum(self.depth // chunk - first, self.part)
            k.call(_decode(self.machine, self.method, width), *self.weights(panel), first, count, decoded)
            span = 1, first * chunk, count * chunk
            for top, rows in self.tiles(panel, self.scratch["table"], span, decoded, sums, k.holds(part - 1)):
                with k.when(k.holds(part + 1 - parts)):
                    self.finish(batch, self.top + top, rows, panel, sums + top * width)


class _IntegerGenerator(_Generator):
    """Rounds a block of rows to int8, and multiplies those by the codes."""

    @property
    def row_bytes(self) -> int:
        return self.depth // _chunk(self.method) * _record_bytes(self.method)

    def areas(self) -> dict[str, tuple[DType, int]]:
        return super().areas() | {"rounded": (U8, self.most_rows * self.row_bytes)}

    def fewest_items(self) -> Dim:
        return self.panels if isinstance(self.blocks, int) and self.blocks >= _ENOUGH_BLOCKS else 1

    def nanoseconds(self) -> float:
        return min(
            super().nanoseconds(), math.inf if self.fewest_items() != 1 else TASK_NANOSECONDS / _PANELS_PER_ROUNDING
        )

    @property
    def may_go_by_panels(self) -> bool:
        return False

    def prepare(self, batch: Dim, block: Dim) -> None:
        super().prepare(batch, block)
        for row in k.loop(self.rows, below=self.most_rows, name="row"):
            source, target = self.scratch["table"][row], self.scratch["rounded"] + row * self.row_bytes
            k.call(_round_row(self.machine, self.method), source, self.depth // self.method.size, target)

    def multiply(self, batch: Dim, panel: Dim) -> None:
        tiling, sums = self.tiling, self.scratch["sums"]
        for tile in k.loop(dims.ceil_div(self.rows, tiling.rows), below=self.most_rows // tiling.rows, name="tile"):
            top = tile * tiling.rows
            count = dims.minimum(self.rows - top, tiling.rows)
            for rows in cases(count, piece_sizes(self.spec.row.extent, tiling.rows)):
                microkernel = _integer_tile(self.machine, self.method, rows, tiling.width, self.depth)
                k.call(microkernel, self.scratch["rounded"] + top * self.row_bytes, *self.weights(panel), sums)
            self.finish(batch, self.top + top, count, panel, sums)


def _chunk(method: Blockwise) -> int:
    """The kernels take this much of a block at a time."""
    return math.gcd(method.size, _LONGEST_CHUNK)


def _record_bytes(method: Blockwise) -> int:
    """A rounded row has a record for each chunk: its int8s, and then their scale and their sum as floats."""
    return _chunk(method) + 2 * F32.itemsize


def _weight_parameters(method: Blockwise) -> list[list[DType]]:
    return [[U8], [method.scale_dtype], [F32 if isinstance(method.zero_point, float) else method.zero_point]]


def _affine(method: Blockwise, scales: Pointer, zero_points: Pointer, at: Dim) -> tuple[Reg, Reg | float]:
    zero_point = method.zero_point if isinstance(method.zero_point, float) else k.convert(zero_points[at], F32)
    return k.convert(scales[at], F32), zero_point


@remembered
def _decode(machine: Machine, method: Blockwise, width: int) -> Function:
    lanes, chunk, per_word = machine.lanes(F32), _chunk(method), 32 // method.bits

    @k.function("decode", *_weight_parameters(method), INDEX, INDEX, [F32])
    def function(codes: Pointer, scales: Pointer, zero_points: Pointer, first: Dim, count: Dim, out: Pointer) -> None:
        for at in k.loop(count, name="chunk"):
            words = codes.view(U32) + (first + at) * (chunk // per_word) * width
            for vector in k.loop(width // lanes):
                column = vector * lanes + k.lane(lanes)
                scale, zero_point = _affine(
                    method, scales, zero_points, (first + at) * chunk // method.size * width + column
                )
                for depth in range(chunk):
                    field, byte = divmod(depth % per_word, 4)
                    if depth % per_word == 0:
                        word = words[depth // per_word * width + column]
                    code = k.bitcast((word >> 8 * byte + method.bits * field) & 2**method.bits - 1, I32)
                    out[(at * chunk + depth) * width + column] = (k.convert(code, F32) - zero_point) * scale

    return function


@remembered
def _round_row(machine: Machine, method: Blockwise) -> Function:
    """What `round_blocks` does, but leaving records."""
    chunk, record = _chunk(method), _record_bytes(method)
    lanes, chunks = min(machine.lanes(F32), chunk), method.size // chunk

    @k.function("round_row", [F32], INDEX, [U8])
    def function(source: Pointer, blocks: Dim, target: Pointer) -> None:
        for block in k.loop(blocks, name="block"):
            start = source + block * method.size
            # As integers, magnitudes keep their order, and a NaN is the largest.
            largest = k.Var(k.literal(0, I32, lanes))
            for part in k.loop(chunks):
                for at in range(0, chunk, lanes):
                    largest.value = k.maximum(
                        largest.value, k.bitcast(abs(start[part * chunk + at + k.lane(lanes)]), I32)
                    )
            top = k.bitcast(k.reduce_lanes(largest.value, k.maximum), F32)
            factor = k.select(top > SMALLEST_BLOCK, 127 / top, 0)
            for part in k.loop(chunks):
                steps = k.convert(k.round(start[part * chunk + k.lane(chunk)] * factor), I32)
                out = target + (block * chunks + part) * record
                out.view(I8)[k.lane(chunk)] = k.convert(steps, I8)
                facts = (out + chunk).view(F32)
                facts[0] = k.select(top < math.inf, top / 127, math.nan)
                facts[1] = k.convert(k.reduce_lanes(steps, operator.add), F32)

    return function


@remembered
def _integer_tile(machine: Machine, method: Blockwise, rows: int, width: int, depth: int) -> Function:
    lanes, chunk, record, fields = machine.lanes(F32), _chunk(method), _record_bytes(method), 8 // method.bits
    vectors, chunks = range(width // lanes), depth // chunk
    kinds = (find_microkernel(machine, dtype, I8, "panels", np.zeros(1)) for dtype in (U8, I8))
    dot = next((kind.dot for kind in kinds if kind), dots.plain)

    def products(codes: Pointer, records: list[Pointer]) -> Iterator[tuple[int, int, Reg, Reg]]:
        """For each step of a chunk: a row and a vector, with their codes and their int8s."""
        for step in range(chunk // 4):
            word, field = divmod(step, fields)
            loaded = [codes[4 * (word * width + vector * lanes) + k.lane(4 * lanes)] for vector in vectors]
            shifted = [k.bitcast(k.bitcast(x, U16) >> field * method.bits, U8) if field else x for x in loaded]
            masked = [x & 2**method.bits - 1 for x in shifted]
            for row, start in enumerate(records):
                group = k.bitcast(k.splat(start.view(I32)[step], lanes), I8)
                yield from ((row, vector, x, group) for vector, x in enumerate(masked))

    @k.function(f"blocks_{rows}x{width}", [U8], *_weight_parameters(method), [F32])
    def function(rounded: Pointer, codes: Pointer, scales: Pointer, zero_points: Pointer, sums: Pointer) -> None:
        for place in range(0, rows * width, lanes):
            sums[place + k.lane(lanes)] = 0
        for at in k.loop(chunks, name="chunk"):
            records = [rounded + (row * chunks + at) * record for row in range(rows)]
            start, totals = codes + at * chunk // fields * width, dict[tuple[int, int], Reg]()
            for line in range(0, chunk // fields * width, 64):
                k.prefetch(start + _AHEAD_BYTES + line)
            for row, vector, x, group in products(start, records):
                if dot is dots.pmaddubsw:  # such small products can wait to be widened
                    pairs = dots.byte_pairs(x, group)
                    totals[row, vector] = totals[row, vector] + pairs if (row, vector) in totals else pairs
                else:
                    totals[row, vector] = dot(totals.get((row, vector), k.literal(0, I32, lanes)), x, group)
            for vector in vectors:
                column = vector * lanes + k.lane(lanes)
                scale, zero_point = _affine(method, scales, zero_points, at * chunk // method.size * width + column)
                for row, start in enumerate(records):
                    total, facts = totals[row, vector], (start + chunk).view(F32)
                    total = dots.widened_pairs(total) if total.dtype == I16 else total
                    centered = k.fma(facts[1], -zero_point, k.convert(total, F32))
                    sums[row * width + column] = k.fma(centered * scale, facts[0], sums[row * width + column])

    return function
