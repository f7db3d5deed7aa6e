"""Loop axes, and the arithmetic that carries an index from one shape to another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from graphweld.fusion.buffers import dense_strides
from graphweld.ir import Dim, Shape, TensorType, dims
from graphweld.ops.windows import Window

Guards = tuple[Dim, ...]  # each holds if it is not negative

# What variable sizes are taken to be when costs are compared. That decides speed, never results.
_TYPICAL_SIZE, _TYPICAL_BATCH = 128, 2
_batches: ContextVar[frozenset[str]] = ContextVar("batches", default=frozenset())


class Axis(NamedTuple):
    """A loop. Its name starts with a dot, which keeps it apart from a graph's symbols."""

    name: str
    extent: Dim

    @property
    def counter(self) -> Dim:
        return 0 if self.extent == 1 else dims.symbol(self.name, 0, self.extent - 1)


def axes_for(shape: Shape) -> tuple[list[Axis], Shape]:
    """A loop over each axis, and the index that they make."""
    axes = [Axis(f"·axis{at}", size) for at, size in enumerate(shape)]
    return axes, tuple(axis.counter for axis in axes)


def note_batches(inputs: Sequence[TensorType]) -> None:
    """From now on, a size that only ever leads the inputs' shapes is typically small."""
    leading = frozenset[str]().union(*(dims.symbols(type.shape[0]) for type in inputs if type.rank > 1))
    _batches.set(leading.difference(*(dims.symbols(size) for type in inputs for size in type.shape[1:])))


def typical(size: Dim) -> int:
    if isinstance(size, int):
        return size
    values = {name: _TYPICAL_BATCH if name in _batches.get() else _TYPICAL_SIZE for name in size.symbols}
    return max(dims.evaluate(size, values), 1)


def ample(size: Dim) -> int:
    """For a choice that costs little if a variable size turns out small, and much if it turns out large."""
    return size if isinstance(size, int) else max(typical(size), _TYPICAL_SIZE)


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


def open_guards(*margins: Dim) -> Guards:
    """Those of the conditions `margin >= 0` that do not always hold."""
    return tuple(margin for margin in dict.fromkeys(margins) if not dims.proves(margin))


def inside(index: Sequence[Dim], shape: Sequence[Dim]) -> Guards:
    """The guards under which an index lies within a shape."""
    return open_guards(*(margin for at, size in zip(index, shape) for margin in (at, size - 1 - at)))


def window_guards(window: Window, source: Shape, extents: Shape) -> Guards:
    """A window can leave the tensor only on a side that is padded."""
    sides = zip(source, extents, window.pads)
    return open_guards(
        *(margin for at, size, pads in sides for margin, pad in zip((at, size - 1 - at), pads) if pad != 0)
    )
