"""The best few of each row, in order. A short row is sorted whole; a long one is first sifted for candidates."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.kernels.routine import Routine
from graphweld.backends.cpu.kernels.sorting import Entries, key_type, sort_key
from graphweld.backends.cpu.kernels.tasks import split
from graphweld.backends.cpu.loops import Pointer, Reg
from graphweld.backends.cpu.machine import Machine
from graphweld.ir import Dim, TensorType, dims
from graphweld.ir.types import I64, extremes

_SORT_NANOSECONDS = 6  # for each entry
_SIFTED_PER_NANOSECOND = 4

KeyAt = Callable[[Dim], Reg]


def top_k(machine: Machine, x: TensorType, *, k: Dim, largest: bool) -> Routine:
    return _top(machine, x, k, largest)


def _top(machine: Machine, x: TensorType, wanted: Dim, largest: bool) -> Routine:
    size, dtype = x.shape[-1], key_type(x.dtype)
    lanes = machine.lanes(dtype)
    # With twice as many groups as are wanted, about 1.4 times as many candidates pass the first limit.
    groups = (dims.ceil_div(2 * wanted, lanes) + 1) * lanes
    is_long = dims.minimum(size // (2 * groups), 1)
    room = dims.minimum(2 * groups, dims.ceil_div(size, lanes) * lanes)
    rows = split(
        dims.product(x.shape[:-1]) * dims.minimum(wanted, 1),
        room * _SORT_NANOSECONDS + size // _SIFTED_PER_NANOSECOND,
    )

    def body(operands: Sequence[Pointer], task: Dim, scratch: Pointer, frame: Pointer) -> None:
        source, values, places = operands
        entries = Entries.at(scratch, dtype, room, lanes)

        def rank(row: Pointer) -> Dim:
            def key_at(at: Dim) -> Reg:
                return sort_key(row[at], descending=largest)

            count = k.Var(size)
            for _ in k.loop(is_long):
                count.value = _sift(entries, key_at, size, wanted, _limit(entries, key_at, size, wanted, groups))
            for at in k.loop(size * (1 - is_long)):
                entries.keys[at], entries.places[at] = key_at(at), at
            return entries.sort(k.as_index(count.value))

        for row in k.loop(*rows.range(task)):
            best = rank(source + row * size)
            for at in k.loop(wanted):
                place = entries.places[best + at]
                values[row * wanted + at], places[row * wanted + at] = source[row * size + k.as_index(place)], place

    return Routine(body, rows.tasks, Entries.bytes_for(dtype, room))


def _limit(entries: Entries, key_at: KeyAt, size: Dim, wanted: Dim, groups: Dim) -> Reg:
    """A key that at least `wanted` of the row's do not exceed, found among the least keys of interleaved groups."""
    least, lanes = entries.keys, entries.lanes
    for vector in k.loop(groups // lanes):
        least[vector * lanes + k.lane(lanes)] = extremes(least.dtype)[1]
    for member in k.loop(size // groups):
        for vector in k.loop(groups // lanes):
            group = vector * lanes + k.lane(lanes)
            least[group] = k.minimum(least[group], key_at(member * groups + group))
    return least[entries.sort(groups) + wanted - 1]


def _sift(entries: Entries, key_at: KeyAt, size: Dim, wanted: Dim, first_limit: Reg) -> Reg:
    """Collects the keys within the limit, equal ones in their order, and returns how many there are."""
    keys, lanes = entries.keys, entries.lanes
    count, limit = k.Var(0), k.Var(first_limit)
    for vector in k.loop(dims.ceil_div(size, lanes)):
        first = vector * lanes
        with k.when(k.any_lane(key_at(dims.minimum(first, size - lanes) + k.lane(lanes)) <= limit.value)):
            for at in k.loop(first, dims.minimum(first + lanes, size)):
                key, end = key_at(at), k.as_index(count.value)
                keys[end], entries.places[end] = key, at
                count.value += k.convert(key <= limit.value, I64)
            with k.when(count.value > entries.room - lanes):
                # Full: keep the best. From here on, a key that only equals the last of them comes too late.
                best = entries.sort(k.as_index(count.value))
                for at in k.loop(wanted):
                    entries.move(best + at, at)
                count.value, limit.value = wanted, k.maximum(keys[wanted - 1], extremes(keys.dtype)[0] + 1) - 1
    return count.value
