"""sin, cos and atan2."""

from __future__ import annotations

import functools
from fractions import Fraction

import numpy as np

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.kernels.vector_math.coefficients import ATAN, COS, HALF_PI, SIN, TWO_OVER_PI
from graphweld.backends.cpu.kernels.vector_math.floats import (
    BIAS,
    FRACTION_BITS,
    bits,
    exact_product,
    exact_sum,
    is_nan,
    nearest_multiple,
    out_of_line,
    polynomial,
    power_of_two,
    shifter,
)
from graphweld.backends.cpu.loops import Reg
from graphweld.ir import Array
from graphweld.ir.types import F32, F64, I32

_LARGE = {F32: 2.0**16, F64: 2.0**40}  # beyond this, three floats hold too little of pi / 2
_OCTAVES_PER_ROW, _PIECES_PER_ROW = 16, 4


@out_of_line
def sin(x: Reg) -> Reg:
    return k.select(k.equal(x, 0), x, _sine(x, 0))


@out_of_line
def cos(x: Reg) -> Reg:
    return _sine(x, 1)


def _sine(x: Reg, quarter_turns: int) -> Reg:
    """sin(x + quarter_turns * pi / 2)."""
    angle, quadrant = map(k.Var, nearest_multiple(x, HALF_PI[x.dtype]))
    large = abs(x) > _LARGE[x.dtype]
    with k.when(k.any_lane(large)):
        for variable, exact in zip((angle, quadrant), _reduce_large(k.convert(x, F64))):
            variable.value = k.select(large, k.convert(exact, variable.dtype), variable.value)
    r, turns = angle.value, quadrant.value + quarter_turns
    square = r * r
    sine = k.fma(r * square, polynomial(square, SIN[x.dtype]), r)
    cosine = k.fma(square, polynomial(square, COS[x.dtype]), 1)
    result = k.select(k.equal(turns & 1, 0), sine, cosine)
    return k.select(k.equal(turns & 2, 0), result, -result)


@functools.cache
def _quadrant_table() -> Array:
    """Row j is 2^(16 j) * 2 / pi, modulo 4, as a sum of floats."""
    two_over_pi = Fraction(int(TWO_OVER_PI, 16), 16 ** len(TWO_OVER_PI))
    pieces = []
    for octave in range(0, BIAS[F64], _OCTAVES_PER_ROW):
        rest = two_over_pi * 2**octave % 4
        for _ in range(_PIECES_PER_ROW):
            pieces.append(float(rest))
            rest -= Fraction(pieces[-1])
    return np.array(pieces, F64)


def _reduce_large(x: Reg) -> tuple[Reg, Reg]:
    """`nearest_multiple` of pi / 2 for any float64, after Payne and Hanek.

    A huge x is an integer times 2^(16 j), so the bits of 2 / pi that row j leaves out would only add whole turns.
    """
    last_place = (bits(abs(x)) >> FRACTION_BITS[F64]) - (BIAS[F64] + FRACTION_BITS[F64])
    octave = k.maximum(last_place, 0) & -_OCTAVES_PER_ROW
    scaled = x * power_of_two(BIAS[F64] - octave, F64)
    row = k.table(_quadrant_table()) + k.as_index(k.convert(octave, I32) / _OCTAVES_PER_ROW) * _PIECES_PER_ROW
    quadrant, fraction, fraction_rest = (k.Var(k.literal(0, F64, x.lanes)) for _ in range(3))
    for piece in k.loop(_PIECES_PER_ROW):
        for term in exact_product(scaled, row[piece]):
            total, lost = exact_sum(fraction.value, k.fma(k.round(term * 0.25), -4, term))
            whole = k.round(total)
            quadrant.value += whole
            fraction.value, fraction_rest.value = exact_sum(total - whole, fraction_rest.value + lost)
    high, low, _ = HALF_PI[F64]
    angle = k.fma(fraction.value, high, k.fma(fraction.value, low, fraction_rest.value * high))
    return angle, bits(quadrant.value + shifter(F64))


@out_of_line
def atan2(y: Reg, x: Reg) -> Reg:
    """The angle in the first octant, reflected into the right one."""
    high, low, _ = HALF_PI[x.dtype]
    steep = abs(y) > abs(x)
    rise, run = k.select(steep, abs(x), abs(y)), k.select(steep, abs(y), abs(x))
    slope = k.select(k.equal(rise, 0), 0, k.select(k.equal(rise, run), 1, rise / run))
    square = slope * slope
    angle = k.fma(slope * square, polynomial(square, ATAN[x.dtype]), slope)
    angle = k.select(steep, high - (angle - low), angle)
    angle = k.select(bits(x) < 0, 2 * high - (angle - 2 * low), angle)
    return k.select(is_nan(x), x, k.copysign(angle, y))
