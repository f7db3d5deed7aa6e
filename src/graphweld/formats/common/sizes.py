"""Sizes that must be fixed, and sizes that are scaled as the source's floats round them."""

from __future__ import annotations

import math
from fractions import Fraction

from graphweld import ops
from graphweld.errors import GraphError, UnsupportedError
from graphweld.ir import Builder, Dim, DType, Expr, current, dims
from graphweld.ir.types import F32

_FINEST = 1000  # a larger denominator would leave the products of sizes little room in a writer's 32 bits


def fixed(size: Dim) -> int:
    if not isinstance(size, int):
        raise UnsupportedError(
            f"this operation needs a fixed size, not {size}", remedy="Fix it with shapes= or --shape."
        )
    return size


def scaled_size(extent: Dim, scale: float, dtype: DType) -> Dim:
    """`floor(extent * scale)` with the product in `dtype`. If no fraction says the same, each run works it out."""
    if not 0 < scale < 2**31:
        raise GraphError(f"a size cannot be scaled by {scale}", remedy="Use a positive scale.")
    if isinstance(extent, int):
        return int(dtype.type(extent) * dtype.type(scale))
    if ratio := _as_ratio(scale, dtype):
        return extent * ratio.numerator // ratio.denominator
    bound = dims.ceil_div(extent * math.ceil(64 * scale + 1), 64)
    with _outermost_knowing(extent):  # so that a loop's rows and a branch's results can have this size
        return ops.define_size(ops.scalar(extent, dtype) * scale, bound)


def _outermost_knowing(size: Expr) -> Builder:
    builder = current()
    while builder.parent and all(
        size.symbols.isdisjoint(dims.symbols(x.attrs.get("symbol", 0))) for x in builder.nodes
    ):
        builder = builder.parent
    return builder


def _as_ratio(scale: float, dtype: DType) -> Fraction | None:
    exact = Fraction(scale)
    ratio = exact.limit_denominator(_FINEST)
    if dtype == F32:  # its 24 bits hold a size times a few halves or quarters, and little more
        return ratio if ratio == exact and (ratio.denominator == 1 or ratio.numerator < 8) else None
    # A product that should be whole must not fall short by more than rounding makes up. 0.6 passes, and 0.7 does not.
    return ratio if -ratio / 2**54 <= exact - ratio <= ratio / 2**53 else None
