"""Dividing a kernel's work into tasks. The division depends on the work alone, never on the number of threads."""

from __future__ import annotations

import math
from dataclasses import dataclass

from graphweld.ir import Dim, Expr, dims

_TASK_NANOSECONDS = 4000  # several times what it costs to hand a task to another core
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
        return task * self.items // self.tasks, (task + 1) * self.items // self.tasks


def split(items: Dim, nanoseconds_each: Dim | float) -> Split:
    """As many tasks as are worth their overhead, given a rough cost for one item."""
    if isinstance(nanoseconds_each, Expr):
        fewest_items = dims.ceil_div(_TASK_NANOSECONDS, dims.maximum(nanoseconds_each, 1))
    elif nanoseconds_each > 0:
        fewest_items = math.ceil(_TASK_NANOSECONDS / nanoseconds_each)
    else:
        return Split(items, 1)
    return Split(items, dims.maximum(dims.minimum(items // fewest_items, _MOST_TASKS), 1))
