"""Einstein summation."""

from __future__ import annotations

from typing import Any

from graphweld.formats.aten.scalars import Values, promote
from graphweld.formats.aten.table import row
from graphweld.formats.einsum import einsum as contract
from graphweld.ir import Value


@row()
def einsum(equation: str, tensors: Values, path: Any = None) -> Value:
    return contract(equation, promote(*tensors))
