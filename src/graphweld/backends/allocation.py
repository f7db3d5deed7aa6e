"""Offline storage allocation: offsets for blocks of known size and lifetime, so that no two overlap while both live."""

from __future__ import annotations

import heapq
import itertools
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

# The edges of disjoint stretches of memory, in order: start, stop, start, stop...
_Stretches: TypeAlias = list[int]

_MOST_SEARCHED = 64  # edges; searching more for every block would take quadratic time


def first_fit(blocks: Sequence[tuple[int, range]]) -> list[int]:
    """Gives each (size, lifetime) in turn the lowest offset that is free. This packs best with the largest first.

    A block that lives beside very many scattered others takes the place of one that has ended, or else goes on top.

    >>> first_fit([(4, range(0, 2)), (4, range(1, 3)), (2, range(2, 4)), (1, range(2, 3))])
    [0, 4, 0, 2]
    """
    # Two lifetimes overlap if one holds the other's start. A segment tree over time answers both questions.
    leaves = max((life.stop for _, life in blocks), default=0)
    height = max((len(life) for _, life in blocks), default=0).bit_length()  # no higher node fits in a lifetime
    spanning: dict[int, _Stretches] = defaultdict(list)  # the blocks that live through all of a node's times
    starting: dict[int, _Stretches] = defaultdict(list)  # the blocks that start at one of them
    ends: list[tuple[int, int]] = []  # a heap of (time, offset)
    offsets = []
    for size, life in blocks:
        cover = [*_cover(leaves + life.start, leaves + life.stop)]
        path = [(leaves + life.start) >> up for up in range(height)]
        taken = [*filter(None, [*map(spanning.get, path), *map(starting.get, cover)])]
        if sum(map(len, taken)) <= _MOST_SEARCHED:
            offset = _first_gap(taken, size)
        else:
            vacated = (at for at in _pop_until(ends, life.start) if _is_free(taken, at, at + size))
            offset = next(vacated, max(edges[-1] for edges in taken))
        if size:
            for edges in (*map(spanning.__getitem__, cover), *map(starting.__getitem__, path)):
                _take(edges, offset, offset + size)
        heapq.heappush(ends, (life.stop, offset))
        offsets.append(offset)
    return offsets


def _cover(low: int, high: int) -> Iterator[int]:
    """The fewest nodes that hold just the leaves from `low` up to `high`. Node n has the children 2n and 2n + 1."""
    while low < high:
        if low % 2:
            yield low
        if high % 2:
            yield high - 1
        low, high = (low + 1) // 2, high // 2


def _pop_until(ends: list[tuple[int, int]], time: int) -> Iterator[int]:
    while ends and ends[0][0] <= time:
        yield heapq.heappop(ends)[1]


def _first_gap(taken: Sequence[_Stretches], size: int) -> int:
    offset, edges = 0, itertools.chain(*taken)
    for start, stop in sorted(zip(edges, edges)):
        if start - offset >= size:
            break
        offset = max(offset, stop)
    return offset


def _is_free(taken: Sequence[_Stretches], start: int, stop: int) -> bool:
    return all((at := bisect_right(edges, start)) % 2 == 0 and at >= bisect_left(edges, stop) for edges in taken)


def _take(edges: _Stretches, start: int, stop: int) -> None:
    """Adds a stretch, merged with those that it touches."""
    low, high = bisect_left(edges, start), bisect_right(edges, stop)
    edges[low:high] = [start, stop][low % 2 : 2 - high % 2]
