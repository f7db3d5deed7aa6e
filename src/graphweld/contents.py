"""Reading a user's file, so that nothing which happens to it later reaches a graph or a model."""

from __future__ import annotations

import contextlib
import mmap
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from graphweld.errors import InputError, Origin, ReadError
from graphweld.ir import Array
from graphweld.threads import helpers

Buffer = bytes | mmap.mmap

_IN_MEMORY = "/dev/shm/", "/run/secrets/", "/run/user/", "/run/credentials/"
_PIECE = 16 << 20
_READERS = 4  # most of the time goes on fresh pages, which several cores supply faster than one


def contents(path: Path, *, mapped: bool = False) -> Buffer:
    """A file's bytes, on pages that go back to the system with their last user.

    If they are `mapped`, they are the file's own pages: a write to it changes them, and cutting it short is fatal.
    """
    try:
        with path.open("rb", buffering=0) as file:
            status = os.fstat(descriptor := file.fileno())
            if not stat.S_ISREG(status.st_mode) or not status.st_size:
                return file.read()
            if mapped:
                return map_file(file)
            data = _on_huge_pages(mmap.mmap(-1, status.st_size, flags=mmap.MAP_PRIVATE))
            view, starts = memoryview(data), range(0, len(data), _PIECE)
            with helpers(_READERS) as pool:
                each = pool.map if len(starts) > 1 else map
                count = sum(each(lambda at: os.preadv(descriptor, [view[at : at + _PIECE]], at), starts))
            if count != len(data) or _version(os.fstat(descriptor)) != _version(status):
                raise _changed(path)
            return data
    except (OSError, ValueError) as error:
        problem = f"cannot read the file: {getattr(error, 'strerror', error)}"
        raise InputError(problem, where=Origin(str(path)), remedy="Check the path, and the free memory.") from None


def map_file(file: BinaryIO) -> mmap.mmap:
    """A file's bytes, read-only and shared with other processes, on huge pages if the file system has them."""
    return _on_huge_pages(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


@contextlib.contextmanager
def unchanged(path: Path) -> Iterator[None]:
    """For a block that reads a file more than once, or reads others that must belong to it."""
    before = _version_at(path)
    yield
    if _version_at(path) != before:
        raise _changed(path)


def is_on_disk(path: Path) -> bool:
    """A pipe, a nameless file or one in memory is how a program hands over bytes that it keeps off the disk."""
    real = os.path.realpath(path)
    return os.path.isfile(real) and not real.startswith(_IN_MEMORY)


def release(data: Buffer, part: Array) -> None:
    """Frees the memory of a part of `contents` that will not be used again."""
    if isinstance(data, mmap.mmap):
        start = part.ctypes.data - np.frombuffer(data, np.uint8).ctypes.data
        first, end = start + -start % mmap.PAGESIZE, (start + part.size) // mmap.PAGESIZE * mmap.PAGESIZE
        if first < end:
            with contextlib.suppress(OSError):  # the process has locked its memory
                data.madvise(mmap.MADV_DONTNEED, first, end - first)


def page_out(data: Array) -> None:
    """Lets go of the pages of some bytes that `map_file` gave. They are read again if they are used."""
    whole = data.base if isinstance(data.base, np.ndarray) else data
    mapping = getattr(whole.base, "obj", None)
    if isinstance(mapping, mmap.mmap) and data.size and not whole.flags.writeable:  # other memory would be lost
        start = data.ctypes.data - whole.ctypes.data
        with contextlib.suppress(OSError, AttributeError):
            mapping.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE, data.size)


def _on_huge_pages(mapping: mmap.mmap) -> mmap.mmap:
    with contextlib.suppress(OSError, AttributeError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def _version_at(path: Path) -> tuple[int, ...] | None:
    return _version(path.stat()) if os.path.isfile(path) else None


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _changed(path: Path) -> ReadError:
    remedy = "Load it again once it has been written."
    return ReadError("the file changed while it was being read", where=Origin(str(path)), remedy=remedy)
