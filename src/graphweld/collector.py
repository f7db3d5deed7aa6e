"""Keeping Python's cycle collector out of the way while graphs are built."""

from __future__ import annotations

import contextlib
import gc
import itertools
from collections.abc import Iterator

_ALLOCATIONS = 1_000_000  # between collections of the youngest objects
_blocks = itertools.count()
_SPARED_BLOCKS = 2  # a process's first load and its first compile


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """At its usual pace the collector walks a growing graph again and again, which takes a quarter of the time."""
    usual = gc.get_threshold()
    is_ours = 0 < usual[0] < _ALLOCATIONS  # not switched off, nor already slowed
    if is_ours:
        gc.set_threshold(_ALLOCATIONS, *usual[1:])
    try:
        yield
    finally:
        if is_ours:
            _spare_young()
            gc.set_threshold(*usual)


def _spare_young() -> None:
    """Saves a process's first answer the walk over its graphs. Their garbage waits for a full collection."""
    if next(_blocks) < _SPARED_BLOCKS and not gc.get_freeze_count():
        gc.freeze()
        gc.unfreeze()
