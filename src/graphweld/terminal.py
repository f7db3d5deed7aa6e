"""Printing. Names and notes come from a model, so no character of theirs may act on the terminal."""

from __future__ import annotations

import contextlib
import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TextIO

_QUIET_SECONDS = 1.5  # shorter work shows no progress


def printable(text: str) -> str:
    """`text` on one line, with control and direction characters spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def write(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    safe = "\n".join(printable(line.expandtabs()) for line in text.split("\n"))
    encoding = stream.encoding or "utf-8"
    print(safe.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def tell(label: str, message: str) -> None:
    """A remark on standard error. Further lines are indented, so none can pass for a remark of its own."""
    write(f"{label}: " + message.replace("\n", "\n  "), sys.stderr)


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def to_json(document: Any) -> str:
    """Strict JSON in ASCII. It has no way to write a number that is not finite, which becomes null."""
    return json.dumps(_finite(document), indent=2, allow_nan=False)


def _finite(item: Any) -> Any:
    if isinstance(item, dict):
        return {key: _finite(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_finite(value) for value in item]
    return None if isinstance(item, float) and not math.isfinite(item) else item


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None] | None]:
    """A callback `(stage, done, total)` that draws a bar once the work has taken a while. None off a terminal."""
    if not (sys.stderr and not sys.stderr.closed and sys.stderr.isatty()):
        yield None
        return
    started = time.monotonic()
    with contextlib.ExitStack() as stack:
        bar = None

        def report(stage: str, done: int, total: int) -> None:
            nonlocal bar
            if bar is None and time.monotonic() - started > _QUIET_SECONDS:
                bar = stack.enter_context(_new_bar())
            if bar is not None:
                bar.update(bar.task_ids[0], description=printable(stage), completed=done, total=total)

        yield report


def _new_bar() -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False)
    bar.add_task("")
    return bar
