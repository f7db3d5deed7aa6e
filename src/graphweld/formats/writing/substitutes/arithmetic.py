"""Substitutes for elementwise operations that suit only some operands. The general ones are in their definitions."""

from __future__ import annotations

import math

import numpy as np

from graphweld import ops
from graphweld.formats.writing.dialect import splat_of
from graphweld.formats.writing.substitutes.table import substitute
from graphweld.ir import Node, Value
from graphweld.ir.types import F32, F64, I64, U64, UNSIGNED


@substitute(ops.atan2)
def _refined(node: Node, y: Value, x: Value) -> Value | None:
    """An arc tangent in float32, plus the tangent of its error, which at that size is the error."""
    if y.dtype != F64 or splat_of(x) != 1:
        return None
    slope = ops.minimum(ops.maximum(y, -1e300), 1e300)
    guess = ops.cast(ops.atan2(ops.cast(slope, F32), 1), F64)
    return guess + (slope * ops.cos(guess) - ops.sin(guess)) / (ops.cos(guess) + slope * ops.sin(guess))


@substitute(ops.pow)
def _by_squaring(node: Node, base: Value, exponent: Value) -> Value | None:
    """Past an exponent of 63, only a base of 0, 1 or -1 has a power that fits, so only its parity matters."""
    if base.dtype != I64:
        return None
    if splat_of(exponent) in range(1, 5):
        return math.prod([base] * (splat_of(exponent) - 1), start=base)
    rest = ops.select((exponent < 0) | (exponent > 63), ops.abs(ops.rem(exponent, 2)) + 62, exponent)
    result, square = ops.full(base.shape, 1, I64), base
    for _ in range(6):
        result = ops.select(ops.equal(ops.rem(rest, 2), 1), result * square, result)
        rest, square = rest / 2, square * square
    return ops.select((exponent < 0) & ops.not_equal(ops.abs(base), 1), 0, result)


@substitute(ops.shift_right)
def _shift_as_signed(node: Node, x: Value, amount: Value) -> Value | None:
    """The mask clears the copies of the sign."""
    if x.dtype != U64 or (count := splat_of(amount)) not in range(1, 64):
        return None
    return ops.cast(ops.shift_right(ops.cast(x, I64), count) & (2 ** (64 - count) - 1), U64)


@substitute(ops.shift_left, ops.shift_right)
def _shift(node: Node, x: Value, amount: Value) -> Value:
    """By a table of powers of two. The largest is not positive in a signed type, and is never divided by."""
    bits = x.dtype.itemsize * 8
    is_signed = x.dtype not in UNSIGNED
    last = bits - 1 - (is_signed and node.op is ops.shift_right)
    is_inside = (amount >= 0) & (amount <= last)
    powers = ops.constant((np.uint64(1) << np.arange(bits, dtype=np.uint64)).astype(x.dtype))
    power = ops.gather(powers, [ops.select(is_inside, amount, 0)])
    if node.op is ops.shift_left:
        return ops.select(is_inside, x * power, 0)
    if not is_signed:
        return ops.select(is_inside, x / power, 0)
    sign = ops.cast(x < 0, x.dtype)
    return ops.select(is_inside, (x + sign) / power, 0) - sign
