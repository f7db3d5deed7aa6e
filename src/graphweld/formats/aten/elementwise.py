"""Arithmetic, comparisons and logic."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes

from graphweld import ops
from graphweld.errors import GraphError
from graphweld.formats import common
from graphweld.formats.aten.scalars import Operand, convert, known, promote, promote_to_float, result_type
from graphweld.formats.aten.table import row
from graphweld.formats.common import elementary
from graphweld.ir import DType, Expr, Value, dims
from graphweld.ir.types import BOOL, F32, FLOATS, I64, NARROW_FLOATS
from graphweld.ops.precision import rounded_once, widened, working_type

Promotion = Callable[..., list[Value]]

# ATen has these under the same names. The list both reads and writes them.
FLOAT_FUNCTIONS = (
    *(ops.sqrt, ops.exp, ops.expm1, ops.log, ops.log1p, ops.tanh),
    *(ops.sigmoid, ops.erf, ops.erfc, ops.sin, ops.cos),
)


def unary(names: str, function: Callable[[Value], Value], promotion: Promotion = promote_to_float) -> None:
    @row(*names.split(), result="pointwise")
    def apply(self: Operand) -> Value:
        return function(*promotion(self))


def binary(names: str, function: Callable[[Value, Value], Value], promotion: Promotion = promote) -> None:
    @row(*names.split(), result="pointwise")
    def apply(self: Operand, other: Operand) -> Value:
        return function(*promotion(self, other))


def _as_bools(*operands: Operand) -> list[Value]:
    return [convert(x, BOOL) for x in operands]


def _on_sizes(on_sizes: Callable[..., Any], otherwise: Callable[..., Value]) -> Callable[[Value, Value], Value]:
    """A trace does its shape arithmetic on tensors. Doing that now keeps the results usable as sizes."""

    def apply(a: Value, b: Value) -> Value:
        sizes = [known(x) if x.dtype == I64 and not x.rank else None for x in (a, b)]
        if all(isinstance(size, int | Expr) for size in sizes) and (result := on_sizes(*sizes)) is not None:
            return ops.scalar(result, I64)
        return otherwise(a, b)

    return apply


def _if_positive(function: Callable[..., dims.Dim]) -> Callable[..., dims.Dim | None]:
    return lambda a, b: function(a, b) if dims.proves(a) and dims.proves(b) and b != 0 else None


_quotient = rounded_once(ops.div)  # a 16-bit quotient is rounded before it is made whole


def _floor_divide(a: Value, b: Value) -> Value:
    rest = ops.rem(a, b)
    lower = ops.cast(ops.not_equal(rest, 0) & ((rest < 0) ^ (b < 0)), a.dtype)
    if a.dtype not in FLOATS:
        return a / b - lower
    # floor(a / b) would be one too high where the quotient rounds up to a whole number.
    whole = ops.round(_quotient(rounded_once(ops.sub)(a, rest), b)) - lower
    return ops.stop_gradient(ops.select(ops.equal(b, 0), a / b, whole))


def _if_float(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(x) if x.dtype in FLOATS else x


_sum = _on_sizes(lambda a, b: a + b, lambda a, b: a | b if a.dtype == BOOL else a + b)
_difference = _on_sizes(lambda a, b: a - b, ops.sub)
_product = _on_sizes(lambda a, b: a * b, lambda a, b: a & b if a.dtype == BOOL else a * b)
_floor_quotient = _on_sizes(_if_positive(lambda a, b: a // b), _floor_divide)
_whole_quotient = _on_sizes(_if_positive(lambda a, b: a // b), lambda a, b: _if_float(ops.trunc)(_quotient(a, b)))


def scaled(x: Value, factor: Operand) -> Value:
    return x if known(factor) == 1 else _scaling(_product, x, factor, x.dtype)


def _scaling(function: Callable[[Value, Value], Value], a: Operand, b: Operand, dtype: DType) -> Value:
    """A scalar factor keeps its range and precision even when the tensor is a 16-bit float."""
    working = working_type(dtype) if dtype in NARROW_FLOATS and any(_would_round(x, dtype) for x in (a, b)) else dtype
    return ops.cast(function(convert(a, working), convert(b, working)), dtype)


def _would_round(x: Operand, dtype: DType) -> bool:
    if isinstance(x, int | float):
        return abs(x) > 2**15 or float(dtype.type(x)) != x
    return not isinstance(x, Value) or (not x.rank and x.dtype != dtype)


@row(result="pointwise")
def add(self: Operand, other: Operand, alpha: Operand = 1) -> Value:
    a, b = promote(self, other)
    return _sum(a, scaled(b, alpha))


@row("sub", "subtract", result="pointwise")
def sub(self: Operand, other: Operand, alpha: Operand = 1) -> Value:
    a, b = promote(self, other)
    return _difference(a, scaled(b, alpha))


@row(result="pointwise")
def rsub(self: Operand, other: Operand, alpha: Operand = 1) -> Value:
    return sub(other, self, alpha)


@row("mul", "multiply", result="pointwise")
def mul(self: Operand, other: Operand) -> Value:
    return _scaling(_product, self, other, result_type(self, other))


@row("div", "divide", "true_divide", result="pointwise")
def div(self: Operand, other: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return _scaling(ops.div, self, other, result_type(self, other, 0.0))
    function, dtype = {"floor": _floor_quotient, "trunc": _whole_quotient}[rounding_mode], result_type(self, other)
    if dtype in NARROW_FLOATS and (not isinstance(other, Value) or other.type.size == 1):
        return rounded_once(function)(convert(self, dtype), convert(other, F32))
    return function(*promote(self, other))


@row("floor_divide", "floordiv", result="pointwise")
def floor_divide(self: Operand, other: Operand) -> Value:
    return div(self, other, "floor")


@row(result="pointwise")
def addcmul(self: Operand, tensor1: Operand, tensor2: Operand, value: Operand = 1) -> Value:
    return rounded_once(lambda x, a, b: x + scaled(a, value) * b)(*promote(self, tensor1, tensor2))


@row(result="pointwise")
def addcdiv(self: Operand, tensor1: Operand, tensor2: Operand, value: Operand = 1) -> Value:
    return rounded_once(lambda x, a, b: x + scaled(a, value) / b)(*promote_to_float(self, tensor1, tensor2))


@row(result="pointwise")
def lerp(self: Operand, end: Operand, weight: Operand) -> Value:
    dtype = result_type(self, end, weight, 0.0)
    a, b, t = (convert(x, working_type(dtype)) for x in (self, end, weight))
    return ops.cast(ops.select(ops.abs(t) < 0.5, a + t * (b - a), b - (b - a) * (1 - t)), dtype)


_POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: ops.sqrt,
    -0.5: lambda x: 1 / ops.sqrt(x),
    -1: lambda x: 1 / x,
    -2: rounded_once(lambda x: 1 / (x * x)),
}


@row("pow", result="pointwise")
def power(self: Operand, exponent: Operand) -> Value:
    base, raised_to = promote(self, exponent)
    if isinstance(exponent, int | float) and exponent in _POWERS and (base.dtype in FLOATS or exponent > 0):
        return _POWERS[exponent](base)  # as PyTorch itself does
    return ops.pow(base, raised_to)


@row("clamp", "clip", "clamp_min", result="pointwise")
def clamp(self: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    dtype = result_type(self, *(bound for bound in (min, max) if bound is not None))
    low, high = (None if bound is None else convert(bound, dtype) for bound in (min, max))
    return ops.clip(ops.cast(self, dtype), low, high)


@row(result="pointwise")
def clamp_max(self: Value, max: Operand) -> Value:
    return clamp(self, None, max)


@row("round", result="pointwise")
def round_to(self: Value, decimals: int = 0) -> Value:
    if self.dtype not in FLOATS or not decimals:
        return _if_float(ops.round)(self)
    scale = 10.0 ** abs(decimals)
    x = widened(self)
    return ops.cast(ops.round(x * scale) / scale if decimals > 0 else ops.round(x / scale) * scale, self.dtype)


@row(result="pointwise")
def where(condition: Value, self: Operand, other: Operand) -> Value:
    return ops.select(ops.cast(condition, BOOL), *promote(self, other))


@row(result="pointwise")
def masked_fill(self: Value, mask: Value, value: Operand) -> Value:
    if mask.dtype in FLOATS:
        raise GraphError(f"a mask must be bool, not {mask.dtype}")
    return ops.select(ops.cast(mask, BOOL), convert(value, self.dtype), self)


@row(result="pointwise")
def nan_to_num(
    self: Value, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Value:
    if self.dtype not in FLOATS:
        return self
    largest = float(ml_dtypes.finfo(self.dtype).max)
    x = ops.select(ops.equal(self, math.inf), largest if posinf is None else posinf, self)
    x = ops.select(ops.equal(self, -math.inf), -largest if neginf is None else neginf, x)
    return ops.select(ops.not_equal(self, self), nan or 0.0, x)


def _sign(x: Value) -> Value:
    return x if x.dtype == BOOL else ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype)


def _is_infinite(x: Value) -> Value:
    return ops.equal(ops.abs(x), math.inf)


@rounded_once
def log_add_exp(a: Value, b: Value) -> Value:
    gap = ops.select(ops.equal(a, b), 0, ops.abs(a - b))  # equal infinities have no difference
    return ops.maximum(a, b) + ops.log1p(ops.exp(-gap))


def _sign_bit(x: Value) -> Value:
    return ops.bitcast(x, f"int{8 * x.dtype.itemsize}") < 0


def _copy_sign(magnitude: Value, sign: Value) -> Value:
    return ops.select(_sign_bit(sign), -ops.abs(magnitude), ops.abs(magnitude))


@rounded_once
def hypot(a: Value, b: Value) -> Value:
    large, small = ops.maximum(ops.abs(a), ops.abs(b)), ops.minimum(ops.abs(a), ops.abs(b))
    ratio = ops.select(ops.equal(small, large), 1, small / large)  # squaring the sides could overflow
    length = ops.select(_is_infinite(a) | _is_infinite(b), math.inf, large * ops.sqrt(1 + ratio * ratio))
    return ops.with_slopes(length, a, a / length, b, b / length)


def _times_logarithm(logarithm: Callable[[Value], Value]) -> Callable[[Value, Value], Value]:
    @rounded_once
    def apply(x: Value, y: Value) -> Value:
        product = ops.select(ops.equal(x, 0) & ops.equal(y, y), 0, x * logarithm(y))
        is_moot = ops.equal(x, 0) & ~(logarithm(y) > -math.inf)
        return ops.differentiated_as(product, ops.select(is_moot, 0, x) * logarithm(ops.select(is_moot, 1, y)))

    return apply


@rounded_once
def _sinc(x: Value) -> Value:
    angle, is_level = x * math.pi, ops.equal(x * x, 0)
    slope = (angle * ops.cos(angle) - ops.sin(angle)) / ops.select(is_level, math.inf, angle * x)
    return ops.with_slopes(ops.select(ops.equal(x, 0), 1, ops.sin(angle) / angle), x, slope)


def _ignoring_nan(is_chosen: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: ops.select(is_chosen(a, b) | ops.not_equal(b, b), a, b)


for _op in FLOAT_FUNCTIONS:
    unary(_op.name, _op)
for _name in ("floor", "ceil", "trunc"):
    unary(_name, _if_float(getattr(ops, _name)), promote)
unary("rsqrt", lambda x: 1 / ops.sqrt(x))
unary("reciprocal", lambda x: 1 / x)
for _name, _function in elementary.FUNCTIONS.items():
    unary(f"{_name} arc{_name[1:]}" if _name.startswith("a") else _name, _function)
unary("sinc special_sinc", _sinc)
unary("angle", lambda x: ops.select(x < 0, math.pi, ops.select(ops.equal(x, x), 0, ops.stop_gradient(x))))
unary("signbit", _sign_bit)
unary("frac", lambda x: x - ops.trunc(x))
unary("isnan", lambda x: ops.not_equal(x, x))
unary("isinf", _is_infinite)
unary("isfinite", lambda x: ops.abs(x) < math.inf)
unary("neg negative", ops.neg, promote)
unary("abs absolute", ops.abs, promote)
unary("square", lambda x: x * x, promote)
unary("sign sgn", _sign, promote)
unary("bitwise_not", ops.bit_not, promote)
unary("logical_not", ops.bit_not, _as_bools)

binary("remainder", _on_sizes(_if_positive(lambda a, b: a % b), common.floor_mod))
binary("fmod", ops.rem)
binary("maximum", ops.maximum)
binary("minimum", ops.minimum)
binary("atan2 arctan2", ops.atan2, promote_to_float)
binary("fmax", _ignoring_nan(lambda a, b: a >= b))
binary("fmin", _ignoring_nan(lambda a, b: a <= b))
binary("copysign", _copy_sign, promote_to_float)
binary("hypot", hypot, promote_to_float)
binary("xlogy special_xlogy", _times_logarithm(ops.log), promote_to_float)
binary("special_xlog1py", _times_logarithm(ops.log1p), promote_to_float)
binary("logaddexp", log_add_exp, promote_to_float)
binary("eq", ops.equal)
binary("ne not_equal", ops.not_equal)
binary("lt less", ops.less)
binary("le less_equal", ops.less_equal)
binary("gt greater", lambda a, b: a > b)
binary("ge greater_equal", lambda a, b: a >= b)
for _name in ("and", "or", "xor"):
    binary(f"bitwise_{_name} __{_name}__", getattr(ops, f"bit_{_name}"))
    binary(f"logical_{_name}", getattr(ops, f"bit_{_name}"), _as_bools)
binary("bitwise_left_shift __lshift__", ops.shift_left)
binary("bitwise_right_shift __rshift__", ops.shift_right)
