"""Loop axes, and the arithmetic that carries an index from one shape to another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphweld.ir import Dim, Shape, dims
from graphweld.schedule.storage import dense_strides

# What a variable size is taken to be when costs are compared. It decides speed, never results.
_TYPICAL_SIZE = 96


class Axis(NamedTuple):
    """A loop. Its name starts with a dot, which keeps it apart from a graph's symbols."""

    name: str
    extent: Dim

    @property
    def counter(self) -> Dim:
        return 0 if self.extent == 1 else dims.symbol(self.name, 0, self.extent - 1)


def typical(size: Dim) -> int:
    value = dims.substitute(size, dict.fromkeys(dims.symbols(size), _TYPICAL_SIZE))
    assert isinstance(value, int)
    return value if isinstance(size, int) else max(value, 1)


def unflatten(flat: Dim, shape: Sequence[Dim]) -> Shape:
    """The row-major index of element number `flat`. Flattening it again cancels by plain algebra."""
    index: list[Dim] = []
    outer: Dim = 0
    for axis, size in enumerate(shape):
        whole = outer if size == 1 else flat // dims.product(shape[axis + 1 :])
        index.append(whole - outer * size)
        outer = whole
    return tuple(index)


def matching_runs(source: Shape, target: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that hold the same elements in two shapes of one tensor."""
    cuts = {dims.product(target[:stop]): stop for stop in range(1, len(target))}
    start = done = 0
    for stop in range(1, len(source)):
        if (cut := cuts.get(dims.product(source[:stop]), 0)) > done:
            yield slice(start, stop), slice(done, cut)
            start, done = stop, cut
    yield slice(start, len(source)), slice(done, len(target))


def reshaped(index: Sequence[Dim], source: Shape, target: Shape) -> Shape:
    """The same element's index after a reshape."""
    return tuple(
        at
        for old, new in matching_runs(source, target)
        for at in unflatten(dims.dot(index[old], dense_strides(source[old])), target[new])
    )


def open_guards(*margins: Dim) -> tuple[Dim, ...]:
    """Those of the conditions `margin >= 0` that do not always hold."""
    return tuple(margin for margin in dict.fromkeys(margins) if not dims.proves(margin))


def inside(index: Sequence[Dim], shape: Sequence[Dim]) -> tuple[Dim, ...]:
    """The guards under which an index lies within a shape."""
    return open_guards(*(margin for at, size in zip(index, shape) for margin in (at, size - 1 - at)))
