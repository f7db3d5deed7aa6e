"""The kernel for depthwise convolutions. Its rows are the image's lines, and its vectors run across the channels.

A tile is a few neighbouring pixels of one line. Their windows overlap, so each input is loaded once for all of them.
Small groups of channels run here too: a shuffle spreads each member of a group in turn over that group's lanes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.kernels.arithmetic import cast
from graphweld.backends.cpu.kernels.gemm import GemmGenerator
from graphweld.backends.cpu.kernels.routine import remembered
from graphweld.backends.cpu.loops import ADDRESS, INDEX, Function, Pointer, Reg
from graphweld.backends.cpu.machine import Machine
from graphweld.backends.cpu.schedule.specs import ZEROS, Depthwise, Gemm
from graphweld.fusion.indices import typical
from graphweld.ir import Dim, DType, dims
from graphweld.ir.types import F32, I32, I64

_NANOSECONDS_PER_TAP = 0.25  # for one vector


class DepthwiseGenerator(GemmGenerator):
    def __init__(self, machine: Machine, spec: Gemm) -> None:
        super().__init__(machine, spec)
        assert isinstance(spec.method, Depthwise)
        self.line = spec.method

    def areas(self) -> dict[str, tuple[DType, int]]:
        return super().areas() | {"sums": (self.spec.dtype, self.tiling.rows * self.tiling.width)}

    def nanoseconds(self) -> float:
        vectors = self.tiling.blocks.typical_rows * typical(self.line.outputs) * self.tiling.width / self.lanes
        return vectors * (self.taps * self.line.taps * self.line.group + 4) * _NANOSECONDS_PER_TAP

    def multiply(self, batch: Dim, panel: Dim) -> None:
        spec, line, pixels, width = self.spec, self.line, self.tiling.rows, self.tiling.width
        channels = dims.minimum(spec.columns - panel * width, width)
        weights = Pointer(self.operands[1].base, spec.rhs.dtype, panel * self.taps * line.taps * line.group * width)
        shape = line._replace(before=0, inputs=0, outputs=0), pixels, width, spec.columns % self.lanes == 0
        variant = functools.partial(_tile, self.machine, spec.dtype, spec.lhs.dtype, spec.rhs.dtype, *shape)
        for row in k.loop(self.rows, below=self.most_rows, name="line"):
            for tile in k.loop(dims.ceil_div(line.outputs, pixels), name="tile"):
                first = tile * pixels * line.stride - line.before
                last = first + (pixels - 1) * line.stride + (line.taps - 1) * line.dilation
                lines = self.scratch["table"] + row, self.most_rows, self.taps, self.operands[ZEROS].base
                arguments = *lines, first, line.inputs, panel * width, channels, weights, self.scratch["sums"]
                with k.when(k.holds(first, line.inputs - 1 - last)):
                    k.call(variant(False), *arguments)
                with k.otherwise():
                    k.call(variant(True), *arguments)
                count = dims.minimum(line.outputs - tile * pixels, pixels)
                self.finish(batch, (self.top + row) * line.outputs + tile * pixels, count, panel, self.scratch["sums"])


@remembered
def _tile(
    machine: Machine,
    result_dtype: DType,
    pixel_dtype: DType,
    weight_dtype: DType,
    line: Depthwise,
    pixels: int,
    width: int,
    is_whole: bool,
    is_at_edge: bool,
) -> Function:
    dtype = F32 if result_dtype == I32 else result_dtype  # which holds such short sums exactly, and multiplies faster
    lanes = machine.lanes(dtype)
    uses: dict[int, list[tuple[int, int]]] = {}  # for each input pixel: which output it goes to, by which tap
    for pixel in range(pixels):
        for tap in range(line.taps):
            uses.setdefault(pixel * line.stride + tap * line.dilation, []).append((pixel, tap))

    @k.function("depthwise", [ADDRESS], INDEX, INDEX, ADDRESS, I64, INDEX, INDEX, INDEX, [weight_dtype], [result_dtype])
    def function(
        table: Pointer,
        table_apart: Dim,
        lines: Dim,
        padding: Reg,
        start: Reg,
        inputs: Dim,
        channel: Dim,
        channels: Dim,
        weights: Pointer,
        sums: Pointer,
    ) -> None:
        first, extent = k.as_index(start, low=None), channels // lanes * lanes if is_whole else channels
        is_inside = {at: k.holds(first + at, inputs - 1 - first - at) if is_at_edge else None for at in uses}
        for lane, mask in k.vector_steps(0, dims.ceil_div(extent, lanes), extent, lanes, machine.has_masks):
            totals = [k.Var(k.literal(0, dtype, lanes)) for _ in range(pixels)]
            for y in k.loop(lines, name="line"):
                # A group that is wider than a vector may have begun in an earlier one.
                begun = (channel + lane - k.lane(lanes)) % line.group if line.group > lanes else 0
                source = Pointer(table[y * table_apart], pixel_dtype, first * line.pixel_step + channel + lane - begun)
                with k.when(k.not_equal(source.base, padding)):
                    for member in _members(line.group, lanes):
                        filters = weights + (y * line.taps * line.group + member) * width + lane
                        taps = [cast(k.load(filters + tap * line.group * width), dtype) for tap in range(line.taps)]
                        for at, users in sorted(uses.items()):
                            x = _spread(source + at * line.pixel_step, lanes, line.group, member, mask, is_inside[at])
                            x = k.convert(x, dtype)
                            for pixel, tap in users:
                                totals[pixel].value = k.fma(x, taps[tap], totals[pixel].value)
            for pixel, total in enumerate(totals):
                sums[pixel * width + lane] = k.convert(total.value, result_dtype)

    return function


def _members(group: int, lanes: int) -> Iterable[Dim]:
    """A shuffle needs its lanes as constants, but a broadcast does not."""
    return k.loop(group, name="member") if group >= lanes else range(group)


def _spread(source: Pointer, lanes: int, group: int, member: Dim, mask: Reg | None, is_inside: Reg | None) -> Reg:
    """A vector of channels, with each group's lanes all holding one member's."""
    if group >= lanes:
        return k.splat(k.load(source + (member - k.lane(lanes)), is_inside), lanes)
    x = k.load(source, k.both(mask, is_inside))
    assert isinstance(member, int)
    return x if group == 1 else k.shuffle(x, x, [lane - lane % group + member for lane in range(lanes)])
