"""Primitives that work element by element. A call broadcasts its operands and accepts Python numbers and sizes.

A definition holds the NumPy function, the element types, the derivative for each operand (PyTorch's, at a tie or a
pole) and the cost. Every back end needs a kernel for each. An operation that needs none is a `composite`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from graphweld.errors import GraphError, RunError
from graphweld.ir import Array, DType, Op, TensorType, Value, current
from graphweld.ir.types import (
    BF16,
    BOOL,
    DTYPES,
    F16,
    F32,
    F64,
    FLOATS,
    I8,
    I32,
    I64,
    INTEGERS,
    NARROW_FLOATS,
    NUMBERS,
    U8,
    U32,
    U64,
    UNSIGNED,
    as_dtype,
    extremes,
)
from graphweld.ops.arithmetic import Arithmetic, Elementwise, arithmetic, as_values, broadcast_together
from graphweld.ops.operands import common_dtype
from graphweld.ops.samples import Sample, bools, floats, ints
from graphweld.ops.sources import scalar

_BITS = INTEGERS | {BOOL}

DIVISION_PROBLEM = "integer division by zero"
DIVISION_REMEDY = "Check the values that reach this divisor."


def _nonzero(divisor: Array) -> Array:
    if not divisor.all():
        raise RunError(DIVISION_PROBLEM, remedy=DIVISION_REMEDY)
    return divisor


def _divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype in FLOATS else (a - np.fmod(a, _nonzero(b))) // b


def _remainder(a: Array, b: Array) -> Array:
    return np.fmod(a, b if a.dtype in FLOATS else _nonzero(b))


def _power(a: Array, b: Array) -> Array:
    if a.dtype in FLOATS:
        return np.power(a, b)
    # A negative power of an integer truncates to 0, unless the base is 1 or -1.
    return np.where((b < 0) & (np.abs(a) != 1), 0, np.power(a, np.where(b < 0, b & 1, b))).astype(a.dtype)


def _sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _from_math(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return lambda x: np.fromiter(map(function, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def _share(g: Value, wins: Value, loses: Value) -> Value:
    """All of `g`, none of it, or half in a tie."""
    return select(wins, g, select(loses, 0, 0.5 * g))


def _first_if(is_first: Value, a: Value, b: Value) -> Value:
    """NaN wins."""
    return select(is_first | not_equal(a, a) if a.dtype in FLOATS else is_first, a, b)


def _squared_radius(a: Value, b: Value) -> Value:
    """Infinite at the origin, where the angle has no slope."""
    total = a * a + b * b
    return select(equal(total, 0), math.inf, total)


def _bell(x: Value) -> Value:
    return 2 / math.sqrt(math.pi) * exp(-(x * x))


add = Arithmetic("add", 2, np.add, NUMBERS, lambda g, y, a, b: g, lambda g, y, a, b: g)
sub = Arithmetic("sub", 2, np.subtract, NUMBERS, lambda g, y, a, b: g, lambda g, y, a, b: -g)
mul = Arithmetic("mul", 2, np.multiply, NUMBERS, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
# Integers round toward zero.
div = Arithmetic(
    "div", 2, _divide, NUMBERS, lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (y / b), domain=(1, 9), cost=6
)
pow: Arithmetic = Arithmetic(
    "pow",
    2,
    _power,
    NUMBERS,
    lambda g, y, a, b: select(equal(b, 0), 0, g * (b * pow(a, select(equal(b, 0), 1, b - 1)))),
    lambda g, y, a, b: g * (y * log(select(equal(a, 0) & (b >= 0), 1, a))),
    domain=(0, 3),
    cost=40,
)
neg = Arithmetic("neg", 1, np.negative, NUMBERS, lambda g, y, x: -g, expansion=lambda x: x * -1)
floor = Arithmetic("floor", 1, np.floor, FLOATS)
ceil = Arithmetic("ceil", 1, np.ceil, FLOATS, expansion=lambda x: -floor(-x))
trunc = Arithmetic("trunc", 1, np.trunc, FLOATS, expansion=lambda x: select(x < 0, ceil(x), floor(x)))
sqrt = Arithmetic("sqrt", 1, np.sqrt, FLOATS, lambda g, y, x: g / (2 * y), domain=(0, 9), cost=6)
exp = Arithmetic("exp", 1, np.exp, FLOATS, lambda g, y, x: g * y, cost=16)
log: Arithmetic = Arithmetic("log", 1, np.log, FLOATS, lambda g, y, x: g / x, domain=(0, 9), cost=16)
tanh = Arithmetic("tanh", 1, np.tanh, FLOATS, lambda g, y, x: g * (1 - y * y), cost=16)
sin: Arithmetic = Arithmetic("sin", 1, np.sin, FLOATS, lambda g, y, x: g * cos(x), cost=40)
cos: Arithmetic = Arithmetic("cos", 1, np.cos, FLOATS, lambda g, y, x: -g * sin(x), cost=40)

equal: Arithmetic = Arithmetic("equal", 2, np.equal, DTYPES, compares=True)
not_equal = Arithmetic("not_equal", 2, np.not_equal, DTYPES, compares=True, expansion=lambda a, b: ~equal(a, b))
less = Arithmetic("less", 2, np.less, DTYPES, compares=True)
less_equal = Arithmetic(
    "less_equal", 2, np.less_equal, DTYPES, compares=True, expansion=lambda a, b: (a < b) | equal(a, b)
)

bit_and = Arithmetic("bit_and", 2, np.bitwise_and, _BITS)
bit_or = Arithmetic("bit_or", 2, np.bitwise_or, _BITS)
bit_xor = Arithmetic("bit_xor", 2, np.bitwise_xor, _BITS, expansion=lambda a, b: (a | b) & ~(a & b))
bit_not = Arithmetic("bit_not", 1, np.invert, _BITS, expansion=lambda x: equal(x, False) if x.dtype == BOOL else -1 - x)
# A shift by a negative amount, or by the width or more, shifts everything out.
shift_left = Arithmetic("shift_left", 2, np.left_shift, INTEGERS, domain=(-1, 5))
shift_right = Arithmetic("shift_right", 2, np.right_shift, INTEGERS, domain=(-1, 5))


@arithmetic(np.rint, FLOATS)
def round(x: Value) -> Value:
    """Ties go to even."""
    below = floor(x)
    is_odd = floor(below * 0.5) * 2 < below
    return select(select(is_odd, x - below >= 0.5, x - below > 0.5), below + 1, below)


@arithmetic(
    _remainder, NUMBERS, lambda g, y, a, b: g, lambda g, y, a, b: -g * round((a - y) / b), domain=(1, 9), cost=40
)
def rem(a: Value, b: Value) -> Value | None:
    """Has the sign of the dividend, as C's fmod."""
    return None if a.dtype in FLOATS else a - a / b * b


@arithmetic(np.maximum, DTYPES, lambda g, y, a, b: _share(g, a > b, a < b), lambda g, y, a, b: _share(g, b > a, b < a))
def maximum(a: Value, b: Value) -> Value:
    return _first_if(a > b, a, b)


@arithmetic(np.minimum, DTYPES, lambda g, y, a, b: _share(g, a < b, a > b), lambda g, y, a, b: _share(g, b < a, b > a))
def minimum(a: Value, b: Value) -> Value:
    return _first_if(a < b, a, b)


@arithmetic(np.abs, NUMBERS, lambda g, y, x: select(x > 0, g, select(x < 0, -g, 0)))
def abs(x: Value) -> Value:
    return x if x.dtype in UNSIGNED else maximum(x, -x)


@arithmetic(np.expm1, FLOATS, lambda g, y, x: g * exp(x), cost=16)
def expm1(x: Value) -> Value:
    """tanh keeps the digits of a small result, which `exp(x) - 1` would lose."""
    grown = exp(x)
    return select(abs(x) < 1, tanh(x * 0.5) * (grown + 1), grown - 1)


@arithmetic(np.log1p, FLOATS, lambda g, y, x: g / (1 + x), domain=(0, 9), cost=16)
def log1p(x: Value) -> Value:
    """The quotient makes up for the rounding of `1 + x`."""
    rounded = x + 1
    corrected = select(equal(rounded, 1), x, log(rounded) * (x / (rounded - 1)))
    return select(x < 1, corrected, log(rounded))


@arithmetic(_sigmoid, FLOATS, lambda g, y, x: g * (y * (1 - y)), cost=16)
def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


@arithmetic(_from_math(math.erf), FLOATS, lambda g, y, x: g * _bell(x), cost=16)
def erf(x: Value) -> Value:
    """A series with no cancellation, and enough terms for float64 up to 6, from where the result is 1."""
    near = minimum(maximum(x, -6), 6)
    square = near * near
    total = scalar(1, x.dtype)
    for term in range(110, 0, -1):
        total = total * square / (term + 0.5) + 1
    return total * near * exp(-square) * (2 / math.sqrt(math.pi))


@arithmetic(_from_math(math.erfc), FLOATS, lambda g, y, x: -g * _bell(x), cost=16)
def erfc(x: Value) -> Value:
    """Far out, where `1 - erf(x)` has no digits left, Laplace's continued fraction converges fast."""
    far = maximum(x, 2)
    fraction = far
    for term in range(48 if x.dtype == F64 else 14, 0, -1):
        fraction = far + term / 2 / fraction
    return select(x > 2, exp(-(far * far)) / (fraction * math.sqrt(math.pi)), 1 - erf(x))


@arithmetic(
    np.arctan2,
    FLOATS,
    lambda g, y, a, b: g * b / _squared_radius(a, b),
    lambda g, y, a, b: -g * a / _squared_radius(a, b),
    cost=40,
)
def atan2(y: Value, x: Value) -> Value:
    """Leaves only `atan2(ratio, 1)`, the arc tangent. A reciprocal shows the sign of a zero."""
    is_left, is_below = ((side < 0) | (1 / side < 0) for side in (x, y))
    ratio = select(equal(y, 0) & equal(x, 0), 0, abs(y / x))
    is_diagonal = equal(abs(y), abs(x)) & not_equal(x, 0)
    acute = atan2(select(is_diagonal, 1, ratio), 1)
    angle = select(is_left, math.pi - acute, acute)
    return select(is_below, -angle, angle)


class Select(Elementwise):
    """`a` where the condition holds, else `b`."""

    vjps = (None, lambda g, y, c, a, b: select(c, g, 0), lambda g, y, c, a, b: select(c, 0, g))

    def __call__(self, condition: Value, a: Any, b: Any) -> Value:
        return current().emit(self, broadcast_together([condition, *as_values([a, b])]))[0]

    def infer(self, condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
        common_dtype(self, [condition], {BOOL})
        return self.result_type([condition, a, b], common_dtype(self, [a, b], DTYPES))

    def evaluate(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)

    def samples(self) -> Iterable[Sample]:
        return Sample(bools(3, 19), floats(19), floats(3, 1)), Sample(bools(), ints(33), 7)


class Cast(Elementwise):
    """Converts values. Floats round to nearest even, and integers wrap.

    A float becomes an integer by truncation, saturating at 32 or 64 bits and then wrapping; NaN becomes 0.
    """

    vjps = (lambda g, y, x: cast(g, x.dtype),)

    def __call__(self, x: Value, dtype: Any) -> Value:
        return x if x.dtype == as_dtype(dtype) else current().emit(self, [x], dtype=as_dtype(dtype))[0]

    def infer(self, x: TensorType, *, dtype: DType) -> TensorType:
        return TensorType(x.shape, dtype)

    def evaluate(self, x: Array, *, dtype: DType) -> Array:
        if x.dtype in NARROW_FLOATS or (dtype == BF16 and x.dtype != F32):
            x = x.astype(F32)
        if x.dtype not in FLOATS or dtype not in INTEGERS:
            return x.astype(dtype)
        wide = saturation_type(dtype)
        low, high = extremes(wide)
        inside = np.where((x > low) & (x < high + 1.0), x, 0).astype(wide)
        return np.where(x >= high + 1.0, wide.type(high), np.where(x <= low, wide.type(low), inside)).astype(dtype)

    def samples(self) -> Iterable[Sample]:
        for target in (F16, BF16, F64, I32, I64, U8, U64, BOOL):
            yield Sample(floats(35, low=-300, high=300), target)
        for source in (I64, I8, U32):
            yield from (Sample(ints(35, low=0, high=127, dtype=source), target) for target in (F32, F16, I32, BOOL))
        yield from (Sample(floats(35, dtype=source), target) for source, target in ((F64, F16), (BF16, F16)))
        yield Sample(bools(35), F32)


def saturation_type(dtype: DType) -> DType:
    """The integer type at whose limits a float saturates on its way to `dtype`."""
    return dtype if dtype.itemsize >= 4 else I32


class Bitcast(Elementwise):
    """The same bits as another type of the same width."""

    def __call__(self, x: Value, dtype: Any) -> Value:
        return x if x.dtype == as_dtype(dtype) else current().emit(self, [x], dtype=as_dtype(dtype))[0]

    def infer(self, x: TensorType, *, dtype: DType) -> TensorType:
        if x.dtype.itemsize != dtype.itemsize or BOOL in (x.dtype, dtype):
            raise GraphError(f"cannot read the bits of {x.dtype} as {dtype}")
        return TensorType(x.shape, dtype)

    def evaluate(self, x: Array, *, dtype: DType) -> Array:
        return x.view(dtype)

    def samples(self) -> Iterable[Sample]:
        return (Sample(floats(19), I32),)


select: Select = Select("select")
cast: Cast = Cast("cast")
bitcast = Bitcast("bitcast")

ARITHMETIC = tuple(op for op in Op.by_name.values() if isinstance(op, Arithmetic))
