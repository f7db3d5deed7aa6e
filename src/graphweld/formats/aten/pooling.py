"""Pooling and resampling over the last one, two or three axes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from graphweld import ops
from graphweld.formats import common
from graphweld.formats.aten.contractions import per_axis
from graphweld.formats.aten.scalars import Dims, Ints
from graphweld.formats.aten.table import row
from graphweld.formats.common import interpolation, scaled_size
from graphweld.formats.tables import choose, only
from graphweld.ir import Dim, Value, dims
from graphweld.ir.types import F32, F64, I64
from graphweld.ops.precision import widened
from graphweld.ops.windows import Window


def _window(sizes: Ints, stride: Ints | None, padding: Ints | None, dilation: Ints | None = None) -> Window:
    count = len(sizes)
    pads = [(pad, pad) for pad in per_axis(padding, count, 0)]
    return Window.of(sizes, per_axis(stride or sizes, count), pads, per_axis(dilation, count, 1))


def _winners(x: Value, best: Value, window: Window) -> Value:
    """Where in its plane each maximum came from: the first of equals, or the last NaN."""
    count = len(window.sizes)
    plane, places = x.shape[-count:], best.shape[-count:]
    lead = x.rank - count
    padded = ops.pad(x, [(0, 0)] * lead + list(window.pads))
    numbers = ops.pad(ops.reshape(ops.iota(dims.product(plane)), plane), window.pads, -1)
    found = ops.full(best.shape, -1, I64)
    for tap in itertools.product(*map(range, window.sizes)):
        starts = [offset * gap for offset, gap in zip(tap, window.dilations)]
        seen = ops.slice(padded, [0] * lead + starts, best.shape, [1] * lead + list(window.strides))
        number = ops.slice(numbers, starts, places, window.strides)
        wins = (ops.equal(seen, best) & (found < 0)) | ops.not_equal(seen, seen)
        found = ops.select(wins, number, found)
    return found


def _max_pool(count: int, suffix: str) -> None:
    @row(f"max_pool{count}d{suffix}")
    def max_pool(
        self: Value,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints | None = None,
        dilation: Ints | None = None,
        ceil_mode: bool = False,
    ) -> Value | tuple[Value, Value]:
        window = _window(per_axis(kernel_size, count), stride, padding, dilation)
        window = common.with_overhang(self, window) if ceil_mode else window
        best = ops.pool(self, "max", *window)
        return (best, _winners(self, best, window)) if suffix else best


def _pools(count: int) -> None:
    _max_pool(count, "")
    _max_pool(count, "_with_indices")

    @row(f"avg_pool{count}d")
    def avg_pool(
        self: Value,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints | None = None,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Value:
        window = _window(per_axis(kernel_size, count), stride, padding)
        if divisor_override is None:
            return common.pool(self, "mean", window, ceil_mode, count_include_pad)
        return common.pool(self, "sum", window, ceil_mode) / divisor_override

    @row(f"adaptive_max_pool{count}d")
    def adaptive_max_pool(self: Value, output_size: Dims) -> tuple[Value, Value]:
        """Axis by axis from the last, which finds the first of equal maxima."""
        plane = self.shape[-count:]
        numbers = ops.broadcast(ops.reshape(ops.iota(dims.product(plane)), plane), self.shape)
        for axis, bins in zip(range(self.rank)[::-1], per_axis(output_size, count)[::-1]):
            extent, at = self.shape[axis], ops.unsqueeze(ops.iota(bins), 1)
            reach = ops.iota(dims.ceil_div(extent, bins) + (extent % bins != 0))
            places = ops.minimum(at * extent / bins + reach, ((at + 1) * extent - 1) / bins)
            self, numbers = ops.take(self, places, axis), ops.take(numbers, places, axis)
            best = ops.arg_reduce(self, "max", axis + 1, True)
            self, numbers = (ops.squeeze(ops.take_along(x, best, axis + 1), axis + 1) for x in (self, numbers))
        return self, numbers

    @row(f"adaptive_avg_pool{count}d", f"_adaptive_avg_pool{count}d")
    def adaptive_avg_pool(self: Value, output_size: Dims) -> Value:
        return common.adaptive_pool(self, "mean", per_axis(output_size, count))


class _Target(NamedTuple):
    axis: int
    size: Dim
    step: Value  # how far the input moves for each step of the output
    factor: float | None


def _targets(x: Value, output_size: Dims | None, scales: Sequence[Any]) -> list[_Target]:
    count, wide = x.rank - 2, F64 if x.dtype == F64 else F32
    factors = per_axis(scales[0] if len(scales) == 1 and isinstance(scales[0], list | tuple) else scales, count)
    targets = []
    for axis, size, factor in zip(range(2, x.rank), per_axis(output_size, count), factors):
        extent = x.shape[axis]
        size = scaled_size(extent, factor, F64) if size is None else size
        ops.require(dims.minimum(extent, size) - 1, "an image to resize, and its result, must not be empty")
        step = ops.scalar(1 / factor, wide) if factor else ops.scalar(extent, wide) / size
        targets.append(_Target(axis, size, step, factor))
    return targets


def _step_if_multiple(x: Value, target: _Target, multiple: int) -> Value:
    """Some kernels disregard the scale if the new size comes out as this multiple of the old."""
    axis, size, step, factor = target
    if not factor or factor == multiple:
        return step
    return ops.select(ops.equal(ops.scalar(size, I64), multiple * x.shape[axis]), 1 / multiple, step)


def _is_small_image(targets: Sequence[_Target]) -> Value:
    """PyTorch gives these to a kernel of their own, which picks other neighbours."""
    return ops.scalar(targets[0].size + targets[1].size, I64) <= 128 if len(targets) == 2 else ops.constant(False)


def _pixels(places: Value, extent: Dim) -> Value:
    return ops.minimum(ops.cast(places, I64), extent - 1)


@row("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d")
def upsample_nearest(self: Value, output_size: Dims | None, *scales: Any) -> Value:
    targets = _targets(self, output_size, scales)
    for target in targets:
        axis, size, step, factor = target
        if len(targets) == 2 and factor and factor % 1:
            snapped = _step_if_multiple(self, target, max(int(factor), 1)) if factor < 3 else step
            step = ops.select(_is_small_image(targets), snapped, step)
        places = ops.cast(ops.cast(ops.iota(size), step.dtype) * step, F32)
        self = ops.take(self, _pixels(places, self.shape[axis]), axis)
    return self


@row("_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d")
def upsample_nearest_exact(self: Value, output_size: Dims | None, *scales: Any) -> Value:
    targets, indices = _targets(self, output_size, scales), []
    for axis, size, step, _ in targets:
        centres = (ops.cast(ops.iota(size), F64) + 0.5) * ops.cast(step, F64)
        # The general kernel subtracts half a pixel in a fused multiply-add, and then adds it again.
        rounded = ops.cast(centres - 0.5, step.dtype) + 0.5
        places = ops.select(_is_small_image(targets), ops.cast(centres, F32), ops.cast(rounded, F32))
        indices.append(ops.per_channel(_pixels(places, self.shape[axis]), len(targets), axis - 2))
    pixels = ops.gather(ops.transpose(self, [*range(2, self.rank), 0, 1]), indices)
    return ops.transpose(pixels, [-2, -1, *range(len(targets))])


@row("__interpolate", "interpolate")
def interpolate(
    input: Value,
    size: Dims | None = None,
    scale_factor: list[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Value:
    only("mode", mode, "nearest", "nearest-exact", "linear", "bilinear", "trilinear")
    only("antialias", antialias, False)
    if recompute_scale_factor:
        size, scale_factor = [target.size for target in _targets(input, size, [scale_factor])], None
    if mode.startswith("nearest"):
        return (upsample_nearest if mode == "nearest" else upsample_nearest_exact)(input, size, scale_factor)
    return upsample_linear(input, size, bool(align_corners), scale_factor)


@row("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
def upsample_linear(self: Value, output_size: Dims | None, align_corners: bool, *scales: Any) -> Value:
    for target in _targets(self, output_size, scales):
        axis, size, step = target.axis, target.size, _step_if_multiple(self, target, 1)
        last, at = self.shape[axis] - 1, ops.cast(ops.iota(size), step.dtype)
        if align_corners:
            source = at * (ops.scalar(last, step.dtype) / dims.maximum(size - 1, 1))
        else:
            source = ops.maximum((at + 0.5) * step - 0.5, 0)
        below = ops.minimum(ops.cast(source, I64), last)
        share = ops.cast(source - ops.cast(below, step.dtype), self.dtype)
        above = ops.select(ops.equal(ops.scalar(size, I64), last + 1), below, below + 1)
        self = interpolation.blend(self, axis, interpolation.linear_taps(below, above, share))
    return self


def _antialiased(name: str, filter: interpolation.Filter) -> None:
    @row(f"_upsample_{name}2d_aa")
    def resize(self: Value, output_size: Dims | None, align_corners: bool, *scales: Any) -> Value:
        """A product with one matrix of weights for each axis. The filter widens as the image shrinks."""
        only("the element type", self.dtype.name, "float16", "bfloat16", "float32", "float64")
        x = widened(self)
        for axis, size, step, _ in _targets(self, output_size, scales)[::-1]:
            extent = x.shape[axis]
            if align_corners:
                step = ops.scalar((extent - 1) * dims.minimum(size - 1, 1), step.dtype) / dims.maximum(size - 1, 1)
            pixels, places = (ops.cast(ops.iota(count), step.dtype) + 0.5 for count in (extent, size))
            weights = filter.weight(ops.abs(ops.unsqueeze(pixels, 1) - places * step) / ops.maximum(step, 1))
            weights = weights / ops.reduce(weights, "sum", 0)
            is_same = ops.equal(ops.scalar(size, I64), extent)  # then PyTorch disregards the scale
            weights = ops.select(is_same, ops.cast(ops.equal(ops.unsqueeze(pixels, 1), places), x.dtype), weights)
            x = ops.move_axis(ops.move_axis(x, axis, -1) @ weights, -1, axis)
        return ops.cast(x, self.dtype)


_antialiased("bilinear", interpolation.LINEAR)
_antialiased("bicubic", interpolation.cubic(-0.5))


@row("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sampler(input: Value, grid: Value, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Value:
    """PyTorch's decomposition reads the first pixel for every place outside, which spreads a NaN there."""
    mode = choose("interpolation_mode", interpolation_mode, {0: "linear", 1: "nearest", 2: "cubic"})
    padding = choose("padding_mode", padding_mode, {0: "zeros", 1: "border", 2: "reflection"})
    return interpolation.grid_sample(input, grid, align_corners, mode, padding)


for _count in (1, 2, 3):
    _pools(_count)
