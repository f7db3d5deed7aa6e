"""Kernels for weights of 2, 4 or 8 bits with a scale for each block. The weights stay packed in memory."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.kernels.gemm import GemmGenerator
from graphweld.backends.cpu.kernels.routine import remembered
from graphweld.backends.cpu.loops import INDEX, Function, Pointer, Reg
from graphweld.backends.cpu.machine import Machine
from graphweld.backends.cpu.microkernels import Problem, dots, find_microkernel
from graphweld.backends.cpu.schedule.specs import SCALES, ZERO_POINTS, Blockwise, Gemm
from graphweld.ir import Dim, DType, dims
from graphweld.ir.types import F32, I8, I32, U8, U16, U32
from graphweld.ops.quantization import SMALLEST_BLOCK
from graphweld.system import CACHE_LINE

_DECODED_BYTES = 16 << 10  # of a panel at a time, which stay in the nearest cache
_LONGEST_CHUNK = 32  # products of a code and an int8 that add up in 16 bits, two to a lane
_PERMUTES = {8: "x86.avx2.permps", 16: "x86.avx512.permvar.sf.512"}  # by lanes: they index a register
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
        scales = self.operands[SCALES] + (0 if self.method.palette_lanes else panel * blocks * width)
        return [codes, scales, self.operands[ZERO_POINTS] + panel * blocks * width]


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

    least_panels = 8  # rounding the rows costs about as much as one

    @property
    def row_bytes(self) -> int:
        return self.depth // _chunk(self.method) * _record_bytes(self.method)

    def areas(self) -> dict[str, tuple[DType, int]]:
        return super().areas() | {"rounded": (U8, self.most_rows * self.row_bytes)}

    @property
    def finished_rows(self) -> int:
        return self.most_rows

    def prepare(self, batch: Dim, block: Dim) -> None:
        super().prepare(batch, block)
        for row in k.loop(self.rows, below=self.most_rows, name="row"):
            source, target = self.scratch["table"][row], self.scratch["rounded"] + row * self.row_bytes
            k.call(_round_row(self.machine, self.method), source, self.depth // self.method.size, target)

    def multiply(self, batch: Dim, panel: Dim) -> None:
        microkernel, sums = (
            _integer_tile(self.machine, self.method, self.tiling.width, self.depth),
            self.scratch["sums"],
        )
        k.call(microkernel, self.scratch["rounded"], self.rows, *self.weights(panel), sums)
        self.finish(batch, self.top, self.rows, panel, sums)


def _chunk(method: Blockwise) -> int:
    """The kernels take this much of a block at a time."""
    return math.gcd(method.size, _LONGEST_CHUNK)


def _record_bytes(method: Blockwise) -> int:
    """A rounded row has a record for each chunk: its int8s, their scale, and their sum.

    The sum is a float, unless there is a `_whole_zero_point`. Then it is the integer at which a product's sum starts.
    """
    return _chunk(method) + 2 * F32.itemsize


def _whole_zero_point(method: Blockwise) -> int | None:
    return int(method.zero_point) if isinstance(method.zero_point, float) and method.zero_point in range(256) else None


def _weight_parameters(method: Blockwise) -> list[list[DType]]:
    return [[U8], [method.scale_dtype], [F32 if isinstance(method.zero_point, float) else method.zero_point]]


def _affine(method: Blockwise, scales: Pointer, zero_points: Pointer, at: Dim) -> tuple[Reg, Reg | float]:
    zero_point = method.zero_point if isinstance(method.zero_point, float) else k.convert(zero_points[at], F32)
    return k.convert(scales[at], F32), zero_point


def _decoder(
    machine: Machine, method: Blockwise, scales: Pointer, zero_points: Pointer, at: Dim
) -> Callable[[Reg], Reg]:
    """What turns a vector of codes into weights, for the blocks from `at` on."""
    lanes = machine.lanes(F32)
    if not method.palette_lanes:
        scale, zero_point = _affine(method, scales, zero_points, at + k.lane(lanes))
        return lambda code: (k.convert(code, F32) - zero_point) * scale
    is_shared = method.palette_lanes == lanes
    if not isinstance(method.zero_point, float):
        scales += k.as_index(zero_points[at if is_shared else at + k.lane(lanes)])
    if not is_shared or method.bits > 4 or lanes not in _PERMUTES:
        return lambda code: scales[k.as_index(code)]
    parts = [scales[start + k.lane(lanes)] for start in range(0, 2**method.bits, lanes)]

    def permute(code: Reg) -> Reg:
        low, *high = (k.intrinsic(_PERMUTES[lanes], F32, lanes, part, code) for part in parts)
        return k.select(code >= lanes, high[0], low) if high else low

    return permute


@remembered
def _decode(machine: Machine, method: Blockwise, width: int) -> Function:
    lanes, chunk, per_word = machine.lanes(F32), _chunk(method), 32 // method.bits

    @k.function("decode", *_weight_parameters(method), INDEX, INDEX, [F32])
    def function(codes: Pointer, scales: Pointer, zero_points: Pointer, first: Dim, count: Dim, out: Pointer) -> None:
        for at in k.loop(count, name="chunk"):
            words = codes.view(U32) + (first + at) * (chunk // per_word) * width
            for vector in k.loop(width // lanes):
                column, block = vector * lanes + k.lane(lanes), (first + at) * chunk // method.size
                decode = _decoder(machine, method, scales, zero_points, block * width + vector * lanes)
                for depth in range(chunk):
                    field, byte = divmod(depth % per_word, 4)
                    if depth % per_word == 0:
                        word = words[depth // per_word * width + column]
                    code = k.bitcast((word >> 8 * byte + method.bits * field) & 2**method.bits - 1, I32)
                    out[(at * chunk + depth) * width + column] = decode(code)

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
                total, zero_point = k.reduce_lanes(steps, operator.add), _whole_zero_point(method)
                facts[1] = k.convert(total, F32) if zero_point is None else k.bitcast(total * -zero_point, F32)

    return function


@remembered
def _integer_tile(machine: Machine, method: Blockwise, width: int, depth: int) -> Function:
    """Unpacks some columns' codes for a chunk into registers, and takes every row past them."""
    lanes, chunk, record, fields = machine.lanes(F32), _chunk(method), _record_bytes(method), 8 // method.bits
    kinds = (
        find_microkernel(machine, dtype, I8, "panels", Problem(weights=np.zeros((4, 1), I8))) for dtype in (U8, I8)
    )
    dot = next((kind.dot for kind in kinds if kind), dots.plain)
    is_centered = _whole_zero_point(method) is not None
    span = machine.registers // 2 // (_LONGEST_CHUNK // 4) * lanes  # the columns whose codes fill half the registers

    def unpacked(codes: Pointer, step: int) -> Reg:
        word, field = divmod(step, fields)
        packed = codes[4 * word * width + k.lane(4 * lanes)]
        return (k.bitcast(k.bitcast(packed, U16) >> field * method.bits, U8) if field else packed) & 2**method.bits - 1

    def totals(weights: list[list[Reg]], row: Pointer) -> list[Reg]:
        groups = [k.bitcast(k.splat(row.view(I32)[step], lanes), I8) for step in range(chunk // 4)]
        start = k.as_reg((row + chunk).view(I32)[1] if is_centered else 0, I32, lanes)
        if dot is dots.pmaddubsw:  # such small products can wait to be widened
            words = (functools.reduce(operator.add, map(dots.byte_pairs, codes, groups)) for codes in weights)
            return [dots.widened_pairs(each) + start for each in words]
        sums = [start] * len(weights)
        for group, codes in zip(groups, zip(*weights)):
            sums = [dot(total, code, group) for total, code in zip(sums, codes)]
        return sums

    @k.function(f"blocks_{width}", [U8], INDEX, *_weight_parameters(method), [F32])
    def function(rounded: Pointer, rows: Dim, codes: Pointer, scales: Pointer, zeros: Pointer, sums: Pointer) -> None:
        for at in k.loop(rows * (width // lanes)):
            sums[at * lanes + k.lane(lanes)] = 0
        for at in k.loop(depth // chunk, name="chunk"):
            start = codes + at * chunk // fields * width
            for line in range(0, chunk // fields * width, CACHE_LINE):
                k.prefetch(start + _AHEAD_BYTES + line)
            for first in range(0, width, span):
                columns = range(first, first + span, lanes)
                weights = [[unpacked(start + 4 * column, step) for step in range(chunk // 4)] for column in columns]
                block = at * chunk // method.size * width + k.lane(lanes)
                affines = [_affine(method, scales, zeros, block + column) for column in columns]
                for row in k.loop(rows, name="row"):
                    source = rounded + (row * (depth // chunk) + at) * record
                    facts = (source + chunk).view(F32)
                    for column, total, (scale, zero_point) in zip(columns, totals(weights, source), affines):
                        steps, place = k.convert(total, F32), row * width + column + k.lane(lanes)
                        steps = steps if is_centered else k.fma(facts[1], -zero_point, steps)
                        sums[place] = k.fma(steps * scale, facts[0], sums[place])

    return function
