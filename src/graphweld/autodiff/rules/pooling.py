"""Derivatives of pooling, one axis at a time. They are masks and views, since a scatter would run serially."""

from __future__ import annotations

import functools
from typing import NamedTuple

from graphweld import ops
from graphweld.autodiff.rules.reductions import attains
from graphweld.autodiff.rules.table import derivative, zeros_like
from graphweld.autodiff.rules.views import pad_axis, resize, spread
from graphweld.ir import Dim, Node, Value
from graphweld.ir.types import BOOL
from graphweld.ops.reductions import identity


class _WindowAxis(NamedTuple):
    """A window's movement along one axis."""

    axis: int
    size: int
    stride: int
    pads: tuple[Dim, Dim]
    dilation: int

    @property
    def tiles(self) -> bool:
        return self.size == self.stride and self.dilation == 1

    def pool(self, x: Value, kind: str) -> Value:
        rest = x.rank - 1 - self.axis
        ones = [1] * rest
        pads = [self.pads] + [(0, 0)] * rest
        return ops.pool(x, kind, [self.size, *ones], [self.stride, *ones], pads, [self.dilation, *ones])


@derivative(ops.pool)
def _pool(node: Node, at: int, g: Value) -> Value:
    (x,), kind = node.inputs, node.attrs["kind"]
    if 0 in g.shape:
        return zeros_like(x)
    fields = [node.attrs[key] for key in ("sizes", "strides", "pads", "dilations")]
    slides = [_WindowAxis(axis, *each) for axis, each in enumerate(zip(*fields), x.rank - len(fields[0]))]
    if kind == "sum":
        return functools.reduce(lambda g, slide: _share_out(g, slide, x.shape[slide.axis]), slides, g)
    # Pooling the last axis first makes the first of equal elements in row-major order win, as in PyTorch.
    stages = [x]
    for slide in reversed(slides[1:]):
        stages.append(slide.pool(stages[-1], kind))
    stages.append(node.output)
    for slide in slides:
        pooled = stages.pop()
        g = _route(g, slide, stages[-1], pooled, kind)
    return g


def _share_out(g: Value, slide: _WindowAxis, extent: Dim) -> Value:
    """Gives each element the sum of `g` over the windows that hold it."""
    axis, before = slide.axis, slide.pads[0]
    if slide.tiles:
        copies = ops.broadcast(ops.unsqueeze(g, axis + 1), (*g.shape[: axis + 1], slide.size, *g.shape[axis + 1 :]))
        return resize(ops.merge_axes(copies, axis), axis, -before, extent)
    reach = (slide.size - 1) * slide.dilation
    sparse = resize(spread(g, axis, slide.stride), axis, reach - before, extent + reach)
    return slide._replace(stride=1, pads=(0, 0)).pool(sparse, "sum")


def _route(g: Value, slide: _WindowAxis, x: Value, pooled: Value, kind: str) -> Value:
    """Gives each window's `g` to the element that it chose."""
    axis, before = slide.axis, slide.pads[0]
    padded = pad_axis(x, axis, *slide.pads, fill=identity(kind, x.dtype))
    taps = [ops.narrow(padded, axis, tap * slide.dilation, g.shape[axis], slide.stride) for tap in range(slide.size)]
    if kind == "prod":
        parts = [functools.reduce(ops.mul, taps[:at] + taps[at + 1 :], g) for at in range(slide.size)]
    else:
        parts, taken = [], ops.scalar(False, BOOL)
        for tap in taps:
            wins = attains(tap, pooled)
            parts.append(ops.select(wins & ~taken, g, 0))
            taken = taken | wins
    if slide.tiles:
        return resize(ops.merge_axes(ops.stack(parts, axis + 1), axis), axis, -before, x.shape[axis])
    placed = (
        resize(spread(part, axis, slide.stride), axis, tap * slide.dilation - before, x.shape[axis])
        for tap, part in enumerate(parts)
    )
    return functools.reduce(ops.add, placed)
