"""Relay's syntax tree, and finding the functions in a text."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from lark import Lark, Token, Transformer, UnexpectedInput

from graphweld.errors import Origin, ReadError, UnsupportedError
from graphweld.formats import grammars
from graphweld.formats.printed_types import Printed
from graphweld.ir import DType
from graphweld.ir.types import DTYPES, as_dtype

Expression = Any  # one of the classes below, or a str
Type = Any  # Printed, a tuple of types, or None for what is not a tensor's type


class Variable(NamedTuple):
    name: str
    line: int


class Global(NamedTuple):
    name: str
    line: int


class Operator(NamedTuple):
    name: str
    line: int


class Number(NamedTuple):
    value: int | float
    dtype: DType


class Meta(NamedTuple):
    """A reference into the metadata that the printer left out: a constant or an attribute record."""

    kind: str
    id: str
    line: int


class Typed(NamedTuple):
    value: Expression
    type: Type
    line: int | None


class Projection(NamedTuple):
    value: Expression
    field: int


class Call(NamedTuple):
    callee: Expression
    operands: tuple[Expression, ...]
    attributes: dict[str, Expression]
    line: int


class Group(NamedTuple):
    items: tuple[Expression, ...]


class Binding(NamedTuple):
    name: str
    value: Expression
    line: int


class Block(NamedTuple):
    bindings: tuple[Binding, ...]
    result: Expression


class Parameter(NamedTuple):
    name: str
    type: Type
    line: int


class Function(NamedTuple):
    parameters: tuple[Parameter, ...]
    result: Type
    body: Block
    line: int
    attributes: dict[str, Expression]


class Conditional(NamedTuple):
    condition: Expression
    then: Block
    otherwise: Block
    line: int


def walk(root: Expression) -> Iterator[Expression]:
    """`root` and all that is inside it, in the order of the text. Attributes are not expressions."""
    pending = [root]
    while pending:
        yield (node := pending.pop())
        pending += [child for child in reversed(node) if isinstance(child, tuple)]


_DTYPES = {dtype.name: dtype for dtype in DTYPES}
_NUMBER = re.compile(r"(-?(?:inf|nan|[-+\d.e]+))(?:([fiuh])(\d*))?")
_SUFFIXES = {"f": "float", "h": "float", "i": "int", "u": "uint"}
_INFIX = {
    **{"+": "add", "-": "subtract", "*": "multiply", "/": "divide", "==": "equal", "!=": "not_equal"},
    **{"<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"},
}


def _dtype(name: str, line: int | None) -> DType:
    try:
        return as_dtype(name)
    except UnsupportedError as error:
        error.where = Origin(line=line)
        raise


class _Nodes(Transformer[Token, Any]):
    """A method for each rule of the grammar."""

    def function(self, parts: list[Any]) -> Function:
        keyword, header, result, body = parts
        attributes = {key: value for part in header if isinstance(part, dict) for key, value in part.items()}
        parameters = tuple(part for part in header if isinstance(part, Parameter))
        return Function(parameters, result, body, keyword.line, attributes)

    def parameters(self, parts: list[Any]) -> list[Any]:
        return parts

    def parameter(self, parts: list[Any]) -> Parameter:
        name, type, annotation = parts
        return Parameter(name[1:], _annotated(annotation) if type is None and annotation else type, name.line)

    def block(self, parts: list[Any]) -> Block:
        return Block(tuple(parts[:-1]), parts[-1])

    def binding(self, parts: list[Any]) -> Binding:
        return Binding(parts[0][1:], parts[1], parts[0].line)

    def let(self, parts: list[Any]) -> Binding:
        (name, type, line), value = parts
        return Binding(name, value if type is None else Typed(value, type, line), line)

    def variable(self, parts: list[Any]) -> Variable:
        return Variable(parts[0][1:], parts[0].line)

    def global_name(self, parts: list[Any]) -> Global:
        return Global(parts[0][1:], parts[0].line)

    def operator(self, parts: list[Any]) -> Operator:
        return Operator(str(parts[0]), parts[0].line)

    def number(self, parts: list[Any]) -> Number:
        digits, kind, bits = re.findall(_NUMBER, parts[0])[0]
        is_whole = digits.lstrip("-").isdigit() and kind not in ("f", "h")
        name = _SUFFIXES.get(kind, "int" if is_whole else "float") + (bits or ("16" if kind == "h" else "32"))
        return Number(int(digits) if is_whole else float(digits), _dtype(name, parts[0].line))

    def boolean(self, parts: list[Any]) -> Number:
        return Number(parts[0] == "True", _DTYPES["bool"])

    def string(self, parts: list[Any]) -> str:
        return parts[0][1:-1]

    def meta(self, parts: list[Any]) -> Meta:
        *_, kind, id = (word for word in re.findall(r"\w+", parts[0]) if word != "id")
        return Meta(kind, id, parts[0].line)

    def typed(self, parts: list[Any]) -> Expression:
        type = _annotated(parts[1])
        return parts[0] if type is None else Typed(parts[0], type, parts[1].line)

    def projection(self, parts: list[Any]) -> Projection:
        return Projection(parts[0], int(parts[1][1:]))

    def infix(self, parts: list[Any]) -> Call:
        left, sign, right = parts
        return Call(Operator(_INFIX[sign], sign.line), (left, right), {}, sign.line)

    def call(self, parts: list[Any]) -> Call | Number:
        match parts:
            case [Operator(name), _, Number(value)] if name in _DTYPES:  # as in int64(4)
                return Number(value, _DTYPES[name])
        callee, parenthesis, *arguments = parts
        attributes = {key: value for part in arguments if isinstance(part, dict) for key, value in part.items()}
        return Call(
            callee, tuple(part for part in arguments if not isinstance(part, dict)), attributes, parenthesis.line
        )

    def attribute(self, parts: list[Any]) -> dict[str, Expression]:
        return {str(parts[0]): parts[1]}

    def group(self, parts: list[Any]) -> Group:
        return Group(tuple(parts))

    def conditional(self, parts: list[Any]) -> Conditional:
        keyword, condition, then, otherwise = parts
        return Conditional(
            condition, then, otherwise if isinstance(otherwise, Block) else Block((), otherwise), keyword.line
        )

    def tensor_type(self, parts: list[Any]) -> Printed:
        sizes, _, dtype = parts[0].partition("(")[2].rpartition(")")
        numbers = (
            re.fullmatch(r"(?:int\d+\()?(\d{1,18})(?:i\d+|\))?", size.strip())
            for size in sizes.split(",")
            if size.strip()
        )
        return Printed(tuple(int(n[1]) if n else None for n in numbers), _dtype(dtype.strip(",] \n"), parts[0].line))

    def named_type(self, parts: list[Any]) -> Type:
        return Printed((), _DTYPES[parts[0]]) if parts[0] in _DTYPES else None

    def applied_type(self, parts: list[Any]) -> Type:
        return parts[1] if parts[0] == "Tuple" else None

    def function_type(self, parts: list[Any]) -> None:
        return None

    def types(self, parts: list[Any]) -> tuple[Type, ...]:
        return tuple(parts)


@functools.cache
def _parser() -> Lark:
    return grammars.load_grammar(__file__, _Nodes(), ["definition", "type"])


def _annotated(comment: Token) -> Type:
    text = re.sub(r"^(#|/\*|//) ty=| span=.*|\*/$", "", comment).strip()
    try:
        return None if text.startswith("fn") else _type(text)
    except (UnexpectedInput, UnsupportedError):
        problem, remedy = f"cannot read the type {text[:80]!r}", "Check whether the dump is cut off or edited here."
        raise ReadError(problem, where=Origin(line=comment.line), remedy=remedy) from None


@functools.lru_cache(maxsize=1024)
def _type(text: str) -> Type:
    return _parser().parse(text, start="type")


_DEFINITION = re.compile(r"\bdef +@([\w.-]+) ?[(\[]|\bfn ?\((?=\s*(%|\)\s*(->|\{)))")


class Module:
    """The functions in a text, by name. Each is parsed when it is first used, so an unused prelude costs nothing."""

    def __init__(self, text: str, where: Origin) -> None:
        self._text, self._where = text, where
        self._parsed: dict[str, Function] = {}
        self.spans: dict[str, tuple[int, int]] = {}
        end = 0
        while match := _DEFINITION.search(text, end):
            end = grammars.end_of_braces(text, match.start())
            self.spans[grammars.distinct(match[1] or "main", self.spans)] = match.start(), end

    def function(self, name: str) -> Function:
        if name not in self._parsed:
            self._parsed[name] = grammars.parse(_parser(), "definition", self._text, *self.spans[name], self._where)
        return self._parsed[name]

    def extent(self, name: str) -> tuple[int, int]:
        """From a function's end to where it is defined again, which in a log is the next module."""
        stem, end = name.partition("#")[0], self.spans[name][1]
        again = (start for other, (start, _) in self.spans.items() if other.partition("#")[0] == stem and start >= end)
        return end, min(again, default=len(self._text))
