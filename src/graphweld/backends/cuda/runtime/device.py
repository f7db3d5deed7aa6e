"""What the runner needs of a GPU, or of Triton's interpreter in its place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import torch

from graphweld.backends.cuda.image import Kernel
from graphweld.backends.cuda.runtime.arrays import DeviceMemory

Replay = Callable[[Sequence[int]], None]  # starts the launches, given the value of each base


class Call(NamedTuple):
    """A launch whose sizes are known."""

    kernel: Kernel
    programs: int
    arguments: Sequence[tuple[int, int]]  # a base, and the offset from it


class Device(Protocol):
    memory: DeviceMemory

    def record(self, calls: Sequence[Call]) -> Replay: ...

    def turn(self, held: Iterable[torch.Tensor | None]) -> AbstractContextManager[None]:
        """Orders a model's call after its last one, which used the same memory."""

    def wait(self) -> None:
        """Until the work on the current stream is done."""

    def nanoseconds(self, action: Callable[[], None]) -> int:
        """How long the device takes for what the action starts."""
