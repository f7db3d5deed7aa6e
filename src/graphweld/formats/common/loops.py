"""Loops whose carried values change size, as the tokens of greedy decoding do.

The graph's own loops carry fixed shapes. So such a value lies in a buffer with room to spare, beside its sizes, and a
concat onto it appends in place. Where no room is sure to be enough, an outer loop tries again with more.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphweld import ops
from graphweld.errors import UnsupportedError
from graphweld.formats.common.sizes import defined_sizes
from graphweld.ir import Builder, Dim, TensorType, Value, current, dims
from graphweld.ir.types import BOOL, I64

Body = Callable[[Value, list[Value]], tuple[Value, Sequence[Value], Sequence[Value]]]
Place = tuple[int, int]  # a carried value, and one of its axes

_FIRST_STEPS = 256  # the first attempt has room for this many
_MOST_RESERVED = 4096  # a loop with a fixed limit of up to this many steps gets room for them all
_SPARE = 4  # each further attempt has this many times the room that the last one ran out at


class Trial(NamedTuple):
    """What one step does to sizes."""

    sizes: dict[Place, Dim]  # a symbol for each axis that varies
    following: Sequence[Value]
    rows: Sequence[Value]
    local: frozenset[str]  # the symbols that mean something only inside the step


def while_loop(
    body: Body, flag: Value, initial: Sequence[Value], limit: Dim | None = None
) -> tuple[list[Value], list[Value]]:
    """`ops.while_loop`, where carried values may change size but not rank. It traces `body` several times."""
    trial = _try(body, initial)
    if not trial.sizes:
        return ops.while_loop(body, flag, initial, limit)
    starts = {str(size): initial[at].shape[axis] for (at, axis), size in trial.sizes.items()}
    growths = {(at, axis): trial.following[at].shape[axis] - size for (at, axis), size in trial.sizes.items()}
    growths = {place: 1 if dims.symbols(n) & trial.local and dims.proves(1 - n) else n for place, n in growths.items()}
    is_bounded = not any(dims.symbols(growth) & trial.local for growth in growths.values())
    # Stacked rows become carried values too, so that an attempt can hand them on.
    values = [*initial, *(_no_rows(row, starts, trial.local) for row in trial.rows)]
    growths |= {(at, 0): 1 for at in range(len(initial), len(values))}
    floors: dict[Place, Dim] = {
        (at, axis): size if isinstance(size := values[at].shape[axis], int) and dims.proves(growth) else 0
        for (at, axis), growth in growths.items()
    }
    for (at, axis), size in trial.sizes.items():  # a growth of at most 1 may be a loss
        floors[at, axis] *= dims.proves(trial.following[at].shape[axis] - size)

    def step(counter: Value, carried: list[Value]) -> tuple[Value, Sequence[Value], Sequence[Value]]:
        again, following, rows = body(counter, carried[: len(initial)])
        stacks = [ops.concat([old, ops.unsqueeze(row, 0)], 0) for old, row in zip(carried[len(initial) :], rows)]
        return again, [*following, *stacks], []

    is_sure = is_bounded and isinstance(limit, int) and limit <= _MOST_RESERVED
    steps = limit if is_sure and limit is not None else _FIRST_STEPS
    room = {
        (at, axis): values[at].shape[axis] + steps * (1 if dims.symbols(n) & trial.local else dims.maximum(n, 0))
        for (at, axis), n in growths.items()
    }
    loop = _Loop(step, ops.reshape(ops.cast(flag, BOOL), ()), limit, len(values), floors)
    state = loop.run(loop.packed(values, room), room) if is_sure else loop.run_with_enough_room(values, room)
    finals = loop.unpacked(state)
    return finals[: len(initial)], finals[len(initial) :]


def changes_size(old: Dim, new: Dim, local: frozenset[str]) -> bool:
    """Whether a step changes this size. Other pairs, such as two names for the batch, are required to be equal."""
    if isinstance(new, int) or dims.symbols(new) & local:
        return old != new
    return old != new and (dims.proves(new - old) or dims.proves(old - new))


def _try(body: Body, initial: Sequence[Value]) -> Trial:
    """Traces a step until all the axes that vary are found: one that does may make another vary."""
    varying: list[Place] = []
    while True:
        with Builder(current()) as builder:
            counter = builder.parameter(TensorType((), I64))
            sizes: dict[Place, Dim] = {place: ops.define_size(counter) for place in varying}
            shapes = [[sizes.get((at, axis), n) for axis, n in enumerate(x.shape)] for at, x in enumerate(initial)]
            carried = [builder.parameter(TensorType(shape, x.dtype)) for shape, x in zip(shapes, initial)]
            _, following, rows = body(counter, carried)
        if [x.rank for x in following] != [x.rank for x in initial]:
            problem = f"a loop turns {[x.type for x in initial]} into {[x.type for x in following]}"
            raise UnsupportedError(problem, remedy="Carry values whose ranks stay the same.")
        local = defined_sizes(builder)
        found = [
            (at, axis)
            for at, (old, new) in enumerate(zip(initial, following))
            for axis in range(old.rank)
            if (at, axis) not in sizes and changes_size(old.shape[axis], new.shape[axis], local)
        ]
        if not found:
            return Trial(sizes, following, rows, local)
        varying = sorted(varying + found)


def _no_rows(row: Value, starts: dict[str, Dim], local: frozenset[str]) -> Value:
    shape = [dims.substitute(size, starts) for size in row.shape]
    if any(dims.symbols(size) & local for size in shape):
        problem = "a loop stacks rows whose size depends on the data of each step"
        raise UnsupportedError(problem, remedy="Concatenate them onto a carried value instead.")
    return ops.full((0, *shape), 0, row.dtype)


@dataclass
class _Loop:
    """Its state is a buffer for each value, with the varying axes first, and then the size of each such axis."""

    body: Body
    flag: Value
    limit: Dim | None
    count: int  # of the values
    floors: dict[Place, Dim]  # for each varying axis, the least that it can be

    def run(self, state: Sequence[Value], room: dict[Place, Dim], flag: Value | None = None) -> list[Value]:
        """It stops early if a size exceeds its room, and then the buffers mean nothing."""

        def step(counter: Value, state: list[Value]) -> tuple[Value, list[Value], list[Value]]:
            olds = self.unpacked(state)
            again, news, _ = self.body(counter, olds)
            buffers = [self._written(at, state[at], old, new) for at, (old, new) in enumerate(zip(olds, news))]
            sizes = [ops.scalar(news[at].shape[axis], I64) for at, axis in self.floors]
            return ops.reshape(ops.cast(again, BOOL), ()) & self._fits(sizes, room), [*buffers, *sizes], []

        return ops.while_loop(step, flag or self.flag, state, self.limit)[0]

    def run_with_enough_room(self, values: Sequence[Value], first: dict[Place, Dim]) -> list[Value]:
        """A loop's results cannot have an attempt's own sizes. So unless `first` was enough, the last is repeated."""
        start, count = self.packed(values, first), len(first)

        def enlarged(extras: Sequence[Value]) -> dict[Place, Dim]:
            return {place: size + ops.define_size(extra) for (place, size), extra in zip(first.items(), extras)}

        def attempt(_: Value, carried: list[Value]) -> tuple[Value, list[Value], list[Value]]:
            room = enlarged(carried[:count])
            state = self.run(self.packed(values, room), room)
            sizes = state[self.count :]
            extras = [ops.select(n > room[place], n * _SPARE, old) for place, n, old in zip(room, sizes, carried)]
            kept = [ops.slice(x, [0] * x.rank, like.shape) for x, like in zip(state, start)]
            return ~self._fits(sizes, room), [*extras, *kept], []

        found, _ = ops.while_loop(attempt, ops.constant(True), [*[ops.scalar(0, I64)] * count, *start])
        has_grown, room = sum(found[1:count], found[0]) > 0, enlarged(found[:count])
        state = [ops.select(has_grown, fresh, done) for fresh, done in zip(start, found[count:])]
        state[: self.count] = [self._padded(at, x, room) for at, x in enumerate(state[: self.count])]
        return self.run(state, room, self.flag & has_grown)

    def packed(self, values: Sequence[Value], room: dict[Place, Dim]) -> list[Value]:
        buffers = [self._padded(at, ops.transpose(x, self._order(at, x)), room) for at, x in enumerate(values)]
        return [*buffers, *(ops.scalar(values[at].shape[axis], I64) for at, axis in self.floors)]

    def unpacked(self, state: Sequence[Value]) -> list[Value]:
        values = list(state[: self.count])
        for ((at, axis), floor), size in zip(self.floors.items(), state[self.count :]):
            place = self._axes(at).index(axis)
            extent = floor + ops.define_size(size - floor, values[at].shape[place] - floor)
            values[at] = ops.narrow(values[at], place, 0, extent)
        return [ops.transpose(x, map(self._order(at, x).index, range(x.rank))) for at, x in enumerate(values)]

    def _axes(self, at: int) -> list[int]:
        return [axis for value, axis in self.floors if value == at]

    def _order(self, at: int, x: Value) -> list[int]:
        return list(dict.fromkeys([*self._axes(at), *range(x.rank)]))

    def _padded(self, at: int, x: Value, room: dict[Place, Dim]) -> Value:
        shape = [*(room[at, axis] for axis in self._axes(at)), *x.shape[len(self._axes(at)) :]]
        return ops.relabel(ops.pad(x, [(0, want - have) for want, have in zip(shape, x.shape)]), shape)

    def _fits(self, sizes: Sequence[Value], room: dict[Place, Dim]) -> Value:
        fits = ops.constant(True)
        for place, size in zip(self.floors, sizes):
            fits = fits & (size <= room[place])
        return fits

    def _written(self, at: int, buffer: Value, old: Value, new: Value) -> Value:
        """The buffer with as much of `new` in it as fits."""
        if not (axes := self._axes(at)):
            return new
        start: Dim = 0
        join = new.made_by(ops.concat)
        if join and axes == [join.attrs["axis"]] and join.inputs[0] is old:
            start, new = old.shape[axes[0]], ops.concat(join.inputs[1:], axes[0])
        new = ops.transpose(new, self._order(at, new))
        counts = [dims.minimum(size, room - start) for size, room in zip(new.shape[: len(axes)], buffer.shape)]
        part = ops.slice(new, [0] * new.rank, [*counts, *new.shape[len(axes) :]])
        part = ops.relabel(part, [*counts, *buffer.shape[len(axes) :]])
        return ops.scatter(buffer, [ops.positions(counts, axis) + start for axis in range(len(axes))], part)
