"""The types of the code form: `f32[s0, 10][10, 1]cuda:0` for a tensor, and `Sym(s0)` for a size."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from graphweld.formats.aten import Tensor
from graphweld.formats.aten.scalars import ABBREVIATED_DTYPES, element_type
from graphweld.formats.printed_types import Printed, contradiction
from graphweld.ir import Dim, DType, TensorType, symbol


class Annotation(NamedTuple):
    """Each size is as printed: a number, a name or an expression."""

    sizes: tuple[str, ...]
    dtype: DType
    strides: tuple[int, ...] | None

    @property
    def printed(self) -> Printed:
        return Printed(tuple(int(size) if size.isdecimal() else None for size in self.sizes), self.dtype)

    def shape(self, name: str, known: Mapping[str, Dim]) -> tuple[Dim, ...]:
        """The shape of the input `name`, in which the source's symbols are variable unless they are `known`."""
        unnamed = self.printed.with_symbols(name)
        return tuple(
            known.get(size, symbol(size)) if size.isidentifier() else other for size, other in zip(self.sizes, unnamed)
        )


@functools.lru_cache(1024)
def annotation(text: str | None) -> Annotation | None:
    match = re.match(r"((?:[fiucb]|bf)\d\w*|torch\.[a-z]\w+)\[([^\]]*)\](?:\[([\d, ]+)\])?", text or "")
    if match is None:
        return None
    sizes = tuple(size.strip() for size in re.findall(r"(?:[^,(]|\([^)]*\))+", match[2]))
    strides = tuple(map(int, re.findall(r"\d{1,18}", match[3] or "")))
    dtype = ABBREVIATED_DTYPES.get(match[1]) or element_type(match[1])
    return Annotation(sizes, dtype, strides if len(strides) == len(sizes) else None)


def size_name(text: str | None) -> str | None:
    match = re.fullmatch(r"Sym\((.+)\)", text or "")
    return match[1] if match else None


def check(text: str | None, value: Any, *, is_mapped: bool = False) -> None:
    """Refuses a value that contradicts its printed type, and adopts the printed strides.

    Where the graph `is_mapped` over the elements of tensors, a printed scalar stands for them all.
    """
    if (found := annotation(text)) and value is not None:
        if not isinstance(value, Tensor):
            raise contradiction(found.printed, value)
        found.printed.check(TensorType((), value.dtype) if is_mapped and not found.sizes else value.type)
        if found.strides and not value.is_view:
            value.strides = found.strides
