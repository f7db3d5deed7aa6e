"""A file of checksummed sections behind a JSON header.

    magic (8 bytes) | the header's length (uint64) | its CRC-32 (uint32) | the header | the sections

Numbers are little-endian. The header's "sections" maps each name to its offset from the first section, its length,
and the CRC-32 of each 8 MiB of it. Zeros pad the header and each section to a multiple of 4096 bytes.
"""

from __future__ import annotations

import json
import mmap
import struct
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from graphweld import pages, system
from graphweld.ir import Array

_PREFIX = struct.Struct("<8sQI")
_ALIGNMENT = 4096

Checksum = Callable[[memoryview], int]  # the cache uses a faster one


class Damaged(Exception):
    """The file is not what was written."""


def parts(
    magic: bytes, header: Mapping[str, Any], sections: Mapping[str, Array], checksum: Checksum = zlib.crc32
) -> list[Array]:
    """The file's bytes, in order. Each section is a flat array of bytes."""
    table, end = {}, 0
    for name, data in sections.items():
        table[name] = {"offset": end, "length": data.size, "crc32": pages.each_piece(checksum, data)}
        end = _aligned(end + data.size)
    text = json.dumps({**header, "sections": table}, separators=(",", ":")).encode()
    head = np.frombuffer(_PREFIX.pack(magic, len(text), zlib.crc32(text)) + text, np.uint8)
    return [x for part in (head, *sections.values()) for x in (part, np.zeros(-part.size % _ALIGNMENT, np.uint8))]


def aligned(data: bytes | mmap.mmap) -> Array:
    """A file's bytes at the start of a page, as code needs its weights."""
    if not isinstance(data, bytes):
        return np.frombuffer(data, np.uint8)
    array = system.allocate(len(data))
    array[:] = np.frombuffer(data, np.uint8)
    return array


class Reader:
    """Finds the sections in a file's bytes. It checks all but their contents, which `read` checks."""

    def __init__(self, data: Array, magic: bytes, checksum: Checksum = zlib.crc32) -> None:
        self._checksum = checksum
        if not magic.startswith(data[: len(magic)].tobytes()):
            raise Damaged("it does not start as it should")
        if data.size < _PREFIX.size:
            raise Damaged("it is cut off in its header")
        _, length, expected = _PREFIX.unpack_from(data)
        text = _padded(data, 0, _PREFIX.size + length, "header")[_PREFIX.size :]
        if zlib.crc32(text) != expected:
            raise Damaged("the checksum of its header is wrong")
        self._sections: dict[str, tuple[Array, Any]] = {}
        first = end = _aligned(_PREFIX.size + length)
        try:
            self.header: dict[str, Any] = json.loads(text.tobytes())
            for name, entry in self.header["sections"].items():
                if first + entry["offset"] != end or entry["length"] < 0:
                    raise Damaged(f"its {name} section is out of place")
                self._sections[name] = _padded(data, end, entry["length"], f"{name} section"), entry["crc32"]
                end = _aligned(end + entry["length"])
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise Damaged("its header is malformed") from None
        if data.size > end:
            raise Damaged(f"it has {data.size - end:,} bytes after its end")

    @property
    def names(self) -> list[str]:
        return list(self._sections)

    def view(self, name: str) -> Array:
        """One section, unchecked."""
        if name not in self._sections:
            raise Damaged(f"it has no {name} section")
        return self._sections[name][0]

    def read(self, name: str) -> Array:
        """A view of one section."""
        data, expected = self.view(name), self._sections[name][1]
        if pages.each_piece(self._checksum, data) != expected:
            raise Damaged(f"the checksum of its {name} section is wrong")
        return data


def _padded(data: Array, start: int, length: int, what: str) -> Array:
    end = start + length
    if _aligned(end) > data.size:
        raise Damaged(f"it is cut off in its {what}, after {data.size:,} bytes")
    if data[end : _aligned(end)].any():
        raise Damaged(f"the padding after its {what} has changed")
    return data[start:end]


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT
