"""Parsing one braced definition out of a larger text with a Lark grammar."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from lark import Lark, Transformer, UnexpectedInput, UnexpectedToken

from graphweld.errors import Origin, ReadError

_BRACE = re.compile(r'[{}]|"(?:[^"\\\n]|\\.)*(?:"|\Z)|/\*.*?\*/|(?<!\S)(?://|# ).*')


def load_grammar(beside: str, transformer: Transformer[Any, Any], start: list[str]) -> Lark:
    """The LALR parser for the `grammar.lark` beside a file. It builds the transformer's nodes, with no tree."""
    grammar = Path(beside).with_name("grammar.lark").read_text(encoding="utf-8")
    return Lark(grammar, parser="lalr", transformer=transformer, start=start)


def end_of_braces(text: str, start: int) -> int:
    """Where the first braces after `start` close, or the end of the text if they never do."""
    depth = 0
    for match in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth <= 0 and match[0] == "}":
            return match.end()
    return len(text)


def distinct(name: str, taken: Collection[str]) -> str:
    """`name`, or `name#2` and so on: a log often holds the same function after each pass."""
    count = sum(other.partition("#")[0] == name for other in taken)
    return f"{name}#{count + 1}" if count else name


def parse(parser: Lark, rule: str, text: str, start: int, end: int, where: Origin, is_whole: bool = False) -> Any:
    """Parses `text[start:end]`. Tokens and errors carry line numbers of the whole text.

    An error at the end is taken for a cut-off dump, unless the caller knows that it `is_whole`.
    """
    piece = "\n" * text.count("\n", 0, start) + text[start:end].rstrip()
    try:
        return parser.parse(piece, start=rule)
    except UnexpectedInput as error:
        last_line = piece.count("\n") + 1
        ran_out = isinstance(error, UnexpectedToken) and error.token.type == "$END"
        braces = _BRACE.findall(piece)
        is_closed = braces.count("{") <= braces.count("}") > 0
        if not is_whole and (ran_out or (error.line == last_line and not is_closed)):
            problem, remedy = "the dump is cut off here", "Copy all of it, down to its closing brace."
            raise ReadError(problem, where=where._replace(line=last_line), remedy=remedy) from None
        found = piece[error.pos_in_stream :].partition("\n")[0][:40]
        remedy = "Check this line and the one above for text that was lost or added in copying."
        raise ReadError(f"did not expect {found!r}", where=where._replace(line=error.line), remedy=remedy) from None
