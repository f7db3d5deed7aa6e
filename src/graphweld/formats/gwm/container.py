"""A file of checksummed sections behind a JSON header.

    magic (8 bytes) | the header's length (uint64) | its CRC-32 (uint32) | the header | the sections

Numbers are little-endian. The header's "sections" maps each name to its offset from the first section, its length,
and the CRC-32 of each 8 MiB of it. Zeros pad the header and each section to a multiple of 4096 bytes.
"""

from __future__ import annotations

import json
import os
import struct
import zlib
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

import numpy as np

from graphweld.ir import Array
from graphweld.threads import helpers

_PREFIX = struct.Struct("<8sQI")
_ALIGNMENT = 4096
_PIECE = 8 << 20
_MOST_THREADS = 8  # these already check as fast as memory delivers


class Damaged(Exception):
    """The file is not what was written."""


def write(file: BinaryIO, magic: bytes, header: Mapping[str, Any], sections: Mapping[str, Array]) -> None:
    """Each section is a flat array of bytes."""
    table, end = {}, 0
    for name, data in sections.items():
        table[name] = {"offset": end, "length": data.size, "crc32": _checksums(data)}
        end = _aligned(end + data.size)
    text = json.dumps({**header, "sections": table}, separators=(",", ":")).encode()
    head = _PREFIX.pack(magic, len(text), zlib.crc32(text)) + text
    for part in (np.frombuffer(head, np.uint8), *sections.values()):
        file.write(part.data)
        file.write(bytes(_aligned(part.size) - part.size))


class Reader:
    """Finds the sections in a file's bytes. It checks all but their contents, which `read` checks."""

    def __init__(self, data: Array, magic: bytes) -> None:
        if not magic.startswith(data[: len(magic)].tobytes()):
            raise Damaged("it does not start as it should")
        if data.size < _PREFIX.size:
            raise Damaged("it is cut off in its header")
        _, length, checksum = _PREFIX.unpack_from(data)
        text = _padded(data, 0, _PREFIX.size + length, "header")[_PREFIX.size :]
        if zlib.crc32(text) != checksum:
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
        with helpers(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
            if _checksums(data, pool.map if data.size > _PIECE else map) != expected:
                raise Damaged(f"the checksum of its {name} section is wrong")
        return data


def _padded(data: Array, start: int, length: int, what: str) -> Array:
    end = start + length
    if _aligned(end) > data.size:
        raise Damaged(f"it is cut off in its {what}, after {data.size:,} bytes")
    if data[end : _aligned(end)].any():
        raise Damaged(f"the padding after its {what} has changed")
    return data[start:end]


def _checksums(data: Array, each: Callable[..., Any] = map) -> list[int]:
    return list(each(zlib.crc32, (data[at : at + _PIECE].data for at in range(0, data.size, _PIECE))))


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT
