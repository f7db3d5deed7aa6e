"""A stable sort of integer keys, each with the place it came from, and the keys that order any type."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.kernels.vector_math.floats import bits, is_nan
from graphweld.backends.cpu.loops import Pointer, Reg
from graphweld.ir import Dim, DType, dims
from graphweld.ir.types import FLOATS, I32, I64, UNSIGNED, extremes

_RADIX = 256  # a digit is a byte
_RANKED_VECTORS = 12  # up to here, comparing all pairs beats the radix sort's fixed cost


def key_type(dtype: DType) -> DType:
    return I64 if dtype.itemsize == 8 else I32


def sort_key(x: Reg, descending: bool) -> Reg:
    """A signed integer that orders as `x` does. The two zeros are equal, and so are all NaNs, above infinity."""
    dtype = key_type(x.dtype)
    lowest, highest = extremes(dtype)
    if x.dtype in FLOATS:
        pattern = bits(x + 0.0)
        key = k.select(is_nan(x), highest - 1, pattern ^ ((pattern >> (8 * dtype.itemsize - 1)) & highest))
    elif x.dtype in UNSIGNED and x.dtype.itemsize == dtype.itemsize:
        key = k.bitcast(x, dtype) ^ lowest
    else:
        key = k.convert(x, dtype)
    return ~key if descending else key


@dataclass(frozen=True)
class Entries:
    """Keys and places. Each array has two halves of `room` entries, a multiple of `lanes`; a sort uses both."""

    keys: Pointer
    places: Pointer
    room: Dim
    lanes: int

    @staticmethod
    def bytes_for(dtype: DType, room: Dim) -> Dim:
        return 2 * room * (dtype.itemsize + I64.itemsize)

    @classmethod
    def at(cls, memory: Pointer, dtype: DType, room: Dim, lanes: int) -> Entries:
        places = memory.view(I64)
        return cls((places + 2 * room).view(dtype), places, room, lanes)

    def move(self, source: Dim, target: Dim) -> None:
        self.keys[target], self.places[target] = self.keys[source], self.places[source]

    def sort(self, count: Dim) -> Dim:
        """Sorts the first `count` entries, and returns where they now start."""
        return k.as_index(k.call(_sort(self.keys.dtype, self.lanes), self.keys, self.places, self.room, count))


@functools.cache
def _sort(dtype: DType, lanes: int) -> k.Function:
    @k.function(f"sort_{dtype}", [dtype], [I64], k.INDEX, k.INDEX, returns=I64)
    def sort(keys: Pointer, places: Pointer, room: Dim, count: Dim) -> Reg:
        entries = Entries(keys, places, room, lanes)
        with k.when(k.holds(_RANKED_VECTORS * lanes - count)):
            _rank_sort(entries, count)
            k.finish(room)
        return _radix_sort(entries, count)

    return sort


def _rank_sort(entries: Entries, count: Dim) -> None:
    """Moves each entry to the second half, behind as many others as should precede it. No branch depends on a key."""
    keys, lanes = entries.keys, entries.lanes
    ranks = k.stack(keys.dtype, lanes)
    for vector in k.loop(dims.ceil_div(count, lanes)):
        first = vector * lanes
        stop = dims.minimum(first + lanes, count)
        own, rank = keys[first + k.lane(lanes)], k.Var(k.literal(0, keys.dtype, lanes))
        for other in k.loop(first):
            rank.value += k.convert(keys[other] <= own, keys.dtype)
        for other in k.loop(stop - first):
            key, is_earlier = keys[first + other], k.as_reg(other, I32) < k.as_reg(k.lane(lanes), I32)
            rank.value += k.convert((key < own) | (is_earlier & k.equal(key, own)), keys.dtype)
        for other in k.loop(stop, count):
            rank.value += k.convert(keys[other] < own, keys.dtype)
        ranks[k.lane(lanes)] = rank.value
        for at in k.loop(stop - first):
            entries.move(first + at, entries.room + k.as_index(ranks[at]))


def _radix_sort(entries: Entries, count: Dim) -> Reg:
    """Moves the entries from half to half, by one digit after another from the least significant."""
    keys, digits = entries.keys, entries.keys.dtype.itemsize
    counters = k.stack(I64, digits * _RADIX)

    def counter(key: Reg, digit: Dim) -> Dim:
        unsigned = key ^ extremes(key.dtype)[0]
        return digit * _RADIX + k.as_index((unsigned >> k.as_reg(8 * digit, key.dtype)) & (_RADIX - 1))

    for vector in k.loop(digits * _RADIX // entries.lanes):
        counters[vector * entries.lanes + k.lane(entries.lanes)] = 0
    for at in k.loop(count):
        key = keys[at]
        for position in range(digits):
            counters[counter(key, position)] += 1

    half = k.Var(0)
    for digit in k.loop(digits):
        source = k.as_index(half.value)
        with k.when(counters[counter(keys[source], digit)] < count):  # unless all the keys share this digit
            half.value = entries.room - source
            start = k.Var(half.value)
            for bucket in k.loop(digit * _RADIX, (digit + 1) * _RADIX):
                counters[bucket], start.value = start.value, start.value + counters[bucket]
            for at in k.loop(source, source + count):
                bucket = counter(keys[at], digit)
                target = counters[bucket]
                counters[bucket] = target + 1
                entries.move(at, k.as_index(target))
    return half.value
