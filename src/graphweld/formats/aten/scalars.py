"""PyTorch's scalars and element types, and its rules for promoting them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from graphweld import ops
from graphweld.errors import UnsupportedError
from graphweld.ir import Dim, DType, Expr, Value
from graphweld.ir.types import BF16, BOOL, F16, F32, F64, FLOATS, I8, I16, I32, I64, U8, U16, U32, U64


@dataclass(frozen=True, eq=False)
class Number:
    """A Python bool, int or float that is known only at run time, held as a bool, int64 or float64 of rank 0."""

    value: Value

    def __repr__(self) -> str:
        return f"a {self.value.dtype} that depends on data"


Scalar: TypeAlias = "int | float | Expr | Number"
Operand: TypeAlias = "Value | Scalar"
Ints: TypeAlias = list[int]
Offset: TypeAlias = "Dim | Number"  # an integer that may be negative, so that it cannot become a size
Offsets: TypeAlias = "Sequence[Offset]"
Dims: TypeAlias = "list[Dim]"
Values: TypeAlias = list[Value]

# Each element type with its ScalarType code, its name in a TorchScript type, and its name in `torch`.
_ELEMENT_TYPES = (
    (U8, 0, "Byte", "uint8"),
    (I8, 1, "Char", "int8"),
    (I16, 2, "Short", "int16"),
    (I32, 3, "Int", "int32"),
    (I64, 4, "Long", "int64"),
    (F16, 5, "Half", "float16"),
    (F32, 6, "Float", "float32"),
    (F64, 7, "Double", "float64"),
    (BOOL, 11, "Bool", "bool"),
    (BF16, 15, "BFloat16", "bfloat16"),
    (U16, 27, "UInt16", "uint16"),
    (U32, 28, "UInt32", "uint32"),
    (U64, 29, "UInt64", "uint64"),
)
DTYPE_CODES = {dtype: code for dtype, code, _, _ in _ELEMENT_TYPES}
PRINTED_DTYPES = {printed: dtype for dtype, _, printed, _ in _ELEMENT_TYPES}
ABBREVIATED_DTYPES = {  # as FX prints them
    "b8" if dtype == BOOL else "bf16" if dtype == BF16 else f"{name[0]}{8 * dtype.itemsize}": dtype
    for dtype, _, _, name in _ELEMENT_TYPES
}
PART_TYPES = {f"torch.complex{2 * bits}": f"torch.float{bits}" for bits in (16, 32, 64)}
_BY_KEY = {key: dtype for dtype, code, _, name in _ELEMENT_TYPES for key in (dtype, code, f"torch.{name}")}


def element_type(key: int | str | DType) -> DType:
    """The dtype for a ScalarType code or a name such as "torch.float32"."""
    if key not in _BY_KEY:
        raise UnsupportedError(f"the element type {key} is not supported", remedy="Use a real, unquantised type.")
    return _BY_KEY[key]


def category(dtype: DType) -> int:
    """Bools are below integers, which are below floats."""
    return 2 if dtype in FLOATS else int(dtype != BOOL)


def python_dtype(x: Operand) -> DType:
    """The dtype that holds a scalar, or a tensor's item, as exactly as Python does."""
    if isinstance(x, Value | Number):
        return (BOOL, I64, F64)[category(x.dtype if isinstance(x, Value) else x.value.dtype)]
    return BOOL if isinstance(x, bool) else F64 if isinstance(x, float) else I64


def _join(a: DType, b: DType) -> DType:
    if a == b or category(a) != category(b):
        return max(a, b, key=category)
    return (
        F32 if {a, b} == {F16, BF16} else max(a, b, key=lambda t: t.itemsize) if a in FLOATS else np.result_type(a, b)
    )


def result_type(*operands: Operand) -> DType:
    """Tensors with axes decide; those of rank 0, and after them scalars, count only if of a higher category."""
    tiers = (
        [x.dtype for x in operands if isinstance(x, Value) and x.rank],
        [x.dtype for x in operands if isinstance(x, Value) and not x.rank],
        [F32 if python_dtype(x) == F64 else python_dtype(x) for x in operands if not isinstance(x, Value)],
    )
    return max((functools.reduce(_join, tier) for tier in tiers if tier), key=category)


def convert(x: Operand, dtype: DType) -> Value:
    """Any operand as a tensor of `dtype`."""
    if isinstance(x, Value | Number):
        return ops.cast(x if isinstance(x, Value) else x.value, dtype)
    if isinstance(x, float) and dtype not in FLOATS:
        x = bool(x) if dtype == BOOL else int(x)
    return ops.scalar(x, dtype)


def promote(*operands: Operand) -> list[Value]:
    dtype = result_type(*operands)
    return [convert(x, dtype) for x in operands]


def promote_to_float(*operands: Operand) -> list[Value]:
    dtype = result_type(*operands, 0.0)
    return [convert(x, dtype) for x in operands]


def known(x: Operand) -> Any:
    """The number or size that `x` is, or None if it depends on data or is a weight."""
    if not isinstance(x, Value):
        return None if isinstance(x, Number) else x
    if (node := x.made_by(ops.constant)) and node.attrs["name"] is None and x.shape in ((), (1,)):
        return node.attrs["value"].item()
    return node.attrs["size"] if (node := x.made_by(ops.size_value)) and x.dtype == I64 else None


def item(x: Value) -> Scalar:
    """The one element of a tensor, as a scalar."""
    number = known(x)
    return Number(ops.cast(ops.reshape(x, ()), python_dtype(x))) if number is None else number
