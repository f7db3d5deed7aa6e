"""`graphweld cache`."""

from __future__ import annotations

import os
import time
from typing import Annotated, Any

import typer

from graphweld import terminal
from graphweld.errors import InputError, Origin

_LISTED = 20  # as text; --json lists everything


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove every entry.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> int:
    """Show the disk cache's place, size and entries, or clear it."""
    from graphweld.compiler import cache as disk
    from graphweld.compiler import entries

    root = disk.folder()
    try:
        before = disk.files(root) if root else []
        if root and clear:
            disk.clear(root)
    except OSError as error:
        problem = f"cannot {'clear' if clear else 'list'} the cache: {error.strerror}"
        raise InputError(problem, where=Origin(str(root)), remedy="Check the folder's permissions.") from None
    files, nbytes = [] if clear else before, sum(status.st_size for _, status in before)
    listed = [_describe(entries.label(path), status) for path, status in files if path.suffix == entries.SUFFIX]
    if json:
        sizes = {"bytes": 0, "removed_bytes": nbytes} if clear else {"bytes": nbytes}
        text = terminal.to_json({"folder": root and str(root), "limit": disk.limit(), **sizes, "entries": listed})
    elif root is None:
        text = "The cache is switched off, by GRAPHWELD_CACHE or GRAPHWELD_CACHE_MB."
    elif clear:
        text = f"{root}: removed {_megabytes(nbytes)}"
    else:
        text = f"{root}: {len(listed)} entries, {_megabytes(nbytes)} of {_megabytes(disk.limit())}"
        rows = [[entry["used"], _megabytes(entry["bytes"]), entry["holds"]] for entry in listed[:_LISTED]]
        text += f"\n\n{terminal.table([['last used', 'size', 'holds'], *rows])}" * bool(rows)
        text += f"\nand {len(listed) - _LISTED} more, which --json lists" * (len(listed) > _LISTED)
    terminal.write(text)
    return 0


def _describe(label: str, status: os.stat_result) -> dict[str, Any]:
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(status.st_mtime))
    return {"holds": label, "bytes": status.st_size, "used": used}


def _megabytes(nbytes: int) -> str:
    return f"{nbytes / 1e6:,.1f} MB"
