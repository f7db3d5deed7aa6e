"""MIL's names for element types."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from graphweld.formats.tables import choose
from graphweld.ir import Array, DType
from graphweld.ir.types import BF16, BOOL, F16, F32, F64, I8, INTEGERS, U8

_DTYPES = {"fp16": F16, "bf16": BF16, "fp32": F32, "fp64": F64, "bool": BOOL}
_DTYPES |= {dtype.name: dtype for dtype in sorted(INTEGERS, key=str)}
PACKED_BITS = {"int4": 4, "uint1": 1, "uint2": 2, "uint3": 3, "uint4": 4, "uint6": 6}


def dtype_named(name: str) -> DType:
    return choose("dtype", name, _DTYPES)


def element_named(dtype: DType) -> str:
    return next(name for name, named in _DTYPES.items() if named == dtype)


def dtype_holding(element: str) -> DType:
    """The type in which the graph holds elements of a MIL type."""
    if element in PACKED_BITS:
        return U8 if element.startswith("u") else I8
    return dtype_named(element)


def stored_size(element: str, shape: tuple[int, ...]) -> int:
    """How many bytes a tensor takes in a file."""
    return (math.prod(shape) * PACKED_BITS.get(element, 8 * dtype_holding(element).itemsize) + 7) // 8


def from_bytes(data: Any, element: str, shape: tuple[int, ...]) -> Array:
    """A view of a buffer of `stored_size` bytes, unless it is misaligned. Packed integers stay flat bytes."""
    array = (
        np.frombuffer(data, U8) if element in PACKED_BITS else np.frombuffer(data, dtype_named(element)).reshape(shape)
    )
    return array if array.flags.aligned else array.copy()
