"""pow, with the special cases of C's."""

from __future__ import annotations

import math

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.kernels.vector_math.exponentials import exp, precise_exp
from graphweld.backends.cpu.kernels.vector_math.floats import exact_product, out_of_line
from graphweld.backends.cpu.kernels.vector_math.logarithms import extended_log, log, with_edges
from graphweld.backends.cpu.loops import Reg
from graphweld.ir.types import F32, F64

_MULTIPLIED_OUT = range(-2, 5)  # beyond these exponents, the roundings add up to more than 3 ULP
_OUT_OF_RANGE = 1000  # an argument at which exp has long been 0 or infinite


def pow(x: Reg, y: Reg) -> Reg:
    exponent = None if y.literal is None else float(y.literal)
    if exponent in (0.5, -0.5):
        root = k.select(k.equal(x, -math.inf), math.inf, abs(k.sqrt(x)))
        return root if exponent == 0.5 else 1 / root
    if exponent is not None and exponent in _MULTIPLIED_OUT:
        return repeated_product(1 / x if exponent < 0 else x, abs(int(exponent)))
    return _pow(x, y)


def repeated_product(x: Reg, count: int) -> Reg:
    if count < 2:
        return x if count else k.literal(1, x.dtype, x.lanes)
    root = repeated_product(x, count // 2)
    return root * root * x if count % 2 else root * root


@out_of_line
def _pow(x: Reg, y: Reg) -> Reg:
    size, half = abs(x), y * 0.5
    whole = k.equal(k.trunc(y), y)
    result = k.select(k.equal(y, 0) | k.equal(size, 1), 1, _positive_power(size, y))
    result = k.select(whole & k.not_equal(k.trunc(half), half), k.copysign(result, x), result)
    return k.select((x < 0) & (x > -math.inf) & ~whole, math.nan, result)


def _positive_power(x: Reg, y: Reg) -> Reg:
    """exp(y log x). The argument of exp needs ten more bits than the result has."""
    if x.dtype == F32:
        return k.convert(exp(k.convert(y, F64) * log(k.convert(x, F64))), F32)
    logarithm, logarithm_rest = extended_log(x)
    product, rest = exact_product(y, with_edges(x, logarithm))
    return precise_exp(product, k.select(abs(product) < _OUT_OF_RANGE, k.fma(y, logarithm_rest, rest), 0))
