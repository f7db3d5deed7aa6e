"""Undoing what editors, terminals and web pages do to a dump. Every line keeps its number and its indentation."""

from __future__ import annotations

import codecs
import html
import re

_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LOOKALIKES = {
    " ": "\u00a0\u2002\u2003\u2007\u2009\u202f\u3000\f\v",
    '"': "\u201c\u201d",
    "'": "\u2018\u2019",
    "-": "\u2212",
    "": "\ufeff\u200b\u200c\u200d\u200e\u200f\u2060\u00ad\x1a\0",
}
_PLAIN = {ord(odd): plain for plain, odds in _LOOKALIKES.items() for odd in odds}

_LINE_END = re.compile(r"\r*\n|[\r\x85\u2028\u2029]")
_COLOUR = re.compile(r"\x1b(\[[0-9;?]*[A-Za-z]|\(B)")
_MARGINS = (
    r" {0,3}> ?",  # a quotation
    r"\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?Z?\]? ?",  # a build log
    r"\[rank\d+\]: ?",  # torchrun
    r"E(?:   |$)",  # pytest
    r"\+",  # a patch
)
_MARGIN = re.compile(f"^(?:{'|'.join(_MARGINS)})+")
_STRING = re.compile(r"""\s*(?:Out ?\[\d+\]:\s*)?b?(["'])(.*)\1\s*""")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", '"': '"', "'": "'"}
_FURNITURE = re.compile(r"\s*((```|~~~)[`~]*[\w+ -]*|\|[\s|:-]*)")  # a fence, a lone bar or a table's rule
_ROW = re.compile(r"\s*\|(?:\s*\|)* ?(.*?)\s*\|")
_NUMBER = re.compile(r"\s*(\d{1,7})(?: ?[|│:→] ?|[.)] |[\t ]|$)")

# Fewer consecutive numbers than this may be the dump's own.
_SHORTEST_GUTTER = 3


def decode(data: bytes) -> str:
    """Text in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, or else in Windows' Western encoding."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding, errors="replace")
    head = data[:256]
    for zeros, encoding in ((head[1::2], "utf-16-le"), (head[::2], "utf-16-be")):
        if zeros.count(0) > len(head) / 4:
            return data.decode(encoding, errors="replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def clean(text: str) -> str:
    """`text` without colour codes, odd spaces, Markdown fences, margins, table bars and line numbers."""
    text = _unquoted(text)
    lines = _LINE_END.split(_COLOUR.sub("", text).translate(_PLAIN))
    if "&gt;" in text or "&lt;" in text or "&quot;" in text:
        lines = [html.unescape(line).translate(_PLAIN) for line in lines]
    lines = [_unframed(_MARGIN.sub("", line).rstrip()) for line in lines]
    return "\n".join(_unnumbered(lines))


def _unquoted(text: str) -> str:
    """What `text` stands for, if it is all one string literal: a prompt or a notebook shows a dump that way."""
    literal = _STRING.fullmatch(text)
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[0]), literal[2]) if literal else text


def _unframed(line: str) -> str:
    if _FURNITURE.fullmatch(line):
        return ""
    row = _ROW.fullmatch(line)
    return row[1].replace("\\|", "|") if row else line


def _unnumbered(lines: list[str]) -> list[str]:
    """Removes each run of consecutive numbers that start lines. Other lines may come between them."""
    runs: dict[int, list[tuple[int, int]]] = {}  # the number that would continue a run -> its lines and their gutters
    finished = []
    for at, line in enumerate(lines):
        if match := _NUMBER.match(line):
            run = runs.pop(int(match[1]), [])
            run.append((at, match.end()))
            finished.append(runs.get(int(match[1]) + 1, []))
            runs[int(match[1]) + 1] = run
    for run in (*finished, *runs.values()):
        if len(run) >= _SHORTEST_GUTTER:
            for at, width in run:
                lines[at] = _unframed(lines[at][width:])
    return lines
