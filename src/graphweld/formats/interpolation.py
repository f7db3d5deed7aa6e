"""Reading an image between its pixels, at places that are data."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphweld import ops
from graphweld.formats import nonsmooth
from graphweld.formats.tables import choose
from graphweld.ir import Dim, Value, dims
from graphweld.ir.types import F64, FLOATS, I64
from graphweld.ops.precision import widened


class Filter(NamedTuple):
    radius: int
    weight: Callable[[Value], Value]  # of a pixel at this distance


LINEAR = Filter(1, lambda d: ops.select(d > 1, 0, 1 - d))


def cubic(a: float = -0.75) -> Filter:
    def weight(d: Value) -> Value:
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
        return ops.select(d <= 1, near, ops.select(d < 2, far, 0))

    return Filter(2, weight)


def sample(
    image: Value, batch: Value, places: Sequence[Value], filter: Filter | None, confine: Callable[[Value, Dim], Value]
) -> list[Value]:
    """Terms that add up to [*places, C], from an image [N, *space, C]. Pixels that `confine` leaves outside are 0."""
    taps = []
    for place, extent in zip(places, image.shape[1:]):
        offsets = range(1 - filter.radius, filter.radius + 1) if filter else ()
        pixels = [ops.floor(place) + offset for offset in offsets] or [ops.round(place)]
        # With `abs`, a place that falls on a pixel would have no slope.
        distances = [pixel - place if offset > 0 else place - pixel for pixel, offset in zip(pixels, offsets)]
        weights: list[Value | int] = [*map(filter.weight, distances)] if filter else [1]
        pixels = [confine(pixel, extent) for pixel in pixels]
        inside = [(pixel >= 0) & (pixel < extent) for pixel in pixels]
        taps.append([(ops.cast(ops.select(ok, at, 0), I64), ok, w) for at, ok, w in zip(pixels, inside, weights)])
    terms = []
    for corner in itertools.product(*taps):
        indices, flags, weights = zip(*corner)
        share = ops.unsqueeze(math.prod(weights, start=ops.scalar(1, image.dtype)), -1)
        is_inside = ops.unsqueeze(functools.reduce(ops.bit_and, flags), -1)
        terms.append(ops.select(is_inside, ops.gather(image, [batch, *indices]) * share, 0))
    return terms


def grid_sample(
    X: Value, grid: Value, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    filters = {"nearest": None, "linear": LINEAR, "cubic": cubic()}
    filter = choose("mode", mode.removeprefix("bi"), filters)

    def reflected(x: Value, extent: Dim) -> Value:
        low, span = (0, extent - 1) if align_corners else (-0.5, extent)
        wrapped = ops.rem(ops.select(x < low, low - x, x - low), dims.maximum(2 * span, 1))
        return bordered(ops.select(wrapped < span, wrapped, 2 * span - wrapped) + low, extent)

    def bordered(x: Value, extent: Dim) -> Value:
        return nonsmooth.clamp(x, 0, ops.scalar(extent - 1, x.dtype), flat_at_bounds=True)

    def place(x: Value, extent: Dim) -> Value:
        at = (x + 1) / 2 * (extent - 1) if align_corners else ((x + 1) * extent - 1) / 2
        return at if "cubic" in mode else confine(at, extent)

    confine = choose(
        "padding_mode", padding_mode, {"zeros": lambda x, _: x, "border": bordered, "reflection": reflected}
    )
    image = ops.move_axis(widened(X) if X.dtype in FLOATS else ops.cast(X, F64), 1, -1)
    columns = ops.split(ops.cast(grid, image.dtype), -1, [1] * (X.rank - 2))[::-1]
    places = [place(ops.squeeze(column, -1), extent) for column, extent in zip(columns, X.shape[2:])]
    first, *rest = sample(image, ops.positions(grid.shape[:-1], 0), places, filter, confine)
    return ops.cast(ops.move_axis(sum(rest, first), -1, 1), X.dtype)
