"""MIL's names for element types. Integers narrower than a byte are held in a byte each."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from graphweld.formats.tables import choose
from graphweld.ir import Array, DType
from graphweld.ir.types import BF16, BOOL, F16, F32, F64, I8, INTEGERS, U8

_DTYPES = {"fp16": F16, "bf16": BF16, "fp32": F32, "fp64": F64, "bool": BOOL}
_DTYPES |= {dtype.name: dtype for dtype in sorted(INTEGERS, key=str)}
_PACKED_BITS = {"int4": 4, "uint1": 1, "uint2": 2, "uint3": 3, "uint4": 4, "uint6": 6}


def dtype_named(name: str) -> DType:
    return choose("dtype", name, _DTYPES)


def element_named(dtype: DType) -> str:
    return next(name for name, named in _DTYPES.items() if named == dtype)


def dtype_holding(element: str) -> DType:
    """The type in which the graph holds elements of a MIL type."""
    if element in _PACKED_BITS:
        return U8 if element.startswith("u") else I8
    return dtype_named(element)


def stored_size(element: str, shape: tuple[int, ...]) -> int:
    """How many bytes a tensor takes in a file."""
    return (math.prod(shape) * _PACKED_BITS.get(element, 8 * dtype_holding(element).itemsize) + 7) // 8


def from_bytes(data: Any, element: str, shape: tuple[int, ...]) -> Array:
    """The tensor in a buffer of `stored_size` bytes: a view of it, unless its elements are packed or misaligned."""
    dtype = dtype_holding(element)
    if (bits := _PACKED_BITS.get(element)) is None:
        array = np.frombuffer(data, dtype).reshape(shape)
        return array if array.flags.aligned else array.copy()
    return _unpack(np.frombuffer(data, U8), bits, math.prod(shape), dtype).reshape(shape)


def _unpack(packed: Array, bits: int, count: int, dtype: DType) -> Array:
    """The first `count` fields of `bits` each, which fill the bytes from their lowest bit."""
    width = math.lcm(bits, 8) // 8  # bytes after which a field starts on a byte again
    groups = np.pad(packed, (0, -packed.size % width)).reshape(-1, width)
    fields = np.empty((len(groups), 8 * width // bits), U8)
    for at in range(fields.shape[1]):
        byte, shift = divmod(at * bits, 8)
        fields[:, at] = groups[:, byte] >> shift
        if shift + bits > 8:
            fields[:, at] |= groups[:, byte + 1] << (8 - shift)
    fields <<= 8 - bits
    result = fields.view(dtype).ravel()[:count]
    result >>= 8 - bits  # this drops the neighbours' bits, and extends the sign of a signed type
    return result
