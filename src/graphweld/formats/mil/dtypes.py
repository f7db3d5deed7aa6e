"""MIL's names for element types."""

from graphweld.formats.tables import choose
from graphweld.ir import DType
from graphweld.ir.types import BF16, BOOL, F16, F32, F64, INTEGERS

_DTYPES = {"fp16": F16, "bf16": BF16, "fp32": F32, "fp64": F64, "bool": BOOL}
_DTYPES |= {dtype.name: dtype for dtype in sorted(INTEGERS, key=str)}


def dtype_named(name: str) -> DType:
    return choose("dtype", name, _DTYPES)
