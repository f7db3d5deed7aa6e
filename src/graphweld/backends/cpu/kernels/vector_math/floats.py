"""The pieces that the approximations are built from: a float's fields, polynomials, and arithmetic without rounding."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.loops import Reg
from graphweld.ir import DType
from graphweld.ir.types import F32, F64, I32, I64

FRACTION_BITS = {F32: 23, F64: 52}
BIAS = {F32: 127, F64: 1023}
_SAME_WIDTH = {F32: I32, F64: I64}


def bits(x: Reg) -> Reg:
    return k.bitcast(x, _SAME_WIDTH[x.dtype])


def bits_of(value: float, dtype: DType) -> int:
    return int(np.array(value, dtype).view(_SAME_WIDTH[dtype]))


def is_nan(x: Reg) -> Reg:
    return k.not_equal(x, x)


def power_of_two(biased: Reg, dtype: DType) -> Reg:
    """The float whose exponent field is the low bits of `biased`."""
    return k.bitcast(biased << FRACTION_BITS[dtype], dtype)


def shifter(dtype: DType) -> float:
    """Adding this to a small float rounds it to an integer, which the low bits of the sum then hold."""
    return 1.5 * 2 ** FRACTION_BITS[dtype]


def nearest_multiple(x: Reg, step: Sequence[float], offset: int = 0) -> tuple[Reg, Reg]:
    """For the n that is nearest to x / step: x - n * step, and an integer with n + offset in its low bits.

    The step is given as a sum of floats, since one float's rounding error would be multiplied by n.
    """
    shift = shifter(x.dtype) + offset
    shifted = k.fma(x, 1 / sum(step), shift)
    n = shifted - shift
    for piece in step:
        x = k.fma(n, -piece, x)
    return x, bits(shifted)


def polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    result = k.literal(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = k.fma(result, x, coefficient)
    return result


def exact_sum(a: Reg, b: Any) -> tuple[Reg, Reg]:
    """The rounded sum, and what rounding left out."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def exact_product(a: Reg, b: Any) -> tuple[Reg, Reg]:
    """The rounded product, and what rounding left out."""
    product = a * b
    return product, k.fma(a, b, -product)


def out_of_line(generate: Callable[..., Reg]) -> Callable[..., Reg]:
    """Makes a long generator into a call, so that a model compiles it once for each dtype and width."""

    @functools.cache
    def callee(dtype: DType, lanes: int, arity: int) -> k.Function:
        @k.function(f"{generate.__name__.strip('_')}_{dtype}x{lanes}", [dtype])
        def function(slots: k.Pointer) -> None:
            slots[k.lane(lanes)] = generate(*(slots[at * lanes + k.lane(lanes)] for at in range(arity)))

        return function

    @functools.wraps(generate)
    def call(*operands: Reg) -> Reg:
        dtype, lanes = operands[0].dtype, max(operand.lanes for operand in operands)
        slots = k.stack(dtype, len(operands) * lanes)
        for at, operand in enumerate(operands):
            slots[at * lanes + k.lane(lanes)] = operand
        k.call(callee(dtype, lanes, len(operands)), slots)
        return slots[k.lane(lanes)]

    return call
