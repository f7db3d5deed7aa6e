"""Core ML's `weight.bin`: a header, then for each tensor a 64-byte record that points at its data."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from graphweld.contents import Buffer, contents
from graphweld.errors import ReadError
from graphweld.formats.folders import locate
from graphweld.formats.mil.dtypes import from_bytes, stored_size
from graphweld.formats.mil.syntax import Blob, Literal, Type
from graphweld.formats.writing.files import raw
from graphweld.ir import Array

WEIGHTS = "weights/weight.bin"

_HEADER = struct.Struct("<II56x")  # count, version
_RECORD = struct.Struct("<IIQQ40x")  # sentinel, dtype, size in bytes, offset of the data
_VERSION, _SENTINEL = 2, 0xDEADBEEF
_ELEMENTS = {1: "fp16", 2: "fp32", 3: "uint8", 4: "int8", 5: "bf16", 6: "int16", 7: "uint16", 8: "int4"}
_ELEMENTS |= {9: "uint1", 10: "uint2", 11: "uint4", 12: "uint3", 13: "uint6", 14: "int32", 15: "uint32"}
_CODES = {element: code for code, element in _ELEMENTS.items()}

_REMEDY = "Use the weight file that was saved with this program. If it came from Git, run `git lfs pull`."


class Blobs:
    """The weight files of one model, read on first use."""

    def __init__(self, model: Path | None, mapped: bool = False) -> None:
        self._model, self._mapped = model, mapped
        self._files: dict[str, Buffer | None] = {}

    def read(self, path: str, offset: int, shape: tuple[int, ...], element: str) -> Array | None:
        """The tensor whose record is at `offset`, or None if the file is absent."""
        if path not in self._files:
            self._files[path] = self._open(path)
        if (file := self._files[path]) is None:
            return None
        if not _HEADER.size <= offset <= len(file) - _RECORD.size:
            raise ReadError(f"{path} has {len(file)} bytes, so it has no record at offset {offset}", remedy=_REMEDY)
        sentinel, code, size, start = _RECORD.unpack_from(file, offset)
        if sentinel != _SENTINEL:
            raise ReadError(f"{path} has no record at offset {offset}", remedy=_REMEDY)
        if _ELEMENTS.get(code) != element or size != stored_size(element, shape):
            held = f"{size} bytes of {_ELEMENTS.get(code, f'type {code}')}"
            raise ReadError(f"{path} holds {held} at offset {offset}, not {element}{list(shape)}", remedy=_REMEDY)
        if start + size > len(file):
            raise ReadError(f"{path} is cut off: it has {len(file)} bytes, but needs {start + size}", remedy=_REMEDY)
        if start < offset + _RECORD.size:
            raise ReadError(f"the record at offset {offset} of {path} points back to {start}", remedy=_REMEDY)
        return from_bytes(memoryview(file).toreadonly()[start : start + size], element, shape)

    def _open(self, path: str) -> Buffer | None:
        if (target := locate(path.removeprefix("@model_path/"), self._model)) is None:
            return None
        data = contents(target, mapped=self._mapped)
        if len(data) < _HEADER.size or _HEADER.unpack_from(data)[1] != _VERSION:
            raise ReadError(f"{target} is not a Core ML weight file", remedy=_REMEDY)
        return data


class BlobFile:
    """A weight file that is being laid out, at `path` from the model's folder."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._records: list[tuple[bytes, Array]] = []
        self._end = _HEADER.size

    @property
    def is_empty(self) -> bool:
        return not self._records

    def add(self, type: Type, array: Array | None) -> Blob:
        """Gives a tensor the next place. Without its array, the place is only named."""
        shape: Any = type.shape
        offset, size = self._end + -self._end % _RECORD.size, stored_size(type.element, shape)
        record = _RECORD.pack(_SENTINEL, _CODES[type.element], size, offset + _RECORD.size)
        self._records.append((bytes(offset - self._end) + record, array))
        self._end = offset + _RECORD.size + size
        path = Literal(Type("string"), f"@model_path/{self.path}")
        return Blob({"path": path, "offset": Literal(Type("uint64"), np.array(offset, np.uint64))})

    def pieces(self) -> Iterator[Any]:
        yield _HEADER.pack(len(self._records), _VERSION)
        for record, array in self._records:
            yield from (record, raw(array))

    def differs_from(self, other: Path) -> bool:
        """Whether writing this file to `other` would lose something."""
        try:
            with other.open("rb") as file:
                return any(file.read(len(piece)) != bytes(piece) for piece in self.pieces()) or bool(file.read(1))
        except OSError:
            return False
