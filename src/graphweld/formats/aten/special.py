"""The gamma function and its relatives, inverse error functions and modified Bessel functions, in float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from graphweld import ops
from graphweld.formats.aten.elementwise import binary, unary
from graphweld.formats.aten.scalars import promote_to_float
from graphweld.formats.aten.table import row
from graphweld.ir import Value
from graphweld.ir.types import F64

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B(2), B(4) and so on
_SHIFT = 10  # from here on, the series in those numbers are exact in float64
_ROOT_PI = math.sqrt(math.pi)


def _in_float64(formula: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *xs: ops.cast(formula(*(ops.cast(x, F64) for x in xs)), xs[0].dtype)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = ops.scalar(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _is_pole(x: Value) -> Value:
    return (x <= 0) & ops.equal(x, ops.floor(x))


def _log_gamma(x: Value) -> Value:
    """Stirling's series, after reflecting a negative argument and shifting a small one."""
    z = ops.select(x < 0, 1 - x, x)
    product = z
    for step in range(1, _SHIFT):
        product = product * (z + step)
    y, product = ops.select(z < _SHIFT, z + _SHIFT, z), ops.select(z < _SHIFT, product, 1)
    series = _polynomial(1 / (y * y), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]) / y
    value = (y - 0.5) * (ops.log(y) - 1) + (math.log(2 * math.pi) - 1) / 2 + series - ops.log(product)
    value = ops.select(
        x < 0, math.log(math.pi) - ops.log(ops.abs(ops.sin(math.pi * (x - ops.round(x))))) - value, value
    )
    value = ops.select(ops.equal(x, 1) | ops.equal(x, 2), 0, ops.select(_is_pole(x), math.inf, value))
    return ops.with_slopes(value, x, _digamma(x))


def _digamma(x: Value) -> Value:
    z = ops.select(x < 0, 1 - x, x)
    y, angle = z + _SHIFT, math.pi * (x - ops.round(x))
    series = _polynomial(1 / (y * y), [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))])
    value = ops.log(y) - 0.5 / y - series - sum((1 / (z + step) for step in range(1, _SHIFT)), 1 / z)
    value = ops.select(
        x < 0, ops.select(_is_pole(x), math.nan, value - math.pi * ops.cos(angle) / ops.sin(angle)), value
    )
    return ops.with_slopes(value, x, _zeta(ops.scalar(2, F64), x))


def _zeta_of_positive(s: Value, q: Value) -> Value:
    """The first terms, and the rest by the Euler-Maclaurin formula."""
    first = ops.pow(ops.unsqueeze(q, -1) + ops.cast(ops.iota(_SHIFT), F64), -ops.unsqueeze(s, -1))
    y = q + _SHIFT
    term, correction = s / y, ops.scalar(0.5, F64)
    for k, b in enumerate(_BERNOULLI, 1):
        correction = correction + term * (b / math.factorial(2 * k))
        term = term * ((s + 2 * k - 1) / y) * ((s + 2 * k) / y)
    power = ops.pow(y, 1 - s)
    return ops.reduce(first, "sum", -1) + power / (s - 1) + ops.select(power > 0, power / y * correction, 0)


def _zeta(s: Value, q: Value) -> Value:
    """Hurwitz's sum of `(q + k) ** -s`. Its terms with a negative base are the difference of two other such sums."""
    is_negative = (q < 0) & ~_is_pole(q)
    fraction = q - ops.floor(q)
    starts = ops.select(is_negative, fraction, q), *(ops.select(is_negative, 1 - x, 1) for x in (fraction, q))
    value, near, far = (_zeta_of_positive(s, start) for start in starts)
    value = ops.select(is_negative, value + ops.select(ops.equal(ops.rem(s, 2), 0), near - far, far - near), value)
    value = ops.select(is_negative & ops.not_equal(s, ops.floor(s)), math.nan, ops.select(_is_pole(q), math.inf, value))
    return ops.select(s < 1, math.nan, ops.select(ops.equal(s, 1), math.inf, value))


@row("polygamma", "special_polygamma", result="pointwise")
def polygamma(n: int, self: Value) -> Value:
    def derivative(x: Value) -> Value:
        return _zeta(ops.scalar(n + 1, F64), x) * float((-1) ** (n + 1) * math.factorial(n)) if n else _digamma(x)

    return _in_float64(derivative)(*promote_to_float(self))


def _inverse_error(inside: Value, outside: Value) -> Value:
    """The `z >= 0` at which erf is `inside` and erfc is `outside`. Whichever is smaller has all its digits.

    Halley's method refines formula 26.2.23 of Abramowitz and Stegun.
    """
    t = ops.sqrt(-2 * (ops.log(outside) - math.log(2)))
    tail = t - _polynomial(t, (2.515517, 0.802853, 0.010328)) / _polynomial(t, (1, 1.432788, 0.189269, 0.001308))
    z = ops.select(inside < 0.01, inside * (_ROOT_PI / 2), tail * math.sqrt(0.5))
    for _ in range(2):
        miss = ops.select(inside < 0.5, inside - ops.erf(z), ops.erfc(z) - outside)
        step = miss * (_ROOT_PI / 2) / ops.exp(-(z * z))
        z = z + step / (1 - z * step)
    return ops.select(ops.equal(outside, 0), math.inf, z)


def _erfinv(x: Value) -> Value:
    z = _inverse_error(ops.abs(x), 1 - ops.abs(x))
    return ops.with_slopes(ops.select(x < 0, -z, z), x, ops.exp(z * z) * (_ROOT_PI / 2))


def _normal_quantile(p: Value) -> Value:
    z = _inverse_error(ops.abs(2 * p - 1), 2 * ops.minimum(p, 1 - p))
    return ops.with_slopes(ops.select(p < 0.5, -z, z) * math.sqrt(2), p, ops.exp(z * z) * math.sqrt(2 * math.pi))


def _scaled_erfc(x: Value) -> Value:
    """Far out, where the factors of `exp(x * x) * erfc(x)` overflow, it is Laplace's continued fraction."""
    fraction = x
    for term in range(16, 0, -1):
        fraction = x + term / 2 / fraction
    value = ops.select(x > 6, 1 / (fraction * _ROOT_PI), ops.exp(x * x) * ops.erfc(x))
    return ops.with_slopes(value, x, 2 * x * value - 2 / _ROOT_PI)


def _log_normal_cdf(x: Value) -> Value:
    t = x * math.sqrt(0.5)
    value = ops.select(x < -1, ops.log(_scaled_erfc(-t) / 2) - t * t, ops.log1p(ops.erfc(t) / -2))
    return ops.with_slopes(value, x, math.sqrt(2 / math.pi) / _scaled_erfc(-t))


def _scaled_bessel(order: int, x: Value) -> Value:
    """`exp(-|x|) I(order, x)`: Poisson's integral by the midpoint rule, or far out Hankel's series."""
    size, points = ops.abs(x), 32
    angles = [math.pi * (at + 0.5) / points for at in range(points)]
    decays = ops.exp(ops.unsqueeze(ops.minimum(size, 50), -1) * ops.constant([math.cos(a) - 1 for a in angles], F64))
    near = ops.reduce(decays * ops.constant([math.sin(a) ** (2 * order) / points for a in angles], F64), "sum", -1)
    coefficients, large = [1.0], ops.maximum(size, 30)
    for k in range(1, 16):
        coefficients.append(coefficients[-1] * ((2 * k - 1) ** 2 - 4 * order) / (8 * k))
    far = _polynomial(1 / large, coefficients) / ops.sqrt(2 * math.pi * large)
    if order:
        near, far = near * ops.clip(x, -50, 50), ops.select(x < 0, -far, far)
    return ops.select(size > 40, far, near)


def bessel(order: int, x: Value) -> Value:
    value = _scaled_bessel(order, x) * ops.exp(ops.abs(x))
    return value if order else ops.with_slopes(value, x, bessel(1, x))


_FORMULAS: dict[str, Callable[[Value], Value]] = {
    "lgamma special_gammaln": _log_gamma,
    "digamma special_digamma special_psi": _digamma,
    "erfinv special_erfinv": _erfinv,
    "special_ndtri": _normal_quantile,
    "special_log_ndtr": _log_normal_cdf,
    "special_erfcx": _scaled_erfc,
    "i0 special_i0 special_modified_bessel_i0": lambda x: bessel(0, x),
    "special_i1 special_modified_bessel_i1": lambda x: bessel(1, x),
    "special_i0e": lambda x: _scaled_bessel(0, x),
    "special_i1e": lambda x: _scaled_bessel(1, x),
}
for _names, _formula in _FORMULAS.items():
    unary(_names, _in_float64(_formula))
binary("special_zeta", _in_float64(_zeta), promote_to_float)
