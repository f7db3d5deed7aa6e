"""Finding the graphs in a text, and parsing their lines. Arguments go through Python's `ast`, and are never run."""

from __future__ import annotations

import ast
import math
import re
import warnings
from typing import Any, NamedTuple

from graphweld.errors import Origin, ReadError


class Use:
    """A mention of an earlier node."""

    def __init__(self, name: str) -> None:
        self.name = name


class Node(NamedTuple):
    name: str
    opcode: str
    target: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    line: int


class Listing(NamedTuple):
    """One graph's lines, each with its number. `title` is the text just above them."""

    title: str
    lines: list[tuple[int, str]]


_NODE = re.compile(r"%(\w+) ?:.*?\[#?(?:num_)?users=\d+\] = (\w+)\[target=(.*?)\](?:\((args = .*|default=.*)\))?$")
_START = re.compile(r"%\w+ ?:[^%]*\[#?(num_)?users=")
_RETURN = re.compile(r"return\b ?")
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NOT_PYTHON = re.compile(rf"{_STRING}|%(\w+)|(?<![\w.])((?:cuda|cpu|mps|xpu|meta)(?::\d+)?)(?=[,)}}\]])")
_BRACKET = re.compile(rf"{_STRING}|[\[\](){{}}]")
_NODE_MARK = "_node_"
_WORDS = {"inf": math.inf, "nan": math.nan, "Ellipsis": ...}


def listings(text: str) -> list[Listing]:
    """Each graph runs from its first node to its `return`, or else to the end of the text."""
    lines = [re.sub(r"^\s*-+> ", "", line).strip() for line in text.split("\n")]  # an error may point at a node
    found: list[Listing] = []
    is_open = False
    for number, line in enumerate(lines, 1):
        if not is_open and _START.match(line):
            is_open = True
            found.append(Listing(" ".join(lines[max(number - 4, 0) : number - 1]), []))
        if is_open and line and not line.startswith("#"):
            found[-1].lines.append((number, line))
            is_open = not _RETURN.match(line)
    return found


def parse(listing: Listing, where: Origin) -> list[Node]:
    """The nodes, of which the last is the output."""
    statements: list[tuple[int, str]] = []
    for number, line in listing.lines:
        if statements and not (_START.match(line) or _RETURN.match(line)) and _closing(statements[-1][1]) is None:
            statements[-1] = statements[-1][0], f"{statements[-1][1]} {line}"  # the line was wrapped
        else:
            statements.append((number, line))
    *body, (last_line, last) = statements
    if not _RETURN.match(last) or _closing(last) is None:
        remedy = "Copy all of it, down to the end of its `return` line."
        raise ReadError("the dump is cut off", where=where._replace(line=listing.lines[-1][0]), remedy=remedy)
    nodes = []
    for number, line in (*body, (last_line, last)):
        try:
            nodes.append(_output(line, number) if line is last else _node(line, number))
        except (SyntaxError, ValueError, TypeError, MemoryError) as error:
            problem = f"cannot read {line[:60]!r}: {getattr(error, 'msg', error)}"
            remedy = "Check this line for text that was lost or added in copying."
            raise ReadError(problem, where=where._replace(line=number), remedy=remedy) from None
    return nodes


def _closing(line: str, *, first: bool = False) -> int | None:
    """Where the line's brackets close: the first group's, or all. None if they stay open."""
    depth = 0
    for match in _BRACKET.finditer(line):
        depth += (match[0] in "([{") - (match[0] in ")]}")
        if first and not depth:
            return match.end()
    return None if depth > 0 else len(line)


def _node(line: str, number: int) -> Node:
    match = _NODE.match(line)
    if match is None:
        raise ValueError("it is not a node")
    name, opcode, target, arguments = match.groups()
    if opcode == "placeholder" or arguments is None:
        return Node(name, opcode, target, (), {}, number)
    if "_assert" in target:  # its message is free text, without quotes
        arguments = re.sub(r"^(args = \(%\w+), (?!\[|None)(.*)(\), kwargs = \{\})$", _quote_message, arguments)
    match _expression(f"call({arguments})"):
        case ast.Call(keywords=[ast.keyword("args", ast.Tuple() as args), ast.keyword("kwargs", ast.Dict() as kwargs)]):
            return Node(name, opcode, target, _literal(args), _literal(kwargs), number)
    raise ValueError("it has no args and kwargs")


def _quote_message(match: re.Match[str]) -> str:
    return f"{match[1]}, {match[2].replace(':', ';')!r}{match[3]}"


def _output(line: str, number: int) -> Node:
    """The result is printed without `%`, and other text may be glued to its end."""
    rest = _RETURN.sub("", line, count=1)
    word = re.match(r"%?\w+", rest)
    source = word[0] if word else rest[: _closing(rest, first=True)]
    return Node("output", "output", "output", (_literal(_expression(source), names_are_uses=True),), {}, number)


def _expression(source: str) -> ast.expr:
    def as_python(match: re.Match[str]) -> str:
        return _NODE_MARK + match[1] if match[1] else repr(match[2]) if match[2] else match[0]

    source = re.sub(r"(?<=[{ ])(\w+):(?= )", r"'\1':", source) if "kwargs = {" in source else source
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(_NOT_PYTHON.sub(as_python, source), mode="eval").body


def _literal(tree: ast.expr | None, *, names_are_uses: bool = False) -> Any:
    def of(part: ast.expr | None) -> Any:
        return _literal(part, names_are_uses=names_are_uses)

    match tree:
        case ast.Constant(value):
            return value
        case ast.Name(name) if name.startswith(_NODE_MARK) or names_are_uses:
            return Use(name.removeprefix(_NODE_MARK))
        case ast.Name(name):
            return _WORDS.get(name, name)  # strings are printed without quotes
        case ast.Attribute():
            return ast.unparse(tree)
        case ast.UnaryOp(ast.USub(), operand):
            return -of(operand)
        case ast.Tuple(items):
            return tuple(map(of, items))
        case ast.List(items):
            return list(map(of, items))
        case ast.Dict(keys, values):
            return dict(zip(map(of, keys), map(of, values)))
        case ast.Call(ast.Name("slice"), bounds):
            return slice(*map(of, bounds))
        case ast.Call(function) if ast.unparse(function).endswith("device"):
            return "cpu"
    raise ValueError(f"{ast.unparse(tree) if tree else 'it'} is not a value")
