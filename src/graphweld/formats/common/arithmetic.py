"""Rounding divisions, signs, roots, running totals and ranges."""

from __future__ import annotations

import math
from typing import Any

from graphweld import ops
from graphweld.formats.tables import as_python
from graphweld.ir import Value, dims
from graphweld.ir.types import FLOATS
from graphweld.ops.operands import axis_of
from graphweld.ops.precision import rounded_once
from graphweld.ops.reductions import identity


def floor_mod(a: Value, b: Value) -> Value:
    """The remainder with the sign of the divisor."""
    rest = ops.rem(a, b)
    return ops.select(ops.not_equal(rest, 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def floor_divide(a: Value, b: Value) -> Value:
    return (
        ops.floor(rounded_once(ops.div)(a, b))
        if a.dtype in FLOATS
        else a / b - ops.cast(ops.not_equal(ops.rem(a, b), floor_mod(a, b)), a.dtype)
    )


def sign(x: Value) -> Value:
    flat = ops.trunc(x) if x.dtype in FLOATS else x  # keeps a zero or a NaN, but has no slope
    return ops.select(x > 0, ops.scalar(1, x.dtype), ops.select(x < 0, ops.scalar(-1, x.dtype), flat))


def root(total: Value, degree: float = 2) -> Value:
    """The last step of a norm or a standard deviation. At 0 its slope is 0, rather than infinite, as in PyTorch."""

    def plain(x: Value) -> Value:
        return ops.sqrt(x) if degree == 2 else ops.pow(x, 1 / degree)

    is_zero = ops.equal(total, 0)
    return ops.with_slopes(plain(total), plain(ops.select(is_zero, 1, total)), ~is_zero)


def cumulate(x: Value, kind: str, axis: int, exclusive: bool, reverse: bool = False) -> Value:
    """If `exclusive`, each total leaves out its own element."""
    axis = axis_of(axis, x.rank)
    x = ops.flip(x, axis) if reverse else x
    if exclusive:
        shift = dims.minimum(x.shape[axis], 1)  # an empty axis has no element to lose
        x = ops.pad(x, [(shift, -shift) if at == axis else (0, 0) for at in range(x.rank)], identity(kind, x.dtype))
    totals = ops.cumulate(x, kind, axis)
    return ops.flip(totals, axis) if reverse else totals


def arange(first: Value, end: Value, stride: Value, dtype: Any) -> Value:
    start, stop, step = (as_python("a range's bound", ops.reshape(x, ())) for x in (first, end, stride))
    is_real = any(isinstance(bound, float) for bound in (start, stop, step))
    count = math.ceil((stop - start) / step) if is_real else -((start - stop) // step)
    return ops.cast(ops.iota(dims.maximum(count, 0)), dtype) * step + start
