"""Running sums, products and extremes. Floats are combined strictly in order, so they round as the interpreter's do."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.kernels.routine import Routine
from graphweld.backends.cpu.kernels.tasks import split
from graphweld.backends.cpu.loops import Pointer, Reg
from graphweld.backends.cpu.machine import Machine
from graphweld.ir import Dim, DType, TensorType, dims
from graphweld.ir.types import BOOL, F64, FLOATS, U8
from graphweld.ops.reductions import identity
from graphweld.system import CACHE_LINE

_COMBINE: dict[str, Callable[[Reg, Reg], Reg]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": k.maximum,
    "min": k.minimum,
}
_SCAN_LANES = 16  # wider shuffles of narrow elements are slow


def cumulate(machine: Machine, x: TensorType, *, kind: str, axis: int) -> Routine:
    outer, length, columns = dims.product(x.shape[:axis]), x.shape[axis], dims.product(x.shape[axis + 1 :])
    dtype = U8 if x.dtype == BOOL else x.dtype
    running = _Running(kind, F64 if kind == "sum" and dtype in FLOATS else dtype)
    width = CACHE_LINE // dtype.itemsize
    if isinstance(columns, int):
        width = min(width, 1 << max(columns.bit_length() - 1, 0))
    strips, is_wide = dims.ceil_div(columns, width), dims.minimum(columns // width, 1)
    shares = split(outer * strips, length)

    def body(operands: Sequence[Pointer], task: Dim, scratch: Pointer, frame: Pointer) -> None:
        for item in k.loop(*shares.range(task)):
            source, target = (operand.view(dtype) + item // strips * length * columns for operand in operands)
            if columns == 1 and dtype not in FLOATS:
                running.along(source, target, length, min(machine.lanes(dtype), _SCAN_LANES))
                continue
            for _ in k.loop(is_wide):
                # The last strip overlaps the one before it, and writes the same values there.
                strip = dims.minimum(item % strips * width, columns - width) + k.lane(width)
                running.down(source + strip, target + strip, length, columns, running.start(width))
            for column in k.loop(columns * (1 - is_wide)):
                running.down(source + column, target + column, length, columns, running.start(1))

    return Routine(body, shares.tasks)


@dataclass(frozen=True)
class _Running:
    kind: str
    dtype: DType  # of the running value

    def start(self, lanes: int) -> Reg:
        is_float_sum = self.kind == "sum" and self.dtype in FLOATS  # where adding +0.0 would change a -0.0
        return k.literal(-0.0 if is_float_sum else identity(self.kind, self.dtype), self.dtype, lanes)

    def down(self, source: Pointer, target: Pointer, length: Dim, stride: Dim, start: Reg) -> None:
        """One step at a time, in every lane of the pointers at once."""
        total = k.Var(start)
        for at in k.loop(length):
            total.value = _COMBINE[self.kind](k.convert(source[at * stride], self.dtype), total.value)
            target[at * stride] = k.convert(total.value, target.dtype)

    def along(self, source: Pointer, target: Pointer, length: Dim, lanes: int) -> None:
        """Adjacent integers, which combine in any order: a vector takes log(lanes) shifts."""
        combine, nothing = _COMBINE[self.kind], self.start(lanes)
        carry = k.Var(nothing)
        for vector in k.loop(length // lanes):
            at = vector * lanes + k.lane(lanes)
            totals = source[at]
            for shift in (1 << step for step in range(lanes.bit_length() - 1)):
                totals = combine(totals, k.shuffle(nothing, totals, range(lanes - shift, 2 * lanes - shift)))
            target[at] = combine(totals, carry.value)
            carry.value = combine(k.shuffle(totals, totals, [lanes - 1] * lanes), carry.value)
        done = length // lanes * lanes
        self.down(source + done, target + done, length - done, 1, k.extract(carry.value, 0))
