"""Reading an image between its pixels. Each dialect works out the places in its own way, and interpolates here."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphweld import ops
from graphweld.formats.tables import choose
from graphweld.ir import Dim, Value, dims
from graphweld.ir.types import F64, FLOATS, I64
from graphweld.ops.precision import widened

Tap = tuple[Value, Value]  # whole places along an axis, and the weights of the pixels there


class Filter(NamedTuple):
    radius: int
    weight: Callable[[Value], Value]  # of a pixel at this distance


LINEAR = Filter(1, lambda d: ops.select(d > 1, 0, 1 - d))


def cubic(a: float = -0.75) -> Filter:
    def weight(d: Value) -> Value:
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
        return ops.select(d <= 1, near, ops.select(d < 2, far, 0))

    return Filter(2, weight)


def _neighbours(places: Value, filter: Filter | None, shrink: float = 1) -> list[Tap]:
    """The pixels that count at each place, by default the nearest alone. A `shrink` below 1 widens the filter."""
    if filter is None:
        return [(ops.round(places), ops.scalar(1, places.dtype))]
    reach, taps = math.ceil(filter.radius / shrink), []
    for offset in range(1 - reach, reach + 1):
        pixel = ops.floor(places) + offset
        distance = pixel - places if offset > 0 else places - pixel  # `abs` would have no slope on a pixel
        taps.append((pixel, filter.weight(distance if shrink == 1 else distance * shrink)))
    return taps


def linear_taps(below: Value, above: Value, share: Value) -> list[Tap]:
    """`share` is how far the place lies from `below` toward `above`."""
    return [(below, 1 - share), (above, share)]


def pixels_at(x: Value, axis: int, places: Value) -> Value:
    """Resizes one axis to a vector of whole places. One that is outside reads the edge."""
    return ops.take(x, ops.cast(ops.clip(places, 0, x.shape[axis] - 1), I64), axis)


def blend(x: Value, axis: int, taps: Sequence[Tap], skip_zeros: bool = False) -> Value:
    """Resizes one axis to weighted sums of pixels. With `skip_zeros`, a NaN of weight 0 does not count."""
    terms = []
    for places, weight in taps:
        share = ops.per_channel(ops.cast(weight, x.dtype), x.rank, axis)
        term = pixels_at(x, axis, places) * share
        terms.append(ops.select(ops.equal(share, 0), 0, term) if skip_zeros else term)
    return functools.reduce(ops.add, terms)


def interpolate(
    x: Value,
    axis: int,
    places: Value,
    filter: Filter,
    shrink: float = 1,
    exclude_outside: bool = False,
    skip_zeros: bool = False,
) -> Value:
    """Resizes one axis to a vector of places."""
    taps = _neighbours(places, filter, shrink)
    if exclude_outside:
        taps = [(at, ops.select((at >= 0) & (at < x.shape[axis]), weight, 0)) for at, weight in taps]
    if exclude_outside or shrink < 1:
        total = functools.reduce(ops.add, (weight for _, weight in taps))
        taps = [(at, weight / total) for at, weight in taps]
    return blend(x, axis, taps, skip_zeros or shrink < 1)  # a widened filter's outer taps lie beyond it at some places


def corners(image: Value, batch: Value, taps: Sequence[Sequence[Tap]], fill: float = 0) -> list[Value]:
    """Terms that add up to [*places, C], from an image [N, *space, C] and the taps of each axis. Outside is `fill`."""
    axes = []
    for own, extent in zip(taps, image.shape[1:]):
        inside = [(at >= 0) & (at < extent) for at, _ in own]
        axes.append([(ops.cast(ops.select(ok, at, 0), I64), ok, weight) for (at, weight), ok in zip(own, inside)])
    terms = []
    for corner in itertools.product(*axes):
        indices, flags, weights = zip(*corner)
        share = ops.unsqueeze(ops.cast(functools.reduce(ops.mul, weights), image.dtype), -1)
        is_inside = ops.unsqueeze(functools.reduce(ops.bit_and, flags), -1)
        terms.append(ops.select(is_inside, ops.gather(image, [batch, *indices]) * share, fill and share * fill))
    return terms


def sample(
    image: Value,
    batch: Value,
    places: Sequence[Value],
    filter: Filter | None,
    confine: Callable[[Value, Dim], Value] = lambda at, _: at,
    fill: float = 0,
) -> list[Value]:
    """The `corners` around places that are data. `confine` may move a pixel into an axis of the given extent."""
    taps = [
        [(confine(at, extent), weight) for at, weight in _neighbours(place, filter)]
        for place, extent in zip(places, image.shape[1:])
    ]
    return corners(image, batch, taps, fill)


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
        return ops.clip(x, 0, extent - 1, flat_at_bounds=True)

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
