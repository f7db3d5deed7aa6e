"""What a kernel generator hands to the launcher."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from graphweld.backends.cpu.loops import Pointer
from graphweld.ir import Dim

# For generators whose arguments follow the shapes, of which a long-lived process may meet any number.
remembered = functools.lru_cache(maxsize=256)


@dataclass(frozen=True)
class Routine:
    """Work split into tasks that may run at once. The split never depends on the number of threads.

    `body(operands, task, scratch, frame)` emits one task. It may use the graph's symbols freely.
    """

    body: Callable[[Sequence[Pointer], Dim, Pointer, Pointer], None]
    tasks: Dim = 1
    scratch_bytes: Dim = 0
