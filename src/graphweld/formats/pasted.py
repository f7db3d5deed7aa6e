"""Undoing what editors, terminals and web pages do to a dump. Every line keeps its number."""

from __future__ import annotations

import html
import itertools
import json
import re

_LOOKALIKES = {
    " ": "\u00a0\u2002\u2003\u2007\u2009\u202f\u3000\t\f\v",
    '"': "\u201c\u201d",
    "'": "\u2018\u2019",
    "-": "\u2212",
    "": "\ufeff\u200b\u200c\u200d\u200e\u200f\u2060\u00ad\x1a\0",
}
_PLAIN = {ord(odd): plain for plain, odds in _LOOKALIKES.items() for odd in odds}

_ESCAPED_LOOKALIKE = re.compile(r"\\x(a0|9[1-4])")  # as `decode` leaves Windows' no-break space and curly quotes

_LINE_END = re.compile(r"\r*\n|[\r\x85\u2028\u2029]")
_COLOUR = re.compile(r"\x1b(\[[0-9;?]*[A-Za-z]|\(B)")
_LEVEL = r"(?:TRACE|DEBUG|INFO|WARN(?:ING)?|ERROR|CRITICAL|DUMP|UPDATE|GRAPH)"
_TIME = r"(?:(?:\d{4}[-/])?\d\d[-/]\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_LOG_MARKS = (  # no line of a dump starts with one of these
    rf"\[?[VDIWEF](?:\d{{3,8}} {_TIME} +(?:\d+ )?| )[\w./-]+:\d+\]",  # glog, as in TORCH_LOGS
    rf"\[?{_TIME}\]?:?",
    rf"\[{_LEVEL}(?: [\w./-]+:\d+| *)\]:?",
    rf"(?:[\w.]+ - )?{_LEVEL}(?::[\w. ]{{1,80}}:(?!:)|:| +(?=[-|\[\d])|(?= ))",  # Python's logging
    r"\[(?:rank|default)\d+\]:",  # torchrun
    r"\([\w .]+ pid=\d+[^()]*\)",  # Ray and vLLM
)
_LOG_FIELDS = (  # what may follow a mark
    r"\[(?=[^\]]{0,80}[A-Za-z/])[\w!/][\w!/.: -]{0,200}\]:?",  # [0/0] [__aot_graphs]
    r"[\w/-]+(?:\.[\w/-]+)+(?::\d+)*:(?= |$)",  # a logger or a file
    r"[-|](?= |$)",
)
_LOG = f"(?:{'|'.join(_LOG_MARKS)}) ?(?:(?:{'|'.join(_LOG_FIELDS)}) ?)*+"
_MARGINS = (_LOG, r" {0,3}> ?", r"E(?:   |$)", r"\+")  # a log, a quotation, pytest, a patch
_MARGIN = re.compile(f"^(?:{'|'.join(_MARGINS)})++")
_FIRST_LINE = re.compile(r"\b(?:graph ?\([%)]|def forward\(|program ?\(\d|def @|fn ?\(%|free_var %|opcode +name)")
_COMMENT = re.compile(r"\s*(?:#|//)(?: |$)")
_STRING = re.compile(r"""\s*(?:Out ?\[\d+\]:\s*)?b?(["'])(.*)\1\s*""")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", '"': '"', "'": "'"}
_FURNITURE = re.compile(r"\s*((```|~~~)[`~]*[\w+ -]*|\|[\s|:-]*)")  # a fence, a lone bar or a table's rule
_ROW = re.compile(r"(?:\s*+\|)++ ?(.*)\|")
_NUMBER = re.compile(r"\s*(\d{1,7})(?: ?[|│:→] ?|[.)] |[\t ]|$)")

# Fewer consecutive numbers than this may be the dump's own.
_SHORTEST_GUTTER = 3


def searching(regex: str) -> re.Pattern[str]:
    """`regex`, with each word boundary tested after the word's first letter, so that a search can skip to that."""
    return re.compile(re.sub(r"\\b([a-z])", r"\1(?<!\\w.)", regex))


def decode(data: bytes) -> str:
    """Dumps are ASCII, so in an 8-bit encoding other than UTF-8 only the accents of their prose become escapes."""
    return data.decode(json.detect_encoding(data), errors="backslashreplace")


def clean(text: str) -> str:
    """`text` without colour codes, odd spaces, Markdown fences, margins, table bars and line numbers."""
    text = _ESCAPED_LOOKALIKE.sub(lambda escape: bytes.fromhex(escape[1]).decode("cp1252"), _unquoted(text))
    lines = _LINE_END.split(_COLOUR.sub("", text).translate(_PLAIN))
    if "&gt;" in text or "&lt;" in text or "&quot;" in text:
        lines = [html.unescape(line).translate(_PLAIN) for line in lines]
    lines = [_unmargined(line) for line in lines]
    return "\n".join(map(_unclosed, _uncovered(_unnumbered(lines))))


def _unquoted(text: str) -> str:
    """What `text` stands for, if it is all one string literal: a prompt or a notebook shows a dump that way."""
    literal = _STRING.fullmatch(text)
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[0]), literal[2]) if literal else text


def _unmargined(line: str) -> str:
    margin = found[0] if (found := _MARGIN.match(line)) else ""
    rest = line[len(margin) :].rstrip()
    is_row = margin.rstrip().endswith("|") and rest.endswith("|")  # a table's first bar looks like a log's last
    return _unframed(f"| {rest}" if is_row else rest)


def _unframed(line: str) -> str:
    if _FURNITURE.fullmatch(line):
        return ""
    row = _ROW.fullmatch(line)
    return row[1].rstrip().replace("\\|", "|") if row else line


def _unclosed(line: str) -> str:
    """`line` without the end of a quotation that began on an earlier one."""
    quote = line[-1:]
    return line.rstrip(quote) if quote == "`" or (quote in ("'", '"') and line.count(quote) % 2) else line


def _unnumbered(lines: list[str]) -> list[str]:
    """Removes each run of consecutive numbers that start lines. Other lines may come between them."""
    runs: dict[int, list[tuple[int, int]]] = {}  # the number that would continue a run -> its lines and their gutters
    finished = []
    for at, line in enumerate(lines):
        ends_list = line.strip().isdigit() and "".join(lines[at + 1 : at + 2]).lstrip().startswith("]")  # as in JSON
        if not ends_list and (match := _NUMBER.match(line)):
            run = runs.pop(int(match[1]), [])
            run.append((at, match.end()))
            finished.append(runs.get(int(match[1]) + 1, []))
            runs[int(match[1]) + 1] = run
    for run in (*finished, *runs.values()):
        if len(run) >= _SHORTEST_GUTTER:
            for at, width in run:
                lines[at] = _unmargined(lines[at][width:])
    return lines


def _uncovered(lines: list[str]) -> list[str]:
    """Removes what stands before a dump's first line from the lines that follow it.

    A tutorial shows what its code prints in comments. The first such dump is brought to life, if there is no other.
    """
    starts = {at: found.start() for at, line in enumerate(lines) if (found := _FIRST_LINE.search(line))}
    comments = {at: mark.end() for at in starts if (mark := _COMMENT.match(lines[at]))}
    hidden = [at for at, column in comments.items() if column == starts[at]]
    if hidden and len(comments) == len(starts):
        shown = [_COMMENT.sub("", line, count=1) for line in itertools.takewhile(_COMMENT.match, lines[hidden[0] :])]
        if len(shown) > 1:
            return [""] * hidden[0] + shown
    for at in hidden:
        lines[at] = ""
        del starts[at]
    first = min(starts, default=len(lines))
    if first + 1 >= len(lines):
        return lines
    prefix = lines[first][: starts[first]].strip()
    is_row = lines[first].endswith("|")  # then the last bar before it is a table's
    return _unprefixed(lines, prefix.removesuffix("|").rstrip() if is_row else prefix, lines[first + 1])


def _unprefixed(lines: list[str], prefix: str, second: str) -> list[str]:
    """Removes a margin of no known kind, if the dump's second line has it too, but for its digits."""
    if not re.fullmatch(r"[^-#/%][^%]{0,300}", prefix):  # comments and removed lines do not come to life
        return lines
    margin = re.compile(r"\s*+" + r" *\d+".join(map(re.escape, re.split(r" *\d+", prefix))) + " ?")
    if not margin.match(second):
        return lines
    return [_unframed(line[found.end() :]) if (found := margin.match(line)) else line for line in lines]
