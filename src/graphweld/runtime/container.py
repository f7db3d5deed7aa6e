"""A file of checksummed sections behind a JSON header.

    magic (8 bytes) | the header's length (uint64) | its CRC-32 (uint32) | the header | the sections

Numbers are little-endian. The header's "sections" maps each name to its offset from the first section, its length,
and the CRC-32 of each 8 MiB of it. Sections start at multiples of 4096 bytes.
"""

from __future__ import annotations

import json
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
        table[name] = {"offset": end, "length": data.size, "crc32": _checksums(data)}
        end = _aligned(end + data.size)
    text = json.dumps({**header, "sections": table}, separators=(",", ":")).encode()
    head = _PREFIX.pack(magic, len(text), zlib.crc32(text)) + text
    for part in (np.frombuffer(head, np.uint8), *sections.values()):
        file.write(part.data)
        file.write(bytes(_aligned(part.size) - part.size))


class Reader:
    def __init__(self, file: BinaryIO, magic: bytes) -> None:
        prefix = file.read(_PREFIX.size)
        if len(prefix) < _PREFIX.size or not prefix.startswith(magic):
            raise Damaged("it does not start as it should")
        _, length, checksum = _PREFIX.unpack(prefix)
        self._data = system.map_file(file)
        if length > self._data.size or zlib.crc32(text := file.read(length)) != checksum:
            raise Damaged("its header is cut off or changed")
        self.header: dict[str, Any] = json.loads(text)
        self._start = _aligned(_PREFIX.size + length)

    def read(self, name: str) -> Array:
        """A section, checked and memory-mapped. It outlives the file's removal or replacement."""
        entry = self.header["sections"][name]
        start = self._start + entry["offset"]
        if start + entry["length"] > self._data.size:
            raise Damaged(f"it is cut off in its {name}")
        data = self._data[start : start + entry["length"]]
        with ThreadPoolExecutor(system.usable_cores()) as pool:
            if _checksums(data, pool.map if data.size > _PIECE else map) != entry["crc32"]:
                raise Damaged(f"the checksum of its {name} is wrong")
        return data


def _checksums(data: Array, each: Callable[..., Any] = map) -> list[int]:
    return list(each(zlib.crc32, (data[at : at + _PIECE].data for at in range(0, data.size, _PIECE))))


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT
