"""Core ML's `weight.bin`: a header, then for each tensor a 64-byte record that points at its data."""

from __future__ import annotations

import math
import mmap
import os
import struct
from pathlib import Path

import numpy as np

from graphweld.errors import ReadError
from graphweld.ir import Array, DType
from graphweld.ir.types import BF16, F16, F32, I8, I16, I32, U8, U16, U32

_HEADER = struct.Struct("<II56x")  # count, version
_RECORD = struct.Struct("<IIQQ40x")  # sentinel, dtype, size in bytes, offset of the data
_VERSION, _SENTINEL = 2, 0xDEADBEEF
_DTYPES = {1: F16, 2: F32, 3: U8, 4: I8, 5: BF16, 6: I16, 7: U16, 14: I32, 15: U32}

_REMEDY = "Use the weight file that was saved with this program. If it came from Git, run `git lfs pull`."


class Blobs:
    """The weight files of one model, mapped into memory on first use."""

    def __init__(self, model: Path | None) -> None:
        self._model = model
        self._files: dict[str, mmap.mmap | None] = {}

    def read(self, path: str, offset: int, shape: tuple[int, ...], dtype: DType) -> Array | None:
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
        if code not in _DTYPES or _DTYPES[code] != dtype or size != math.prod(shape) * dtype.itemsize:
            held = f"{size} bytes of {_DTYPES.get(code, f'type {code}')}"
            raise ReadError(f"{path} holds {held} at offset {offset}, not {dtype}{list(shape)}", remedy=_REMEDY)
        if start + size > len(file):
            raise ReadError(f"{path} is cut off: it has {len(file)} bytes, but needs {start + size}", remedy=_REMEDY)
        array = np.frombuffer(file, dtype, math.prod(shape), start).reshape(shape)
        return array if array.flags.aligned else array.copy()

    def _open(self, path: str) -> mmap.mmap | None:
        relative = Path(path.removeprefix("@model_path/"))
        if relative.is_absolute() or ".." in relative.parts or "\0" in path:
            raise _outside(path)
        if self._model is None or not os.path.isfile(target := self._model.parent / relative):
            return None
        # Download caches link every file of a model into one store, so links may lead where the program's own does.
        homes = self._model.parent.resolve(), self._model.resolve().parent
        if not any(target.resolve().is_relative_to(home) for home in homes):
            raise _outside(path)
        try:
            with target.open("rb") as file:
                header = file.read(_HEADER.size)
                if len(header) < _HEADER.size or _HEADER.unpack(header)[1] != _VERSION:
                    raise ReadError(f"{target} is not a Core ML weight file", remedy=_REMEDY)
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise ReadError(f"cannot read {target}: {error.strerror}", remedy="Check its permissions.") from None


def _outside(path: str) -> ReadError:
    remedy = "Copy the file into the folder, and name it as @model_path/weights/weight.bin."
    return ReadError(f"the weight file {path!r} is outside the model's folder", remedy=remedy)
