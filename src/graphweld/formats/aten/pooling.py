"""Pooling and resampling over the last one, two or three axes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from graphweld import ops
from graphweld.formats.aten.products import per_axis
from graphweld.formats.aten.scalars import Dims, Ints
from graphweld.formats.aten.table import row
from graphweld.ir import Dim, Value, dims
from graphweld.ir.types import F32, F64, I64
from graphweld.ops.windows import Window


def _window(x: Value, sizes: Ints, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Window:
    count = len(sizes)
    strides, dilations = per_axis(stride or sizes, count), per_axis(dilation, count, 1)
    pads = []
    for extent, size, step, pad, gap in zip(x.shape[-count:], sizes, strides, per_axis(padding, count, 0), dilations):
        reach, after = (size - 1) * gap + 1, pad
        if ceil_mode:  # one more window, unless it would start in the padding
            last = dims.minimum(dims.ceil_div(extent + 2 * pad - reach, step), (extent + pad - 1) // step)
            after = dims.maximum(last * step + reach - extent - pad, 0)
        pads.append((pad, after))
    return Window.of(sizes, strides, pads, dilations)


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


def _adaptive(x: Value, sizes: Dims) -> Value:
    for axis, count in enumerate(sizes, x.rank - len(sizes)):
        extent = x.shape[axis]
        if extent % count == 0:
            groups = ops.reshape(x, (*x.shape[:axis], count, extent // count, *x.shape[axis + 1 :]))
            x = ops.mean(groups, axes=(axis + 1,))
            continue
        at = ops.unsqueeze(ops.iota(count), 1)
        first, end = at * extent / count, (at * extent + (extent + count - 1)) / count
        wanted = first + ops.iota(extent // count + 2)
        groups = ops.take(ops.move_axis(x, axis, -1), ops.minimum(wanted, end - 1), -1)
        totals = ops.reduce(ops.select(wanted < end, groups, 0), "sum", -1)
        x = ops.move_axis(totals / ops.cast(ops.squeeze(end - first, 1), x.dtype), -1, axis)
    return x


def _pools(count: int) -> None:
    @row(f"max_pool{count}d_with_indices")
    def max_pool_with_indices(
        self: Value,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints | None = None,
        dilation: Ints | None = None,
        ceil_mode: bool = False,
    ) -> tuple[Value, Value]:
        window = _window(self, per_axis(kernel_size, count), stride, padding, dilation, ceil_mode)
        best = ops.pool(self, "max", *window)
        return best, _winners(self, best, window)

    @row(f"max_pool{count}d")
    def max_pool(
        self: Value,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints | None = None,
        dilation: Ints | None = None,
        ceil_mode: bool = False,
    ) -> Value:
        return ops.pool(self, "max", *_window(self, per_axis(kernel_size, count), stride, padding, dilation, ceil_mode))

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
        window = _window(self, per_axis(kernel_size, count), stride, padding, None, ceil_mode)
        total = ops.pool(self, "sum", *window)
        if divisor_override or (not ceil_mode and (count_include_pad or not any(map(any, window.pads)))):
            return total / (divisor_override or dims.product(window.sizes))
        counted = [before * count_include_pad for before, _ in window.pads]
        ones = ops.full([extent + 2 * pad for extent, pad in zip(self.shape[-count:], counted)], 1, self.dtype)
        rest = [[dims.maximum(amount - pad, 0) for amount in pair] for pair, pad in zip(window.pads, counted)]
        counts = ops.pool(ones, "sum", window.sizes, window.strides, rest)
        return total / ops.slice(counts, [0] * count, total.shape[-count:])

    @row(f"adaptive_avg_pool{count}d", f"_adaptive_avg_pool{count}d")
    def adaptive_avg_pool(self: Value, output_size: Dims) -> Value:
        sizes = per_axis(output_size, count)
        if sizes == [1] * count:
            return ops.mean(self, axes=tuple(range(self.rank - count, self.rank)), keepdims=True)
        return _adaptive(self, sizes)


def _targets(x: Value, output_size: Dims | None, scales: Sequence[Any]) -> list[tuple[int, Dim, Value]]:
    """For each spatial axis: its number, its new size, and how far the input moves for each step of the output."""
    count, wide = x.rank - 2, F64 if x.dtype == F64 else F32
    factors = per_axis(scales[0] if len(scales) == 1 and isinstance(scales[0], list | tuple) else scales, count)
    targets = []
    for axis, size, factor in zip(range(2, x.rank), per_axis(output_size, count), factors):
        extent = x.shape[axis]
        if size is None:
            top, bottom = float(factor).as_integer_ratio()
            size = int(extent * factor) if isinstance(extent, int) else extent * top // bottom
        step = ops.scalar(1 / factor, wide) if factor else ops.scalar(extent, wide) / size
        targets.append((axis, size, step))
    return targets


@row("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d")
def upsample_nearest(self: Value, output_size: Dims | None, *scales: Any) -> Value:
    for axis, size, step in _targets(self, output_size, scales):
        source = ops.cast(ops.cast(ops.iota(size), step.dtype) * step, I64)
        self = ops.take(self, ops.minimum(source, self.shape[axis] - 1), axis)
    return self


@row("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
def upsample_linear(self: Value, output_size: Dims | None, align_corners: bool, *scales: Any) -> Value:
    for axis, size, step in _targets(self, output_size, scales):
        last, at = self.shape[axis] - 1, ops.cast(ops.iota(size), step.dtype)
        if align_corners:
            source = at * (ops.scalar(last, step.dtype) / dims.maximum(size - 1, 1))
        else:
            source = ops.maximum((at + 0.5) * step - 0.5, 0)
        below = ops.minimum(ops.cast(source, I64), last)
        share = ops.per_channel(ops.cast(source - ops.cast(below, step.dtype), self.dtype), self.rank, axis)
        self = ops.take(self, below, axis) * (1 - share) + ops.take(self, ops.minimum(below + 1, last), axis) * share
    return self


for _count in (1, 2, 3):
    _pools(_count)
