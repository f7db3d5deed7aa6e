"""Substitutes for elementwise operations."""

from __future__ import annotations

import math

import numpy as np

from graphweld import ops
from graphweld.formats.writing.dialect import filling
from graphweld.formats.writing.substitutes.table import substitute
from graphweld.ir import Node, Value
from graphweld.ir.types import BOOL, F32, F64, FLOATS, I64, U64, UNSIGNED


@substitute(ops.neg)
def _neg(node: Node, x: Value) -> Value:
    return x * -1


@substitute(ops.abs)
def _abs(node: Node, x: Value) -> Value:
    return x if x.dtype in UNSIGNED else ops.maximum(x, -x)


@substitute(ops.ceil)
def _ceil(node: Node, x: Value) -> Value:
    return -ops.floor(-x)


@substitute(ops.trunc)
def _trunc(node: Node, x: Value) -> Value:
    return ops.select(x < 0, ops.ceil(x), ops.floor(x))


@substitute(ops.round)
def _round(node: Node, x: Value) -> Value:
    below = ops.floor(x)
    is_odd = ops.floor(below * 0.5) * 2 < below
    return ops.select(ops.select(is_odd, x - below >= 0.5, x - below > 0.5), below + 1, below)


@substitute(ops.expm1)
def _expm1(node: Node, x: Value) -> Value:
    """tanh keeps the digits of a small result, which `exp(x) - 1` would lose."""
    grown = ops.exp(x)
    return ops.select(ops.abs(x) < 1, ops.tanh(x * 0.5) * (grown + 1), grown - 1)


@substitute(ops.log1p)
def _log1p(node: Node, x: Value) -> Value:
    """The quotient makes up for the rounding of `1 + x`."""
    rounded = x + 1
    corrected = ops.select(ops.equal(rounded, 1), x, ops.log(rounded) * (x / (rounded - 1)))
    return ops.select(x < 1, corrected, ops.log(rounded))


@substitute(ops.erf)
def _erf(node: Node, x: Value) -> Value:
    """A series with no cancellation, and enough terms for float64 up to 6, from where the result is 1."""
    near = ops.minimum(ops.maximum(x, -6), 6)
    square = near * near
    total = ops.scalar(1, x.dtype)
    for term in range(110, 0, -1):
        total = total * square / (term + 0.5) + 1
    return total * near * ops.exp(-square) * (2 / math.sqrt(math.pi))


@substitute(ops.erfc)
def _erfc(node: Node, x: Value) -> Value:
    """Far out, where `1 - erf(x)` has no digits left, Laplace's continued fraction converges fast."""
    far = ops.maximum(x, 2)
    fraction = far
    for term in range(48 if x.dtype == F64 else 14, 0, -1):
        fraction = far + term / 2 / fraction
    return ops.select(x > 2, ops.exp(-(far * far)) / (fraction * math.sqrt(math.pi)), 1 - ops.erf(x))


@substitute(ops.sigmoid)
def _sigmoid(node: Node, x: Value) -> Value:
    return 1 / (1 + ops.exp(-x))


@substitute(ops.atan2)
def _refined(node: Node, y: Value, x: Value) -> Value | None:
    """An arc tangent in float32, plus the tangent of its error, which at that size is the error."""
    if y.dtype != F64 or filling(x) != 1:
        return None
    slope = ops.minimum(ops.maximum(y, -1e300), 1e300)
    guess = ops.cast(ops.atan2(ops.cast(slope, F32), 1), F64)
    return guess + (slope * ops.cos(guess) - ops.sin(guess)) / (ops.cos(guess) + slope * ops.sin(guess))


@substitute(ops.atan2)
def _by_quadrant(node: Node, y: Value, x: Value) -> Value:
    """Leaves only `atan2(ratio, 1)`, the arc tangent. A reciprocal shows the sign of a zero."""
    is_left, is_below = ((side < 0) | (1 / side < 0) for side in (x, y))
    ratio = ops.select(ops.equal(y, 0) & ops.equal(x, 0), 0, ops.abs(y / x))
    is_diagonal = ops.equal(ops.abs(y), ops.abs(x)) & ops.not_equal(x, 0)
    acute = ops.atan2(ops.select(is_diagonal, 1, ratio), 1)
    angle = ops.select(is_left, math.pi - acute, acute)
    return ops.select(is_below, -angle, angle)


@substitute(ops.rem)
def _rem(node: Node, a: Value, b: Value) -> Value | None:
    return None if a.dtype in FLOATS else a - a / b * b


@substitute(ops.pow)
def _by_squaring(node: Node, base: Value, exponent: Value) -> Value | None:
    """Past an exponent of 63, only a base of 0, 1 or -1 has a power that fits, so only its parity matters."""
    if base.dtype != I64:
        return None
    if filling(exponent) in range(1, 5):
        return math.prod([base] * (filling(exponent) - 1), start=base)
    rest = ops.select((exponent < 0) | (exponent > 63), ops.abs(ops.rem(exponent, 2)) + 62, exponent)
    result, square = ops.full(base.shape, 1, I64), base
    for _ in range(6):
        result = ops.select(ops.equal(ops.rem(rest, 2), 1), result * square, result)
        rest, square = rest / 2, square * square
    return ops.select((exponent < 0) & ops.not_equal(ops.abs(base), 1), 0, result)


@substitute(ops.maximum, ops.minimum)
def _extreme(node: Node, a: Value, b: Value) -> Value:
    is_first = a > b if node.op is ops.maximum else a < b
    return ops.select(is_first | ops.not_equal(a, a) if a.dtype in FLOATS else is_first, a, b)


@substitute(ops.not_equal)
def _not_equal(node: Node, a: Value, b: Value) -> Value:
    return ~ops.equal(a, b)


@substitute(ops.less_equal)
def _less_equal(node: Node, a: Value, b: Value) -> Value:
    return (a < b) | ops.equal(a, b)


@substitute(ops.bit_xor)
def _xor(node: Node, a: Value, b: Value) -> Value:
    return (a | b) & ~(a & b)


@substitute(ops.bit_not)
def _not(node: Node, x: Value) -> Value:
    return ops.equal(x, False) if x.dtype == BOOL else -1 - x


@substitute(ops.shift_right)
def _shift_as_signed(node: Node, x: Value, amount: Value) -> Value | None:
    """The mask clears the copies of the sign."""
    if x.dtype != U64 or (count := filling(amount)) not in range(1, 64):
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
