"""What the schedule knows about a GPU."""

from __future__ import annotations

from typing import NamedTuple

OLDEST = 80  # the first with tensor cores for bfloat16, and a maximum that keeps NaNs
USUAL = 90  # what is assumed where there is no GPU to ask


class Architecture(NamedTuple):
    """The figures are those of a family's common card, so that results depend on the architecture alone."""

    number: int  # the compute capability, times ten
    processors: int = 64
    shared_bytes: int = 99 << 10  # that one block may use


_LARGE = {
    80: Architecture(80, 108, 163 << 10),
    90: Architecture(90, 132, 227 << 10),
    100: Architecture(100, 148, 227 << 10),
}


def find_architecture(number: int) -> Architecture:
    return _LARGE.get(number, Architecture(number))
