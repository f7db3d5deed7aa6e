"""erf and erfc."""

from __future__ import annotations

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.kernels.vector_math.coefficients import (
    ERF,
    ERF_DENOMINATOR,
    ERF_NEAR_ZERO,
    ERF_REACHES_ONE,
    ERFC,
    ERFC_DENOMINATOR,
)
from graphweld.backends.cpu.kernels.vector_math.exponentials import exp_nonpositive, saturating_rational
from graphweld.backends.cpu.kernels.vector_math.floats import exact_product, polynomial
from graphweld.backends.cpu.loops import Reg
from graphweld.ir.types import F32, F64

_NEAR_ZERO = 0.75  # below this, 1 - erfc(x) would cancel
_ERFC_VANISHES_AT = {F32: 10.25, F64: 27.5}


def erf(x: Reg) -> Reg:
    if x.dtype == F32:
        return saturating_rational(x, ERF_REACHES_ONE, ERF[F32], ERF_DENOMINATOR[F32])
    near_zero = k.fma(x, polynomial(x * x, ERF_NEAR_ZERO[F64]), x)
    return k.select(abs(x) < _NEAR_ZERO, near_zero, k.copysign(1 - _tail(x), x))


def erfc(x: Reg) -> Reg:
    tail = _tail(x)
    return k.select(x < 0, 2 - tail, tail)


def _tail(x: Reg) -> Reg:
    """erfc(|x|), as exp(-x²) times a rational. Rounding x² would cost up to x² ULP."""
    size = k.minimum(abs(x), _ERFC_VANISHES_AT[x.dtype])
    scaled = polynomial(size, ERFC[x.dtype]) / polynomial(size, ERFC_DENOMINATOR[x.dtype])
    return exp_nonpositive(*exact_product(size, -size)) * scaled
