"""The `prims` operations, in which some of PyTorch's decompositions end."""

from __future__ import annotations

from typing import Any

from graphweld import ops
from graphweld.formats.aten import views
from graphweld.formats.aten.scalars import Dims, Ints, Operand, promote
from graphweld.formats.aten.table import call, row
from graphweld.ir import Dim, DType, Value

# Those that mean what an ATen operation means, with the same arguments in the same order.
_SAME = """
    abs acos add asin atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor cat ceil clone cos cosh eq erf
    erfc exp exp2 expm1 fill floor fmod ge gt isfinite le log log10 log1p log2 lt maximum minimum mul ne neg pow
    reciprocal remainder round rsqrt sign sin sinh sqrt squeeze sub tan tanh trunc var where convert_element_type
"""
_RENAMED = {"view_of": "alias", "transpose": "permute", "rev": "flip", "copy_to": "copy_", "collapse_view": "flatten"}
_RENAMED |= {"reshape": "view_copy"}


def _synonym(prim: str, name: str) -> None:
    @row(f"prims.{prim}")
    def same(*args: Any, **kwargs: Any) -> Any:
        return call(name, args, kwargs)


def _reduction(prim: str, kind: str) -> None:
    @row(f"prims.{prim}")
    def reduced(inp: Value, dims: Ints, output_dtype: None = None) -> Value:
        return ops.reduce(inp, kind, dims)


for _prim, _name in ({name: name for name in _SAME.split()} | _RENAMED).items():
    _synonym(_prim, _name)
for _prim in ("sum", "prod", "amax", "amin"):
    _reduction(_prim, _prim.removeprefix("a"))


@row("prims.div", result="pointwise")
def div(self: Operand, other: Operand) -> Value:
    return ops.div(*promote(self, other))


@row("prims.fma", result="pointwise")
def multiply_add(a: Operand, b: Operand, c: Operand) -> Value:
    x, y, z = promote(a, b, c)
    return x * y + z


@row("prims.broadcast_in_dim", result="view")
def broadcast_in_dim(a: Value, shape: Dims, broadcast_dimensions: Ints) -> Value:
    return ops.broadcast(ops.unsqueeze(a, [at for at in range(len(shape)) if at not in broadcast_dimensions]), shape)


@row("prims.split_dim", result="view")
def split_dim(a: Value, dim: int, outer_length: Dim) -> Value:
    return views.unflatten(a, dim, [outer_length, a.shape[dim] // outer_length])


@row("prims.iota")
def iota(length: Dim, start: Dim, step: Dim, dtype: DType) -> Value:
    return ops.cast(ops.iota(length) * step + start, dtype)
