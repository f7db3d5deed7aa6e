"""The elementwise primitives as loop IR. Lanes may hold any bits, so nothing here traps or is undefined on any."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.kernels import vector_math
from graphweld.backends.cpu.kernels.vector_math.floats import bits, is_nan, out_of_line
from graphweld.backends.cpu.kernels.vector_math.powers import repeated_product
from graphweld.backends.cpu.loops import Reg
from graphweld.ir import DType
from graphweld.ir.types import BF16, F16, F32, F64, FLOATS, INTEGERS, NARROW_FLOATS, SIGNED, U16, U32, extremes
from graphweld.ops.elementwise import saturation_type

Generator = Callable[..., Reg]


def apply(name: str, *operands: Reg) -> Reg:
    """The `Arithmetic` operation of that name, or "select". Scalar operands spread across vector ones."""
    dtype = operands[-1].dtype
    generate = _ANY_TYPE.get(name) or {F32: _FLOAT32, F64: _FLOAT64}.get(dtype, _INTEGER)[name]
    return k.splat(generate(*operands), max(operand.lanes for operand in operands))


def cast(x: Reg, dtype: DType) -> Reg:
    """What the `cast` operation gives."""
    if x.dtype == dtype:
        return x
    if x.dtype in NARROW_FLOATS:
        return cast(k.convert(x, F32), dtype)
    if dtype == BF16:
        return _round_to_bfloat16(k.convert(x, F32))
    if dtype == F16:
        return k.convert(_round_to_odd(x) if x.dtype == F64 else k.convert(x, F32), F16)
    if x.dtype in FLOATS and dtype in INTEGERS:
        x = _saturate(x, saturation_type(dtype))
    return k.convert(x, dtype)


def _round_to_bfloat16(x: Reg) -> Reg:
    pattern = k.bitcast(x, U32)
    rounded = pattern + 0x7FFF + ((pattern >> 16) & 1)
    quiet = pattern | 0x400000  # a NaN's payload may lie wholly in the half that is dropped
    return k.bitcast(k.convert(k.select(is_nan(x), quiet, rounded) >> 16, U16), BF16)


def _round_to_odd(x: Reg) -> Reg:
    """Truncates a float64 to float32 and notes any loss in the last bit, so that a second rounding comes out right."""
    nearest = k.convert(x, F32)
    back, pattern = k.convert(nearest, F64), bits(nearest)
    pattern = k.select(abs(back) > abs(x), pattern - 1, pattern)
    return k.bitcast(k.select(k.not_equal(back, x), pattern | 1, pattern), F32)


def _saturate(x: Reg, dtype: DType) -> Reg:
    low, high = extremes(dtype)
    inside = k.convert(k.select(is_nan(x), 0, k.maximum(x, float(low))), dtype)
    return k.select(x >= high + 1.0, high, inside)


def _clamp_number(x: Reg, low: Reg, high: Reg, for_nan: Reg) -> Reg:
    """`select(x > low, x, low)` is one instruction, which takes NaN for `low`."""
    x = x if low.literal == for_nan.literal else k.select(is_nan(x), for_nan, x)
    return k.minimum(k.select(x > low, x, low), high)


def _quotient(a: Reg, b: Reg) -> Reg:
    """Divides by 1 where the machine would trap. Reporting a division by zero is the caller's job."""
    signed = a.dtype in SIGNED
    if b.literal is not None:
        return a if b.literal == 0 else -a if signed and b.literal == -1 else a / b
    divisor = k.select(k.equal(b, 0), 1, b)
    if signed:
        negates = k.equal(b, -1)
        a, divisor = k.select(negates, -a, a), k.select(negates, 1, divisor)
    if a.dtype.itemsize == 8 or a.lanes == divisor.lanes == 1:
        return a / divisor
    # No target divides vectors of integers, but a float twice as wide truncates to the same quotient.
    wide = F64 if a.dtype.itemsize == 4 else F32
    return k.convert(k.convert(a, wide) / k.convert(divisor, wide), a.dtype)


def _integer_power(a: Reg, b: Reg) -> Reg:
    if b.literal is not None and b.literal >= 0:
        return repeated_product(a, int(b.literal))
    lanes, negative = max(a.lanes, b.lanes), b < 0
    result, square = k.Var(k.literal(1, a.dtype, lanes)), k.Var(a)
    exponent = k.Var(k.select(negative, b & 1, b))
    with k.repeat():
        result.value = k.select(k.equal(exponent.value & 1, 0), result.value, result.value * square.value)
        exponent.value >>= 1
        k.leave_if(~k.any_lane(exponent.value > 0))
        square.value *= square.value
    return k.select(negative & k.not_equal(abs(a), 1), 0, result.value)


def _shift(shift: Generator, a: Reg, amount: Reg) -> Reg:
    last = 8 * a.dtype.itemsize - 1
    within = k.bitcast(amount, np.dtype(f"u{a.dtype.itemsize}")) <= last
    shifted = shift(a, k.select(within, amount, last))
    return shifted if shift is operator.rshift and a.dtype in SIGNED else k.select(within, shifted, 0)


_ANY_TYPE: dict[str, Generator] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "maximum": k.maximum,
    "minimum": k.minimum,
    "equal": k.equal,
    "not_equal": k.not_equal,
    "less": operator.lt,
    "less_equal": operator.le,
    "select": k.select,
}
_INTEGER: dict[str, Generator] = {
    "div": _quotient,
    "rem": lambda a, b: a - _quotient(a, b) * b,
    "pow": _integer_power,
    "bit_and": operator.and_,
    "bit_or": operator.or_,
    "bit_xor": operator.xor,
    "bit_not": operator.invert,
    "shift_left": lambda a, b: _shift(operator.lshift, a, b),
    "shift_right": lambda a, b: _shift(operator.rshift, a, b),
}
_APPROXIMATED: dict[str, Generator] = {
    name: getattr(vector_math, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "erfc")
}
_FLOAT32: dict[str, Generator] = {
    "div": operator.truediv,
    "rem": vector_math.fmod,
    "pow": vector_math.pow,
    "floor": k.floor,
    "ceil": k.ceil,
    "trunc": k.trunc,
    "round": k.round,
    "sqrt": k.sqrt,
    "sin": vector_math.sin,
    "cos": vector_math.cos,
    "atan2": vector_math.atan2,
    "saturate": _clamp_number,
    "exp_nonpositive": vector_math.exp_nonpositive,
    **_APPROXIMATED,
}
_FLOAT64 = _FLOAT32 | {name: out_of_line(generate) for name, generate in _APPROXIMATED.items()}
