"""Loops by whole vectors, and algorithms across the lanes of vectors, made of shuffles. Widths are powers of two."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from graphweld.backends.cpu.loops.structure import lane, loop
from graphweld.backends.cpu.loops.values import Reg, compute, first_lanes, shuffle
from graphweld.ir import Dim, dims
from graphweld.ir.types import BOOL


def vector_steps(start: Dim, stop: Dim, extent: Dim, lanes: int, cheap_masks: bool) -> Iterator[tuple[Dim, Reg | None]]:
    """Loops over the vectors `start` to `stop` of an axis. Yields each one's index and, if it may be partial, mask.

    Unless masks are cheap, the whole vectors get a loop of their own.
    """
    whole = extent // lanes
    if extent % lanes != 0 and not cheap_masks:
        for step in loop(start, dims.minimum(stop, whole), below=whole):
            yield step * lanes + lane(lanes), None
        start = dims.maximum(start, whole)
    for step in loop(start, stop, below=dims.ceil_div(extent, lanes)):
        yield step * lanes + lane(lanes), None if extent % lanes == 0 else first_lanes(extent - step * lanes, lanes)


def extract(x: Reg, at: int) -> Reg:
    return x if x.lanes == 1 else shuffle(x, x, [at])


def any_lane(mask: Reg) -> Reg:
    return mask if mask.lanes == 1 else compute("any", BOOL, 1, [mask])


def reduce_lanes(x: Reg, combine: Callable[[Reg, Reg], Reg]) -> Reg:
    """All of a vector's lanes combined into a scalar."""
    while x.lanes > 1:
        half = x.lanes // 2
        x = combine(shuffle(x, x, range(half)), shuffle(x, x, range(half, x.lanes)))
    return x


def sum_each(vectors: Sequence[Reg]) -> Reg:
    """A vector whose lane i is the sum of `vectors[i]`. Reducing them together shares the shuffles."""
    count, run = len(vectors), vectors[0].lanes  # each sum is still spread over `run` adjacent lanes
    assert count <= run
    while run > 1:
        width, half = vectors[0].lanes * min(len(vectors), 2), run // 2
        low = [at for at in range(width) if at % run < half]
        pairs = zip(vectors[::2], vectors[1::2] or vectors)
        vectors, run = [shuffle(a, b, low) + shuffle(a, b, [at + half for at in low]) for a, b in pairs], half
    return vectors[0]


def transpose(rows: Sequence[Reg]) -> list[Reg]:
    """The columns of a square of vectors."""
    size, result = len(rows), list(rows)
    span = 1
    while span < size:
        # Swap the off-diagonal span x span blocks of every 2*span square.
        low = [at + size - span if at & span else at for at in range(size)]
        high = [at + size if at & span else at + span for at in range(size)]
        for at in range(size):
            if not at & span:
                a, b = result[at], result[at + span]
                result[at], result[at + span] = shuffle(a, b, low), shuffle(a, b, high)
        span *= 2
    return result


def interleave(vectors: Sequence[Reg]) -> list[Reg]:
    """The first lane of each of up to four vectors, then the second of each, and so on, cut into as many vectors."""
    count, lanes = len(vectors), vectors[0].lanes
    low, high = (shuffle(vectors[at % count], vectors[(at + 1) % count], range(2 * lanes)) for at in (0, 2))
    picks = [member * lanes + lane for lane in range(lanes) for member in range(count)]
    return [shuffle(low, high, picks[start : start + lanes]) for start in range(0, count * lanes, lanes)]
