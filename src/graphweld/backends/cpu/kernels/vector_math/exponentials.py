"""exp and its relatives. Each writes x as n ln 2 + r, so that exp(x) is 2^n exp(r) for a small r."""

from __future__ import annotations

from collections.abc import Sequence

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.kernels.vector_math.coefficients import (
    EXP,
    EXPM1,
    LN2,
    TANH,
    TANH_DENOMINATOR,
    TANH_REACHES_ONE,
)
from graphweld.backends.cpu.kernels.vector_math.floats import (
    BIAS,
    FRACTION_BITS,
    exact_sum,
    nearest_multiple,
    polynomial,
    power_of_two,
)
from graphweld.backends.cpu.loops import Reg
from graphweld.ir.types import F32, F64

_VANISHES_BELOW = {F32: -104.0, F64: -745.2}
_OVERFLOWS_AT = {F32: 89.0, F64: 710.0}
_NEGLIGIBLE_BELOW = -40.0  # where exp(x) is lost beside 1
_SPARE = {F32: 24, F64: 53}  # powers of two that lift the smallest denormal into the normal range


def _unless(vanishes: Reg, x: Reg) -> Reg:
    """Used on the argument as well as the result, since an underflow costs some processors a hundred cycles."""
    return k.select(vanishes, 0, x)


def exp(x: Reg, correction: Reg | None = None) -> Reg:
    """exp(x + correction), where the correction is about as small as the rounding error of x."""
    dtype, vanishes = x.dtype, x < _VANISHES_BELOW[x.dtype]
    r, n = nearest_multiple(_unless(vanishes, k.minimum(x, _OVERFLOWS_AT[dtype])), LN2[dtype], 2 * BIAS[dtype])
    near_one = polynomial(r if correction is None else r + correction, EXP[dtype])
    half = n >> 1  # 2^n itself is out of range at both ends
    return _unless(vanishes, near_one * power_of_two(half, dtype) * power_of_two(n - half, dtype))


def precise_exp(x: Reg, correction: Reg) -> Reg:
    """exp(x + correction) in float64, with the large terms added exactly so that only the last step rounds."""
    (ln2, ln2_rest), vanishes = LN2[F64], x < _VANISHES_BELOW[F64]
    x = _unless(vanishes, k.minimum(x, _OVERFLOWS_AT[F64]))
    r, n = nearest_multiple(x, [ln2], 2 * BIAS[F64])
    r, rest = exact_sum(r, k.fma(k.round((x - r) * (1 / ln2)), -ln2_rest, correction))
    head, lost = exact_sum(r, 1)
    near_one = head + k.fma(r * r, polynomial(r, EXPM1[F64]), k.fma(rest, head, lost))
    half = n >> 1
    return _unless(vanishes, near_one * power_of_two(half, F64) * power_of_two(n - half, F64))


def exp_nonpositive(x: Reg, correction: Reg | None = None) -> Reg:
    """The same value as `exp` in fewer instructions, for an x that is at most 0 or NaN, as in a softmax."""
    dtype, spare = x.dtype, _SPARE[x.dtype]
    # At the clamp, the power's exponent field is 0. That makes the result 0 with no underflow.
    r, n = nearest_multiple(k.maximum(x, -(BIAS[dtype] + spare) * sum(LN2[dtype])), LN2[dtype], BIAS[dtype] + spare)
    lowered = [coefficient * 2.0**-spare for coefficient in map(dtype.type, EXP[dtype])]
    return polynomial(r if correction is None else r + correction, lowered) * power_of_two(n, dtype)


def expm1(x: Reg) -> Reg:
    dtype = x.dtype
    clamped = k.minimum(k.maximum(x, _NEGLIGIBLE_BELOW), _OVERFLOWS_AT[dtype])
    r, n = nearest_multiple(clamped, LN2[dtype], BIAS[dtype] - 1)
    half_scale = power_of_two(n, dtype)  # the whole of 2^n can overflow before the result does
    result = 2 * k.fma(half_scale, k.fma(r * r, polynomial(r, EXPM1[dtype]), r), half_scale - 0.5)
    return k.select(abs(x) < 2.0 ** -(FRACTION_BITS[dtype] + 1), x, result)


def sigmoid(x: Reg) -> Reg:
    """1 / (1 + exp(-x)), with both halves scaled down so that the denominator overflows only where the result is 0."""
    dtype, spare = x.dtype, _SPARE[x.dtype]
    clamped = k.maximum(k.minimum(x, -_NEGLIGIBLE_BELOW), -(BIAS[dtype] + 1 + spare) * sum(LN2[dtype]))
    r, n = nearest_multiple(clamped, [-piece for piece in LN2[dtype]], BIAS[dtype] - spare)
    mirrored = [coefficient * (-1) ** power for power, coefficient in enumerate(EXP[dtype])]
    return 2.0**-spare / k.fma(polynomial(r, mirrored), power_of_two(n, dtype), 2.0**-spare)


def tanh(x: Reg) -> Reg:
    if x.dtype == F32:
        return saturating_rational(x, TANH_REACHES_ONE, TANH[F32], TANH_DENOMINATOR[F32])
    growth = expm1(2 * k.minimum(abs(x), -_NEGLIGIBLE_BELOW / 2))
    return k.copysign(growth / (growth + 2), x)


def saturating_rational(x: Reg, limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Reg:
    """x P(x²) / Q(x²). `limit` is the first float at which that rounds to 1, so the result needs no clamp."""
    x = k.maximum(k.minimum(x, limit), -limit)
    square = x * x
    return x * polynomial(square, numerator) / polynomial(square, denominator)
