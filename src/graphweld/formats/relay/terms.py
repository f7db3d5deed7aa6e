"""Relay text under construction. Terms refer to each other, and only those that a result needs are printed."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphweld.formats.relay.metadata import section
from graphweld.ir import Array, TensorType

Type = TensorType | tuple[TensorType, ...]


@dataclass(frozen=True, eq=False)
class Term:
    """`parts` are text, terms, blocks and arrays. A term that no block holds is printed where it is used."""

    parts: tuple[Any, ...]
    type: Any = None
    operator: str | None = None
    operands: tuple[Term, ...] = ()


@dataclass(eq=False)
class Block:
    terms: list[Term] = field(default_factory=list)
    result: Term = Term(("()",))


def listed(items: Iterable[Any]) -> list[Any]:
    """The items with commas between them."""
    return [part for item in items for part in (", ", item)][1:]


def tuple_of(terms: Sequence[Term]) -> Term:
    return Term(("(", *listed(terms), ",)" if len(terms) == 1 else ")"), tuple(term.type for term in terms))


def type_text(type: Type) -> str:
    if isinstance(type, tuple):
        return f"({', '.join(map(type_text, type))}{',' * (len(type) == 1)})"
    sizes = ", ".join(str(size) if isinstance(size, int) else "?" for size in type.shape)
    return f"Tensor[({sizes}), {type.dtype}]" if type.rank else type.dtype.name


def parameters_text(parameters: Iterable[Term], *attributes: str) -> str:
    return ", ".join([*(f"{term.parts[0]}: {type_text(term.type)}" for term in parameters), *attributes])


def attribute_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(attribute_text, value))}]"
    return f'"{value}"' if isinstance(value, str) else f"{value!r}f" if isinstance(value, float) else str(value)


class Printer:
    """Numbers the terms and the arrays in the order in which they are printed."""

    def __init__(self, main: Block) -> None:
        self._main = main
        self._live: set[Term] = set()
        self._names: dict[Term, str] = {}
        self._numbers = itertools.count()
        self._arrays: dict[tuple[Any, ...], tuple[int, Array]] = {}
        pending = [main.result]
        while pending:
            if (term := pending.pop()) not in self._live:
                self._live.add(term)
                inner = (part.result if isinstance(part, Block) else part for part in term.parts)
                pending += [part for part in inner if isinstance(part, Term)]

    def module(self, header: str) -> str:
        text = f'#[version = "0.0.5"]\n{header} {"".join(self._block(self._main, ""))}\n'
        arrays = [array for _, array in self._arrays.values()]
        return f"{text}\n#[metadata]\n{section(arrays)}\n" if arrays else text

    def _block(self, block: Block, outer: str) -> Iterator[str]:
        indent = f"{outer}  "
        yield "{\n"
        for term in block.terms:
            if term in self._live and term is not block.result:
                text = self._definition(term, indent)
                self._names[term] = f"%{next(self._numbers)}"
                yield f"{indent}{self._names[term]} = {text};\n"
        yield f"{indent}{self._part(block.result, indent)}\n{outer}}}"

    def _definition(self, term: Term, indent: str) -> str:
        text = "".join(self._part(part, indent) for part in term.parts)
        return f"{text} /* ty={type_text(term.type)} */" if term.operator else text

    def _part(self, part: Any, indent: str) -> str:
        if isinstance(part, str):
            return part
        if isinstance(part, Term):
            return self._names.get(part) or self._definition(part, indent)
        if isinstance(part, Block):
            return "".join(self._block(part, indent))
        number, _ = self._arrays.setdefault((part.dtype, part.shape, part.tobytes()), (len(self._arrays), part))
        return f"meta[relay.Constant][{number}] /* ty={type_text(TensorType(part.shape, part.dtype))} */"
