"""The casts that autocast makes. An exported graph leaves them out, and records only the types of the results."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from graphweld.formats.aten.creation import to_dtype
from graphweld.formats.aten.tensors import Tensor
from graphweld.ir import DType
from graphweld.ir.types import F32, NARROW_FLOATS

# What autocast runs in 16 bits on some device, or what is made of such operations.
_LOWERED = re.compile(
    r"_?conv(olution|_tbc|(_transpose)?[123]d)|(add|badd)?b?mm|(add)?mv|addr|matmul|linear|einsum|prelu|tensordot"
    r"|linalg_(vecdot|matmul|multi_dot)|scaled_dot_product_attention|_native_multi_head_attention|_addmm_activation"
)


def casts(name: str, results: set[DType]) -> dict[DType, DType]:
    """The type that operands of each type must get, for the operation to give floats of the types in `results`."""
    if len(results) != 1 or name.startswith("view") or name.endswith("_"):
        return {}
    (result,) = results
    if result == F32:
        return dict.fromkeys(NARROW_FLOATS, F32)
    is_lowered = result in NARROW_FLOATS and _LOWERED.fullmatch(name)
    return dict.fromkeys({F32, *NARROW_FLOATS} - {result}, result) if is_lowered else {}


def converted(argument: Any, types: Mapping[DType, DType]) -> Any:
    if isinstance(argument, Tensor) and argument.dtype in types:
        return to_dtype(argument, types[argument.dtype])
    return [converted(item, types) for item in argument] if isinstance(argument, list) and types else argument
