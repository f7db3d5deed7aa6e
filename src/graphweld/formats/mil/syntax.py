"""MIL's syntax tree, and finding the functions in a text."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

from lark import Lark, Token, Transformer

from graphweld.errors import Origin, UnsupportedError
from graphweld.formats import grammars


class Type(NamedTuple):
    """A tensor's type, or that of a container of tensors such as `state`. A scalar is a tensor of rank 0."""

    element: str
    shape: tuple[int | None, ...] = ()
    container: str | None = None


class Declaration(NamedTuple):
    type: Type
    name: str


class Variable(NamedTuple):
    name: str


class Literal(NamedTuple):
    type: Type
    data: Any  # a token, a Blob, or nested lists of tokens


class Blob(NamedTuple):
    arguments: dict[str, Any]


class Statement(NamedTuple):
    results: list[Declaration]
    operation: str
    arguments: dict[str, Any]  # each a Variable, a Literal or a list of those
    line: int


class Function(NamedTuple):
    parameters: list[Declaration]
    statements: list[Statement]
    results: list[Variable]
    line: int


class _Nodes(Transformer[Token, Any]):
    """A method for each rule of the grammar."""

    declarations = variables = items = list

    def function(self, parts: list[Any]) -> Function:
        keyword, _name, _opset, parameters, _attributes, *statements, results = parts
        return Function(parameters, statements, results, keyword.line)

    def declaration(self, parts: list[Any]) -> Declaration:
        return Declaration(parts[0], str(parts[1]))

    def statement(self, parts: list[Any]) -> Statement:
        results, operation, arguments, attributes = parts
        # Constants take their operands as attributes. `name` is only a label.
        operands = {key: value for key, value in (attributes or {}).items() if key != "name"}
        return Statement(results or [], str(operation), arguments | operands, operation.line)

    def arguments(self, parts: list[Any]) -> dict[str, Any]:
        return dict(zip(map(str, parts[::2]), parts[1::2]))

    def variable(self, parts: list[Any]) -> Variable:
        return Variable(str(parts[0]))

    def literal(self, parts: list[Any]) -> Literal:
        return Literal(*parts)

    def blob(self, parts: list[Any]) -> Blob:
        return Blob(parts[0])

    def tensor_type(self, parts: list[Any]) -> Type:
        element, *sizes = re.findall(r"\w{1,18}|\?", parts[0])[1:]
        return Type(element, tuple(int(size) if size.isdecimal() else None for size in sizes))

    def scalar_type(self, parts: list[Any]) -> Type:
        return Type(str(parts[0]))

    def container_type(self, parts: list[Any]) -> Type:
        return parts[1]._replace(container=str(parts[0]))


@functools.cache
def _parser() -> Lark:
    return grammars.load_grammar(__file__, _Nodes(), ["function"])


_FUNCTION = re.compile(r"\bfunc +(\w+) ?<\w+> ?\(")
_CONTROL_FLOW = re.compile(r"= ?(cond|while_loop) ?\(")  # their nested blocks are not in the grammar
_RESULTS = re.compile(r"\s*->\s*\([^()]*\);?")


def find_functions(text: str) -> dict[str, tuple[int, int]]:
    """Where each function starts and ends."""
    spans: dict[str, tuple[int, int]] = {}
    end = 0
    while match := _FUNCTION.search(text, end):
        end = grammars.end_of_braces(text, match.end())
        while end < len(text) and not _RESULTS.match(text, end):  # those braces were an attribute's
            end = grammars.end_of_braces(text, end)
        end = results.end() if (results := _RESULTS.match(text, end)) else end
        spans[grammars.distinct(match[1], spans)] = match.start(), end
    return spans


def parse_function(text: str, span: tuple[int, int], where: Origin) -> Function:
    if found := _CONTROL_FLOW.search(text, *span):
        place = where._replace(line=text.count("\n", 0, found.start()) + 1)
        remedy = "Convert a traced model, in which loops are unrolled and branches decided."
        raise UnsupportedError(f"{found[1]} is not supported", where=place, remedy=remedy)
    return grammars.parse(_parser(), "function", text, *span, where)
