"""Logarithms. Each writes x as 2^n (1 + f) for a small f; log(1 + f) is 2 atanh(s), where s is f / (2 + f)."""

from __future__ import annotations

import math
from fractions import Fraction

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.kernels.vector_math.coefficients import LN2, LOG, LOG_TAIL
from graphweld.backends.cpu.kernels.vector_math.floats import (
    BIAS,
    FRACTION_BITS,
    bits,
    bits_of,
    exact_product,
    exact_sum,
    polynomial,
)
from graphweld.backends.cpu.loops import Reg
from graphweld.ir.types import F64, I32

_TWO_THIRDS = (2 / 3, float(Fraction(2, 3) - Fraction(2 / 3)))


def _split(x: Reg) -> tuple[Reg, Reg]:
    """n and f, with 1 + f within a factor of sqrt(2) of 1."""
    dtype, width = x.dtype, FRACTION_BITS[x.dtype]
    denormal = x < 2.0 ** (1 - BIAS[dtype])
    normal = bits(k.select(denormal, x * 2.0**width, x))
    exponent = (normal - bits_of(math.sqrt(0.5), dtype)) >> width
    n = k.convert(k.convert(exponent, I32), dtype)  # AVX2 cannot convert a vector of int64
    return k.select(denormal, n - width, n), k.bitcast(normal - (exponent << width), dtype) - 1


def with_edges(x: Reg, logarithm: Reg) -> Reg:
    """Corrects a logarithm of x wherever x is not positive and finite."""
    edge = k.select(k.equal(x, 0), -math.inf, k.select(x < 0, math.nan, x))
    return k.select((x > 0) & (x < math.inf), logarithm, edge)


def log(x: Reg, correction: Reg | None = None) -> Reg:
    """log(x) + correction, where the correction is about as small as the rounding error of 1."""
    (n, f), (ln2, ln2_rest) = _split(x), LN2[x.dtype]
    s = f / (2 + f)
    square = s * s
    rest = n * ln2_rest if correction is None else k.fma(n, ln2_rest, correction)
    rest = k.fma(s, k.fma(square, polynomial(square, LOG[x.dtype]), -f), rest)  # 2s is f - sf, and f is exact
    return with_edges(x, k.fma(n, ln2, f + rest))


def log1p(x: Reg) -> Reg:
    rounded = 1 + x
    return k.select(k.equal(rounded, 1), x, log(rounded, (x - (rounded - 1)) / rounded))


def extended_log(x: Reg) -> tuple[Reg, Reg]:
    """The logarithm of a positive, finite float64 as a sum of two, good to about 64 bits."""
    (n, f), (ln2, ln2_rest) = _split(x), LN2[F64]
    divisor, divisor_rest = exact_sum(f, 2)
    s = f / divisor
    s_rest = k.fma(-s, divisor_rest, k.fma(-s, divisor, f)) / divisor
    square, square_rest = exact_product(s, s)
    cube, cube_rest = exact_product(square, s)
    cube_rest = k.fma(square_rest, s, cube_rest)

    # n ln 2 + 2s + 2s³/3 + s⁵ P(s²), with the roundings of the first three terms made good.
    cubic, rest = exact_product(cube, _TWO_THIRDS[0])
    rest = k.fma(cube, _TWO_THIRDS[1], k.fma(cube_rest, _TWO_THIRDS[0], rest))
    rest = k.fma(2 * s_rest, k.fma(square, square, square) + 1, rest)  # the slope of 2 atanh(s) is 2 / (1 - s²)
    total, total_rest = exact_product(n, ln2)
    rest += k.fma(n, ln2_rest, total_rest)
    for term in (2 * s, cubic, cube * square * polynomial(square, LOG_TAIL[F64])):
        total, lost = exact_sum(total, term)
        rest += lost
    return total, rest
