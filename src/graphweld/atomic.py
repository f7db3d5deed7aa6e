"""Writing a file so that a reader sees all of the old one or all of the new one."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from graphweld.errors import InputError, Origin


@contextlib.contextmanager
def replacing(path: Path, *, is_durable: bool = True, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` if the block succeeds. A device or a pipe is written directly.

    Unless it `is_durable`, a power cut may leave it damaged. `mode` is for a file that did not exist.
    """
    try:
        if path.exists() and not path.is_file():
            with path.open("wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".{os.urandom(8).hex()}.part")
        try:
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                yield file
                file.flush()
                if is_durable:
                    os.fsync(file.fileno())
            if target.exists():
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        problem = f"cannot write the file: {error.strerror or error}"
        raise InputError(problem, where=Origin(str(path)), remedy="Check the path and the free space.") from None
