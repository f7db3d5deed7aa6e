"""TVM's binary form of a tensor, and the `.params` file that holds several by name. All of it is little-endian."""

from __future__ import annotations

import math
import re
import struct
from typing import Any

import numpy as np

from graphweld.contents import Buffer
from graphweld.ir import Array, DType
from graphweld.ir.types import DTYPES

PARAMS_MAGIC = struct.pack("<Q", 0xF7E58D4F05049CB7)
_TENSOR_MAGIC = 0xDD5E40F096B4A13F
_HEADER = "QQiiiBBH"  # magic, reserved, device type and number, rank, type code, bits, lanes
_CPU = 1
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4}


def _code_and_bits(dtype: DType) -> tuple[int, int] | None:
    """DLPack's type code and width. TVM's bool is a one-bit unsigned integer that takes a byte."""
    family = re.fullmatch(r"([a-z]+)(\d+)", "uint1" if dtype.name == "bool" else dtype.name)
    return (_CODES[family[1]], int(family[2])) if family and family[1] in _CODES else None


_DTYPES = {_code_and_bits(dtype): dtype for dtype in DTYPES} | {(6, 8): np.dtype(bool)}


class _Cursor:
    """Reads fields in order. Anything amiss is a `ValueError`, raised before memory is taken for it."""

    def __init__(self, data: Buffer) -> None:
        self._rest = memoryview(data)

    def take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self._rest):
            raise ValueError("it is cut off")
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def fields(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def count(self) -> int:
        return self.fields("q")[0]

    def tensor(self) -> Array:
        magic, _, _, _, rank, code, bits, lanes = self.fields(_HEADER)
        if magic != _TENSOR_MAGIC:
            raise ValueError("a tensor does not start with TVM's mark")
        if lanes != 1 or (code, bits) not in _DTYPES:
            raise ValueError(f"a tensor has type code {code}, with {lanes} lanes of {bits} bits")
        shape, dtype = np.frombuffer(self.take(8 * rank), "<i8").tolist(), _DTYPES[code, bits]
        data = self.take(self.count())
        if min(shape, default=0) < 0 or len(data) != math.prod(shape[:64]) * dtype.itemsize:
            raise ValueError(f"{len(data)} bytes do not make a {dtype}{shape[:64]}")
        return np.frombuffer(data, dtype).reshape(shape).copy()  # the copy is aligned


def read_tensor(data: Buffer) -> Array:
    return _Cursor(data).tensor()


def read_params(data: Buffer) -> dict[str, Array]:
    cursor = _Cursor(data)
    cursor.take(len(PARAMS_MAGIC) + 8)
    names = [str(cursor.take(cursor.count()), "utf-8") for _ in range(cursor.count())]
    if cursor.count() != len(names):
        raise ValueError("its names and tensors differ in number")
    return {name: cursor.tensor() for name in names}


def tensor_bytes(array: Array) -> bytes:
    code_and_bits: Any = _code_and_bits(array.dtype)
    header = _TENSOR_MAGIC, 0, _CPU, 0, array.ndim, *code_and_bits, 1
    return struct.pack(f"<{_HEADER}{array.ndim}qq", *header, *array.shape, array.nbytes) + array.tobytes()
