"""What a kernel generator hands to the launcher."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from graphweld.backends.cpu.loops import ADDRESS, INDEX, Pointer
from graphweld.ir import Dim
from graphweld.ir.types import I64, U8

KERNEL_PARAMETERS = ([ADDRESS], INDEX, [U8], [I64])  # operands, task, this thread's scratch, frame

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
