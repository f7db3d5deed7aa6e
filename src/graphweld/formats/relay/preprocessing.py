"""Preprocessing: rewrites a printout so that the grammar can parse it. Every line keeps its number."""

from __future__ import annotations

import re

_OBJECT = re.compile(r"\{(?=(?:virtual_device|se_scope)=)|(?<=\w=)(?:\[?(?:VirtualDevice|SEScope|Target)\(|\{)")
_BRACKET = re.compile(r'[][(){}\n]|"[^"\n]*"')
_FREE = re.compile(r"\s*free_var (%[^;]*?)\s*;?")
_STATEMENT = re.compile(r"\s*(%\S+ =|let |//|#|$)")

DEVICE_MARK = re.compile(r"\b(?:virtual_device|se_scope)=|\b(?:on_device|device_copy)\(")
LATE_MARK = re.compile(r"\btranspose_[ab]=| span=")  # what only TVM 0.8 and later print


def without_objects(text: str) -> str:
    """`text` without devices, targets and dictionaries, which are printed in no fixed syntax and compute nothing."""
    pieces, end = [], 0
    while match := _OBJECT.search(text, end):
        is_value = text[match.start() - 1] == "="
        pieces += [text[end : match.start()], "None" if is_value else ""]
        end = _end_of_object(text, match.start())
    return "".join([*pieces, text[end:]])


def _end_of_object(text: str, start: int) -> int:
    depth = 0
    for match in _BRACKET.finditer(text, start):
        depth += (match[0] in "([{") - (match[0] in ")]}")
        if match[0] == "\n" or not depth:
            return match.start() if depth else match.end()
    return len(text)


def as_function(text: str) -> str:
    """A printed expression as a function of its `free_var`s. Any other text is returned as it is."""
    if "free_var %" not in text or "def @" in text:
        return text
    lines = text.split("\n")
    free = {at: match[1] for at, line in enumerate(lines) if (match := _FREE.fullmatch(line.strip()))}
    depth, parameters = 0, []
    for at in range(first := min(free, default=len(lines)), len(lines)):
        if at in free:
            parameters.append(free[at].partition(" #")[0])
            lines[at] = ""
        elif not depth and lines[at].lstrip().startswith("fn"):
            lines[at] = lines[at].replace("(", f"({', '.join(parameters)}, ", 1)
            break
        else:
            is_result = not depth and not _STATEMENT.match(lines[at])
            depth += lines[at].count("{") - lines[at].count("}")
            if is_result:
                lines[first] = f"fn ({', '.join(parameters)}) {{"
                return "\n".join([*lines[: at + 1], "}"]) if not depth else "\n".join([*lines, "}"])
    return "\n".join(lines)
