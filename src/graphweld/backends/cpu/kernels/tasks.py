"""Dividing a kernel's work into tasks. The division depends on the work alone, never on the number of threads."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.schedule.tiles import Blocks
from graphweld.ir import Dim, Expr, dims

TASK_NANOSECONDS = 4000  # several times what it costs to hand a task to another core
_MOST_TASKS = 256  # enough to balance the load on any common machine


@dataclass(frozen=True)
class Split:
    """`items` shared among `tasks`, whose lengths differ by at most one. There is always at least one task."""

    items: Dim
    tasks: Dim

    def range(self, task: Dim) -> tuple[Dim, Dim]:
        """The task's first item, and the one after its last."""
        if self.tasks == 1:
            return 0, self.items
        if self.tasks == self.items:
            return task, task + 1
        return task * self.items // self.tasks, (task + 1) * self.items // self.tasks


def split(items: Dim, nanoseconds_each: Dim | float) -> Split:
    """As many tasks as are worth their overhead, given a rough cost for one item."""
    if isinstance(nanoseconds_each, Expr):
        fewest_items = dims.ceil_div(TASK_NANOSECONDS, dims.maximum(nanoseconds_each, 1))
    elif nanoseconds_each > 0:
        fewest_items = math.ceil(TASK_NANOSECONDS / nanoseconds_each)
    else:
        return Split(items, 1)
    tasks = dims.minimum(items // fewest_items, _MOST_TASKS)
    tasks -= tasks % 2 * dims.minimum(fewest_items - 1, 1)  # tasks of several items should share out evenly
    return Split(items, dims.maximum(tasks, 1))


def share(start: Dim, stop: Dim, count: Dim, inner: Dim) -> Iterator[tuple[Dim, Dim, Dim]]:
    """Loops over the outer axis of the items `start` to `stop` of a `count` by `inner` grid.

    Yields each step's number, and the range of the inner items that are left to it.
    """
    is_whole = (start, stop) == (0, count * inner)
    for step in k.loop(*((0, count) if is_whole else (start // inner, dims.ceil_div(stop, inner))), below=count):
        if is_whole or inner == 1:
            yield step, 0, inner
        else:
            first, last = dims.maximum(start - step * inner, 0), dims.minimum(stop - step * inner, inner)
            yield step, k.as_index(k.index(first)), k.as_index(k.index(last))


def rows_of(blocks: Blocks, block: Dim) -> tuple[Dim, Dim]:
    """A block's first row and its count of rows, worked out once."""
    start = blocks.start(block)
    return k.as_index(k.index(start)), k.as_index(k.index(blocks.stop(block) - start), high=blocks.most)
