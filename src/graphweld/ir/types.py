"""Element types and tensor types."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from graphweld.errors import GraphError, UnsupportedError
from graphweld.ir.dims import Dim, Expr, product

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = Any  # np.ndarray, whose stubs reject most computed indices
Shape: TypeAlias = tuple[Dim, ...]

BOOL = np.dtype(np.bool_)
I8, I16, I32, I64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
F16, F32, F64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
BF16 = np.dtype(ml_dtypes.bfloat16)

NARROW_FLOATS = frozenset((F16, BF16))
FLOATS = NARROW_FLOATS | {F32, F64}
SIGNED = frozenset((I8, I16, I32, I64))
UNSIGNED = frozenset((U8, U16, U32, U64))
INTEGERS = SIGNED | UNSIGNED
NUMBERS = FLOATS | INTEGERS
DTYPES = NUMBERS | {BOOL}

_CANONICAL = {dtype: dtype for dtype in DTYPES}


def as_dtype(spec: Any) -> DType:
    """The element type that `spec` names, in any way that NumPy understands."""
    try:
        return _CANONICAL[np.dtype(spec)]
    except (TypeError, ValueError, SyntaxError, KeyError):
        remedy = "Use bool, an 8- to 64-bit integer, float16, bfloat16, float32 or float64."
        raise UnsupportedError(f"the element type {spec} is not supported", remedy=remedy) from None


def as_shape(sizes: Iterable[Any]) -> Shape:
    return tuple([size if isinstance(size, Expr) else int(size) for size in sizes])


def extremes(dtype: DType) -> tuple[Any, Any]:
    """The lowest and the highest value of a type, infinities included."""
    if dtype in FLOATS:
        return -np.inf, np.inf
    return (False, True) if dtype == BOOL else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


@dataclass(frozen=True, slots=True, init=False)
class TensorType:
    """A shape and an element type. Layout is not part of a type; the schedule chooses it."""

    shape: Shape
    dtype: DType
    size: Dim = field(compare=False)
    is_static: bool = field(compare=False)

    def __init__(self, shape: Iterable[Any], dtype: Any = F32) -> None:
        object.__setattr__(self, "shape", sizes := as_shape(shape))
        object.__setattr__(self, "dtype", as_dtype(dtype))
        object.__setattr__(self, "size", product(sizes))
        object.__setattr__(self, "is_static", Expr not in map(type, sizes))
        for size in sizes:
            if type(size) is int and size < 0:
                raise GraphError(f"{self} has a negative size")

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"
