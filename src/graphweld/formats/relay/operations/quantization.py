"""The `qnn` operators, in the integer arithmetic that TVM lowers them to."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from graphweld import ops
from graphweld.formats.relay.operations.table import OPERATIONS, rule
from graphweld.formats.tables import choose, only
from graphweld.ir import Value
from graphweld.ir.types import F32, F64, I32, I64, as_dtype, extremes
from graphweld.ops.quantization import aligned, centered, round_away

_Q = 31  # the fraction bits of a fixed-point multiplier


def _saturated(x: Value, dtype: Any) -> Value:
    return ops.cast(ops.clip(x, *extremes(as_dtype(dtype))), dtype)


def _rounding_shift(product: Value, places: Any, ties_away: bool = False) -> Value:
    nudge = ops.shift_left(ops.scalar(1, I64), places - 1)
    return ops.shift_right(product + (nudge - ops.cast(product < 0, I64) if ties_away else nudge), places)


def _rescaled(x: Value, ratio: Value, ties_away: bool = False) -> Value:
    """`x` times a ratio that is rounded to 31 significant bits."""
    exponent = ops.floor(ops.log(ops.abs(ratio)) / math.log(2)) + 1
    places = _Q - ops.cast(ops.clip(exponent, -_Q, _Q - 1), I64)
    multiplier = round_away(ratio * ops.cast(ops.shift_left(ops.scalar(1, I64), places), F64))
    return _rounding_shift(ops.cast(x, I64) * ops.cast(multiplier, I64), places, ties_away)


@rule("fixed_point_multiply")
def fixed_point_multiply(data: Value, multiplier: int, shift: int) -> Value:
    return ops.cast(_rounding_shift(ops.cast(data, I64) * multiplier, _Q - shift), data.dtype)


@rule("fixed_point_multiply_per_axis")
def fixed_point_multiply_per_axis(
    data: Value,
    multiplier: Value,
    left: Value,
    right: Value,
    is_lshift_required: bool = False,
    is_rshift_required: bool = False,
    *,
    axes: list[int],
) -> Value:
    (axis,) = axes
    multiplier, left, right = (ops.cast(aligned(x, data, axis), I64) for x in (multiplier, left, right))
    wide = ops.shift_left(ops.cast(data, I64), left if is_lshift_required else 0)
    return ops.cast(_rounding_shift(wide * multiplier, right + _Q), data.dtype)


@rule("qnn.quantize")
def quantize(data: Value, scale: Value, zero_point: Value, out_dtype: str = "int8", axis: int = -1) -> Value:
    return ops.quantize(data, scale, zero_point, dtype=as_dtype(out_dtype), axis=axis, ties_away=True)


@rule("relay.op.annotation.simulated_quantize")
def simulated_quantize(
    data: Value, scale: Value, low: Value, high: Value, kind: int, sign: bool = True, rounding: str = "round"
) -> Value:
    """What is left of `data` after quantising it. Kind 0 only marks a value."""
    only("rounding", rounding, "round")
    return round_away(ops.clip(data / scale, low, high)) * scale if kind else data


@rule("qnn.dequantize")
def dequantize(data: Value, scale: Value, zero_point: Value, axis: int = -1, out_dtype: str = "") -> Value:
    return ops.dequantize(data, scale, zero_point, dtype=as_dtype(out_dtype or F32), axis=axis)


@rule("qnn.requantize")
def requantize(
    data: Value,
    input_scale: Value,
    input_zero_point: Value,
    output_scale: Value,
    output_zero_point: Value,
    axis: int = -1,
    rounding: str = "UPWARD",
    compute_dtype: str = "int64",
    out_dtype: str = "int8",
) -> Value:
    only("compute_dtype", compute_dtype, "int64", "None", "float32", "float64")
    ties_away = choose("rounding", rounding, {"UPWARD": False, "None": False, "TONEAREST": True})
    ratio = ops.cast(aligned(input_scale, data, axis), F64) / ops.cast(aligned(output_scale, data, axis), F64)
    steps = centered(ops.cast(data, I32), input_zero_point, axis)
    if compute_dtype.startswith("float"):
        real = ops.cast(steps, compute_dtype) * ops.cast(ratio, compute_dtype)
        scaled = ops.cast(round_away(real) if ties_away else ops.floor(real + 0.5), I64)
    else:
        scaled = _rescaled(steps, ratio, ties_away)
    return _saturated(scaled + ops.cast(aligned(output_zero_point, data, axis), I64), out_dtype)


def _add_product(name: str) -> None:
    """The scales only label the result, which is the plain operator's on operands less their zero points."""

    def product(
        data: Value, weight: Value, data_zero: Value, weight_zero: Value, *scales: Value, **attributes: Any
    ) -> Value:
        channel = attributes.get("data_layout", "NC").index("C") if "conv" in name else -1
        output = attributes.get("kernel_layout", "IO" if "transpose" in name else "OI").index("O")
        operands = centered(data, data_zero, channel), centered(weight, weight_zero, output)
        defaults = {"transpose_b": True} if name == "batch_matmul" else {}
        attributes["out_dtype"] = attributes.get("out_dtype") or "int32"
        return OPERATIONS.apply(f"nn.{name}", operands, defaults | attributes)

    rule(f"qnn.{name}")(product)


def _add_binary(name: str) -> None:
    @rule(f"qnn.{name}")
    def binary(
        lhs: Value,
        rhs: Value,
        lhs_scale: Value,
        lhs_zero: Value,
        rhs_scale: Value,
        rhs_zero: Value,
        scale: Value,
        zero: Value,
        lhs_axis: int = -1,
        rhs_axis: int = -1,
    ) -> Value:
        a, b = centered(ops.cast(lhs, I32), lhs_zero, lhs_axis), centered(ops.cast(rhs, I32), rhs_zero, rhs_axis)
        a_scale, b_scale = aligned(lhs_scale, lhs, lhs_axis), aligned(rhs_scale, rhs, rhs_axis)

        def converted(x: Value, old: Value) -> Value:
            return _rescaled(x, ops.cast(old, F64) / ops.cast(ops.reshape(scale, ()), F64))

        if name == "mul":
            result = converted(a * b, a_scale * b_scale)
        else:
            result = (ops.add if name == "add" else ops.sub)(converted(a, a_scale), converted(b, b_scale))
        return _saturated(result + ops.cast(ops.reshape(zero, ()), I64), lhs.dtype)


def _add_unary(name: str, function: Callable[[Value], Value]) -> None:
    @rule(f"qnn.{name}")
    def unary(data: Value, scale: Value, zero_point: Value, output_scale: Value, output_zero_point: Value) -> Value:
        return quantize(function(dequantize(data, scale, zero_point)), output_scale, output_zero_point, data.dtype.name)


for _name in ("conv2d", "conv2d_transpose", "dense", "batch_matmul"):
    _add_product(_name)
for _name in ("add", "subtract", "mul"):
    _add_binary(_name)
for _op in (ops.sqrt, ops.exp, ops.erf, ops.sigmoid, ops.tanh, ops.log, ops.abs):
    _add_unary(_op.name, _op)
_add_unary("rsqrt", lambda x: 1 / ops.sqrt(x))
_add_unary("hardswish", lambda x: x * ops.clip(x + 3, 0, 6) / 6)


@rule("qnn.avg_pool2d")
def avg_pool(
    data: Value, scale: Value, zero_point: Value, output_scale: Value, output_zero_point: Value, **attributes: Any
) -> Value:
    alike = requantize(data, scale, zero_point, output_scale, output_zero_point, out_dtype="int32")
    return _saturated(OPERATIONS.apply("nn.avg_pool2d", [alike], attributes), data.dtype)


@rule("qnn.concatenate")
def concatenate(
    data: tuple[Value, ...],
    scales: tuple[Value, ...],
    zero_points: tuple[Value, ...],
    output_scale: Value,
    output_zero_point: Value,
    axis: int = 0,
) -> Value:
    parts = zip(data, scales, zero_points, strict=True)
    alike = [
        requantize(x, scale, zero, output_scale, output_zero_point, out_dtype=x.dtype.name) for x, scale, zero in parts
    ]
    return ops.concat(alike, axis)
