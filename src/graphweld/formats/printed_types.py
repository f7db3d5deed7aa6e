"""Tensor types as a source prints them, in which some sizes may be unknown."""

from __future__ import annotations

import re
from dataclasses import dataclass

from graphweld.errors import ReadError
from graphweld.formats.reading import note
from graphweld.ir import DType, Shape, TensorType, symbol


@dataclass(frozen=True)
class Printed:
    shape: tuple[int | None, ...]
    dtype: DType

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if size is None else str(size) for size in self.shape)}]"

    def with_symbols(self, name: str) -> Shape:
        """The shape, with a symbol such as `audio_1` for each unknown size of the input `name`."""
        stem = re.sub(r"\W", "_", name)
        return tuple(symbol(f"{stem}_{axis}") if size is None else size for axis, size in enumerate(self.shape))

    def check(self, found: TensorType) -> None:
        """Refuses an inferred type that contradicts this one."""
        sizes = zip(self.shape, found.shape)
        differs = any(a is not None and isinstance(b, int) and a != b for a, b in sizes)
        if differs or (len(self.shape), self.dtype) != (found.rank, found.dtype):
            raise contradiction(self, found)


def contradiction(printed: object, found: object) -> ReadError:
    return ReadError(
        f"the printed type is {printed}, but the value is {found}",
        remedy="Check this line and its operands for edits, and any shapes or attributes that you gave.",
    )


def note_if_rounded(number: float) -> None:
    """C++ prints six digits, so a number that needs just six has probably lost some."""
    if isinstance(number, float) and float(f"{number:.5g}") != number == float(f"{number:.6g}"):
        note("the source prints some numbers to six digits, and they are taken as printed")
