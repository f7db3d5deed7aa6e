"""Timing calls that may take a microsecond or a second."""

from __future__ import annotations

from collections.abc import Callable
from itertools import repeat
from time import perf_counter

_SHORTEST_BATCH = 2e-4  # seconds; reading the clock then adds under 0.1%
_FEWEST_SAMPLES = 3


def time_calls(call: Callable[[], object], seconds: float) -> list[float]:
    """Samples of the seconds that one call takes, collected for about `seconds` after a warm-up."""
    call()
    count = 1
    while _batch(call, count) * count < _SHORTEST_BATCH:
        count *= 2
    samples: list[float] = []
    end = perf_counter() + seconds
    while len(samples) < _FEWEST_SAMPLES or perf_counter() < end:
        samples.append(_batch(call, count))
    return samples


def _batch(call: Callable[[], object], count: int) -> float:
    start = perf_counter()
    for _ in repeat(None, count):
        call()
    return (perf_counter() - start) / count


def format_seconds(seconds: float) -> str:
    scale, unit = (1e6, "us") if seconds < 0.9995e-3 else (1e3, "ms") if seconds < 0.9995 else (1, "s")
    return f"{seconds * scale:.3g} {unit}" if seconds < 999 else f"{seconds:.0f} s"
