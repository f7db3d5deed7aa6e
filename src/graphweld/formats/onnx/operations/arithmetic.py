"""Operators that work element by element."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from graphweld import ops
from graphweld.formats import recipes
from graphweld.formats.onnx.operations.table import rule, rule_each
from graphweld.formats.onnx.tensors import dtype_of
from graphweld.formats.tables import choose
from graphweld.ir import Value
from graphweld.ir.types import BOOL, F32, F64, FLOATS, NARROW_FLOATS, U8
from graphweld.ops.activations import exp_sum_less_one


def widened(x: Value) -> Value:
    """`x` in at least 32 bits, for a formula whose steps would each round or overflow in 16."""
    return ops.cast(x, F32) if x.dtype in NARROW_FLOATS else x


def _asinh(x: Value) -> Value:
    """Each formula gets only its own range, so that the other's slope stays finite."""
    size = ops.select(x < 0, -x, x)
    small, large = ops.minimum(size, 2e9), ops.maximum(size, 1)
    near = ops.log1p(small + small * small / (1 + ops.sqrt(1 + small * small)))
    result = ops.select(size > 1e9, ops.log(large) + math.log(2), near)
    return ops.select(x < 0, -result, result)


def _log(x: Value) -> Value:
    """A sum of exponentials, as in a written-out log-softmax, keeps the terms that are too small to change a 1."""
    total = x.made_by(ops.reduce)
    if not total or total.attrs["kind"] != "sum" or not (terms := total.inputs[0].made_by(ops.exp)):
        return ops.log(x)
    excess = ops.select(x < 1, 0, exp_sum_less_one(terms.inputs[0], total.attrs["axes"]))
    return ops.select(x < 1, ops.log(x), ops.log1p(excess))


def _sinh(x: Value) -> Value:
    return (ops.expm1(x) - ops.expm1(-x)) * 0.5


def _cosine_of_arc(x: Value) -> Value:
    return ops.sqrt((1 - x) * (1 + x))


_UNARY: dict[str, Callable[[Value], Value]] = {
    "Abs": ops.abs,
    "Acos": lambda x: ops.atan2(_cosine_of_arc(x), x),
    "Acosh": lambda x: 2 * ops.log(ops.sqrt((x + 1) * 0.5) + ops.sqrt((x - 1) * 0.5)),
    "Asin": lambda x: ops.atan2(x, _cosine_of_arc(x)),
    "Asinh": lambda x: ops.cast(_asinh(widened(x)), x.dtype),
    "Atan": lambda x: ops.atan2(x, 1),
    "Atanh": lambda x: (ops.log1p(x) - ops.log1p(-x)) * 0.5,
    "BitwiseNot": ops.bit_not,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Cosh": lambda x: (ops.exp(x) + ops.exp(-x)) * 0.5,
    "Erf": ops.erf,
    "Exp": ops.exp,
    "Expm1": ops.expm1,
    "Floor": ops.floor,
    "HardSwish": lambda x: x * recipes.clamp(x * (1 / 6) + 0.5, 0, 1),
    "IsNaN": lambda x: ops.not_equal(x, x),
    "Log": _log,
    "Log1p": ops.log1p,
    "Mish": lambda x: x * ops.tanh(recipes.softplus(x)),
    "Neg": ops.neg,
    "Not": ops.bit_not,
    "Reciprocal": lambda x: 1 / x,
    "Relu": ops.relu,
    "Round": ops.round,
    "Sigmoid": ops.sigmoid,
    "Sign": recipes.sign,
    "Sin": ops.sin,
    "Sinh": _sinh,
    "Softplus": recipes.softplus,
    "Softsign": lambda x: x / (1 + ops.abs(x)),
    "Sqrt": ops.sqrt,
    "Tan": lambda x: ops.sin(x) / ops.cos(x),
    "Tanh": ops.tanh,
}

_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "Add": ops.add,
    "And": ops.bit_and,
    "BitwiseAnd": ops.bit_and,
    "BitwiseOr": ops.bit_or,
    "BitwiseXor": ops.bit_xor,
    "Div": ops.div,
    "Equal": ops.equal,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Mul": ops.mul,
    "Or": ops.bit_or,
    "PRelu": lambda x, slope: ops.select(x < 0, x * slope, x),
    "Sub": ops.sub,
    "Xor": ops.bit_xor,
}

_VARIADIC = {"Max": ops.maximum, "Min": ops.minimum, "Sum": ops.add}


def _unary(function: Callable[[Value], Value], X: Value) -> Value:
    return function(X)


def _binary(function: Callable[[Value, Value], Value], A: Value, B: Value) -> Value:
    return function(A, B)


def _variadic(function: Callable[[Value, Value], Value], *data: Value) -> Value:
    return functools.reduce(function, data)


rule_each(_unary, _UNARY)
rule_each(_binary, _BINARY)
rule_each(_variadic, _VARIADIC)


@rule("Mean")
def mean(*data: Value) -> Value:
    return functools.reduce(ops.add, data) / len(data)


@rule("Pow")
def power(X: Value, Y: Value) -> Value:
    dtype = F64 if Y.dtype in FLOATS and X.dtype not in FLOATS else X.dtype
    return ops.cast(ops.pow(ops.cast(X, dtype), ops.cast(Y, dtype)), X.dtype)


@rule("Mod")
def mod(A: Value, B: Value, fmod: int = 0) -> Value:
    if fmod:
        return ops.rem(A, B)
    rest = recipes.floor_mod(A, B)
    if A.dtype not in FLOATS:
        return rest
    return ops.select(ops.equal(rest, 0), recipes.sign(B) * 0, rest)  # a zero has the divisor's sign too


@rule("BitShift")
def bit_shift(X: Value, Y: Value, direction: str) -> Value:
    return choose("direction", direction, {"LEFT": ops.shift_left, "RIGHT": ops.shift_right})(X, Y)


@rule("Where")
def where(condition: Value, X: Value, Y: Value) -> Value:
    return ops.select(condition, X, Y)


@rule("IsInf")
def is_inf(X: Value, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return (ops.equal(X, -np.inf) & bool(detect_negative)) | (ops.equal(X, np.inf) & bool(detect_positive))


@rule("Clip")
def clip(input: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    input = input if min is None else ops.maximum(input, min)
    return input if max is None else ops.minimum(input, max)


@rule("Cast")
def cast(input: Value, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """`saturate` and `round_mode` matter only to 8-bit floats, which are refused."""
    return ops.cast(input, dtype_of(to))


@rule("CastLike")
def cast_like(input: Value, target_type: Value, saturate: int = 1, round_mode: str = "up") -> Value:
    return ops.cast(input, target_type.dtype)


@rule("BitCast")
def bit_cast(input: Value, to: int) -> Value:
    bits = ops.cast(input, U8) if input.dtype == BOOL else input
    return ops.cast(ops.bitcast(bits, U8), BOOL) if dtype_of(to) == BOOL else ops.bitcast(bits, dtype_of(to))


@rule("Gelu")
def gelu(X: Value, approximate: str = "none") -> Value:
    if choose("approximate", approximate, {"none": False, "tanh": True}):
        return ops.gelu(X, approximate=True)
    return 0.5 * X * ops.erfc(X * -math.sqrt(0.5))  # 1 + erf would cancel, by more than ONNX allows in the far tail


@rule("LeakyRelu")
def leaky_relu(X: Value, alpha: float = 0.01) -> Value:
    return ops.select(X < 0, X * alpha, X)


@rule("ThresholdedRelu")
def thresholded_relu(X: Value, alpha: float = 1.0) -> Value:
    return ops.select(alpha < X, X, 0)


@rule("Elu")
def elu(X: Value, alpha: float = 1.0) -> Value:
    return ops.select(X < 0, ops.expm1(ops.minimum(X, 0)) * alpha, X)  # an overflow would spoil the slope


@rule("Selu")
def selu(X: Value, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Value:
    return elu(X, alpha) * gamma


@rule("Celu")
def celu(X: Value, alpha: float = 1.0) -> Value:
    return ops.select(X < 0, ops.expm1(ops.minimum(X, 0) / alpha) * alpha, X)


@rule("HardSigmoid")
def hard_sigmoid(X: Value, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return recipes.clamp(X * alpha + beta, 0, 1)
