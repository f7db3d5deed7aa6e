"""The kernel for 3x3 convolutions by Winograd's method. Its rows are patches, and its taps are a patch's pixels.

for each block of patches:
    transform the patches, and flag those with an outlier
    for each panel of columns:
        for each point: sums[point] = patches[point] @ filters[point, panel]
        for each patch: transform its sums back (or convolve it directly, if flagged), and run the epilogue
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.kernels.gemm import GemmGenerator
from graphweld.backends.cpu.kernels.routine import remembered
from graphweld.backends.cpu.loops import ADDRESS, INDEX, Function, Pointer, Reg
from graphweld.backends.cpu.machine import Machine
from graphweld.backends.cpu.microkernels import Microkernel, Tile
from graphweld.backends.cpu.schedule.specs import GAINS, PATCHES, PLAIN_FILTERS, Gemm
from graphweld.backends.cpu.schedule.winograd import LEAST_ENERGY, MAGNITUDES, Winograd, apart, points_of
from graphweld.fusion.indices import typical, unflatten
from graphweld.ir import Dim, DType, dims
from graphweld.ir.types import F32

_TRANSFORM_NANOSECONDS = 1.5  # for one vector at one point
_LEAST_SHARE = 2.0**-11  # of a patch's energy in each window. Errors then stay near 1e-5 of that window's results


class WinogradGenerator(GemmGenerator):
    def __init__(self, machine: Machine, spec: Gemm) -> None:
        super().__init__(machine, spec)
        assert isinstance(spec.method, Winograd) and isinstance(spec.depth, int)
        self.method, rows, width = spec.method, self.most_rows, self.tiling.width
        self.length = spec.depth + -spec.depth % self.lanes  # of a transformed patch's channels
        self.patches_apart, self.sums_apart = apart(rows, self.length), apart(rows, width)

    @property
    def panels(self) -> Dim:
        return super().panels if self.method.multiplies else 1

    @property
    def summed_taps(self) -> int:
        return 1

    @property
    def finished_rows(self) -> int:
        return self.method.size

    def areas(self) -> dict[str, tuple[DType, int]]:
        does_both = self.method.transforms and self.method.multiplies
        return super().areas() | {
            "sums": (F32, self.taps * self.sums_apart),
            "patches": (F32, self.method.planes * self.patches_apart * does_both),
            "patch": (ADDRESS, self.taps),
            "pixels": (F32, self.method.size**2 * self.tiling.width),
            "rows": (ADDRESS, self.most_rows),
        }

    def nanoseconds(self) -> float:
        transform = self.most_rows * self.taps * self.length / self.lanes * _TRANSFORM_NANOSECONDS
        return super().nanoseconds() if self.method.multiplies else transform

    def fewest_items(self) -> int:
        """A task that shares a block with another would transform it again."""
        return typical(self.panels) if self.method.transforms else 1

    def prepare(self, batch: Dim, block: Dim) -> None:
        self.patches, size = self.scratch["patches"], self.most_rows
        if self.method.transforms != self.method.multiplies:
            self.patches = self.operands[PATCHES] + block * self.method.planes * self.patches_apart
        if self.method.transforms:
            super().prepare(batch, block)
        for row in k.loop(self.rows, below=size, name="patch"):
            target = self.patches + row * self.length
            self.scratch["rows"][row] = target.address
            if self.method.transforms:
                forward = _forward(self.machine, self.method.size, self.spec.depth, size, self.patches_apart)
                k.call(forward, self.scratch["table"] + row, self.operands[GAINS], *self._results(row)[1:], target)

    def multiply(self, batch: Dim, panel: Dim) -> None:
        if not self.method.multiplies:
            return
        spec, size, width = self.spec, self.method.size, self.tiling.width
        sums, pixels = self.scratch["sums"], self.scratch["pixels"]
        for point in k.loop(self.taps, name="point"):
            filters = Pointer(self.operands[1].base, F32, (panel * self.taps + point) * spec.depth * width)
            span = 1, point * self.patches_apart, spec.depth
            for _ in self.tiles(panel, self.scratch["rows"], span, filters, sums + point * self.sums_apart, False):
                pass
        for row in k.loop(self.rows, below=self.most_rows, name="patch"):
            with k.when(k.equal(self.patches[self.taps * self.patches_apart + row * self.length], 0)):
                k.call(_backward(self.machine, size, width, self.sums_apart), sums + row * width, pixels)
            with k.otherwise():
                self.list_runs(batch, row, self.scratch["patch"], 1)
                filters = Pointer(self.operands[PLAIN_FILTERS].base, F32, panel * 9 * spec.depth * width)
                k.call(
                    _direct(self.machine, spec.microkernel, size, width),
                    self.scratch["patch"],
                    filters,
                    spec.depth,
                    pixels,
                )
            first, lines, count = self._results(row)
            corner = k.as_index(k.index(first))
            for line in k.loop(lines, below=size):
                self.finish(batch, corner + line * self.method.image[2], count, panel, pixels + line * size * width)

    def _results(self, row: Dim) -> tuple[Dim, Dim, Dim]:
        """A patch's first result, and how many of its lines and columns lie inside the image."""
        size, (_, height, breadth) = self.method.size, self.method.image
        image, y, x = unflatten(self.top + row, self.method.patches)
        lines = size if height % size == 0 else dims.minimum(height - y * size, size)
        columns = size if breadth % size == 0 else dims.minimum(breadth - x * size, size)
        return (image * height + y * size) * breadth + x * size, lines, columns


def _combine(factors: Sequence[float], values: Sequence[Reg]) -> Reg:
    """A linear combination. It starts from a term whose factor is 1, which saves a multiplication."""
    (first, total), *rest = sorted(((f, v) for f, v in zip(factors, values) if abs(f) > 1e-9), key=lambda p: p[0] != 1)
    total = total if first == 1 else total * float(first)
    for factor, value in rest:
        total = k.fma(value, float(factor), total)
    return total


def _evaluate(size: int, values: Sequence[Reg]) -> list[Reg]:
    """A line of a patch at each point. The row for p has the coefficients of the product of (x - q) over the others."""
    points = points_of(size)

    def row(roots: Sequence[float]) -> list[float]:
        return np.poly(roots)[::-1].round(12).tolist()

    result = [_combine(row(points[1:]), values)]
    for p in MAGNITUDES[size]:
        shared = row([q for q in points if abs(q) != p])  # times (x + p) for p, and times (x - p) for -p
        even, odd = _combine(shared, values[1:]), _combine(shared, values)
        result += [k.fma(odd, p, even), k.fma(odd, -p, even)]
    return [*result, _combine(row(points), values)]


def _interpolate(size: int, values: Sequence[Reg]) -> list[Reg]:
    """A line of results. Result j sums p^j times the value at p; the first has 0's too, and the last infinity's."""
    pairs = list(zip(values[1:-1:2], values[2:-1:2]))
    by_parity = [a + b for a, b in pairs], [a - b for a, b in pairs]
    return [
        _combine([j == 0, j == size - 1, *(p**j for p in MAGNITUDES[size])], [values[0], values[-1], *by_parity[j % 2]])
        for j in range(size)
    ]


def _both_ways(transform: Callable[[Sequence[Reg]], list[Reg]], side: int, read: Callable[[int], Reg]) -> Iterator[Reg]:
    """Transforms the columns of a row-major square, and then its rows."""
    columns = [transform([read(row * side + column) for row in range(side)]) for column in range(side)]
    for row in zip(*columns):
        yield from transform(row)


@remembered
def _forward(machine: Machine, size: int, channels: int, table_apart: int, target_apart: int) -> Function:
    """Transforms a patch, and flags it if its energy is not finite or is far above that of some result's window.

    Every window holds one of the four middle pixels, so the weakest of those bounds all the windows from below.
    """
    lanes, side = machine.lanes(F32), size + 2

    @k.function(f"winograd{size}_forward", [ADDRESS], [F32], INDEX, INDEX, [F32])
    def function(table: Pointer, gains: Pointer, lines: Dim, columns: Dim, target: Pointer) -> None:
        y, x = dims.minimum(lines - 1, 2), dims.minimum(columns - 1, 2)  # at the image's edge, the middle moves inward
        middles = [table[(y * side + x + tap) * table_apart] for tap in (0, 1, side, side + 1)]
        energies = [k.Var(k.literal(0, F32, lanes)) for _ in range(1 + len(middles))]
        for at, mask in k.vector_steps(0, dims.ceil_div(channels, lanes), channels, lanes, machine.has_masks):
            squares = [k.literal(LEAST_ENERGY, F32, lanes)] * 2  # two sums, so that neither waits for itself

            def read(tap: int, at: Dim = at, mask: Reg | None = mask, squares: list[Reg] = squares) -> Reg:
                x = k.load(Pointer(table[tap * table_apart], F32, at), mask)
                squares[:] = squares[1], k.fma(x, x, squares[0])
                return x

            for point, value in enumerate(_both_ways(functools.partial(_evaluate, size), side, read)):
                target[point * target_apart + at] = value
            gain, pixels = k.load(gains + at, mask), [k.load(Pointer(run, F32, at), mask) for run in middles]
            for energy, square in zip(
                energies, [squares[0] + squares[1], *(k.fma(x, x, LEAST_ENERGY) for x in pixels)]
            ):
                energy.value = k.fma(square, gain, energy.value)
        whole = k.reduce_lanes(energies[0].value, operator.add)
        is_even = whole * _LEAST_SHARE < k.sum_each([energy.value for energy in energies[1:]])
        target[side * side * target_apart] = k.convert(k.any_lane(~is_even), F32)

    return function


@remembered
def _direct(machine: Machine, kind: Microkernel, size: int, width: int) -> Function:
    """The plain convolution of one patch, given the addresses of its pixels."""
    microkernel = kind.generate(Tile(machine, kind, size, width, width // machine.lanes(F32), rhs_stride=width))

    @k.function(f"winograd{size}_direct", [ADDRESS], [F32], INDEX, [F32])
    def function(patch: Pointer, filters: Pointer, depth: Dim, pixels: Pointer) -> None:
        for line in k.loop(size, name="line"):
            for y in k.loop(3, name="tap"):
                lhs = patch + (line + y) * (size + 2), 1, 3, 0, depth, 1
                rhs = filters + y * 3 * depth * width, width, width
                k.call(microkernel, *lhs, *rhs, pixels + line * size * width, k.holds(y - 1), k.NULL, 0, k.NULL)

    return function


@remembered
def _backward(machine: Machine, size: int, width: int, sums_apart: int) -> Function:
    lanes = machine.lanes(F32)

    @k.function(f"winograd{size}_backward", [F32], [F32])
    def function(sums: Pointer, pixels: Pointer) -> None:
        for vector in k.loop(width // lanes):
            at = vector * lanes + k.lane(lanes)

            def read(point: int, at: Dim = at) -> Reg:
                return sums[point * sums_apart + at]

            for pixel, value in enumerate(_both_ways(functools.partial(_interpolate, size), size + 2, read)):
                pixels[pixel * width + at] = value

    return function
