"""A file of checksummed sections behind a JSON header.

    magic (8 bytes) | the header's length (uint64) | its CRC-32 (uint32) | the header | the sections

Numbers are little-endian. The header's "sections" maps each name to its offset from the first section, its length,
and the CRC-32 of each 8 MiB of it. Sections start at multiples of 4096 bytes.
"""

from __future__ import annotations

import json
import os
import struct
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

import numpy as np

from graphweld.backends.cpu import system
from graphweld.ir import Array

_PREFIX = struct.Struct("<8sQI")
_ALIGNMENT = 4096
_PIECE = 8 << 20


class Damaged(Exception):
    """The file is not what was written."""


def write(file: BinaryIO, magic: bytes, header: Mapping[str, Any], sections: Mapping[str, Array]) -> None:
    """Each section is a flat array of bytes."""
    table, end = {}, 0
    for name, data in sections.items():
        table[name] = {"offset": end, "length": data.size, "crc32": in_pieces(data, lambda piece, _: zlib.crc32(piece))}
        end = _aligned(end + data.size)
    text = json.dumps({**header, "sections": table}, separators=(",", ":")).encode()
    head = _PREFIX.pack(magic, len(text), zlib.crc32(text)) + text
    for part in (np.frombuffer(head, np.uint8), *sections.values()):
        file.write(part.data)
        file.write(bytes(_aligned(part.size) - part.size))


class Reader:
    def __init__(self, file: BinaryIO, magic: bytes) -> None:
        self._file, self._size = file, os.fstat(file.fileno()).st_size
        prefix = file.read(_PREFIX.size)
        if len(prefix) < _PREFIX.size or not prefix.startswith(magic):
            raise Damaged("it does not start as it should")
        _, length, checksum = _PREFIX.unpack(prefix)
        if length > self._size or zlib.crc32(text := file.read(length)) != checksum:
            raise Damaged("its header is cut off or changed")
        self.header: dict[str, Any] = json.loads(text)
        self._start = _aligned(_PREFIX.size + length)

    def read(self, name: str) -> Array:
        """A private copy of a section, which outlives any change to the file."""
        entry = self.header["sections"][name]
        start = self._start + entry["offset"]
        if start + entry["length"] > self._size:
            raise Damaged(f"it is cut off in its {name}")

        def fetch(piece: Array, at: int) -> int:
            os.preadv(self._file.fileno(), [piece.data], start + at)
            return zlib.crc32(piece.data)

        data = system.allocate(entry["length"])
        if in_pieces(data, fetch) != entry["crc32"]:
            raise Damaged(f"the checksum of its {name} is wrong")
        return data


def in_pieces(data: Array, work: Callable[[Any, int], Any]) -> list[Any]:
    """`work(piece, offset)` for each piece of some bytes, on all cores if they are many."""
    starts = range(0, data.size, _PIECE)
    if len(starts) < 2:
        return [work(data, at) for at in starts]
    with ThreadPoolExecutor(system.usable_cores()) as pool:
        return list(pool.map(lambda at: work(data[at : at + _PIECE], at), starts))


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT
