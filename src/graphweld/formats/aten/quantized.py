"""The conversions that PyTorch 2's quantisation puts around floating-point operations."""

from __future__ import annotations

from graphweld import ops
from graphweld.formats.aten.scalars import Operand, convert
from graphweld.formats.aten.table import row
from graphweld.ir import DType, Value, dims
from graphweld.ir.types import F16, F32, F64, I8, I32, I64, U8


@row("quantized_decomposed.quantize_per_tensor")
def quantize_per_tensor(
    input: Value, scale: Operand, zero_point: Operand, quant_min: int, quant_max: int, dtype: DType
) -> Value:
    return _quantize(input, scale, zero_point, None, (quant_min, quant_max), dtype)


@row("quantized_decomposed.quantize_per_channel")
def quantize_per_channel(
    input: Value, scales: Value, zero_points: Value, axis: int, quant_min: int, quant_max: int, dtype: DType
) -> Value:
    return _quantize(input, scales, zero_points, axis, (quant_min, quant_max), dtype)


def _quantize(
    x: Value, scale: Operand, zero: Operand, axis: int | None, limits: tuple[int, int], dtype: DType
) -> Value:
    """PyTorch multiplies by the reciprocal of the scale."""
    inverse = convert(1 / (scale if isinstance(scale, float) else convert(scale, F32)), F32)
    return ops.quantize(x, inverse, _zero_point(zero), dtype=dtype, axis=axis, limits=limits, reciprocal=True)


def _zero_point(zero: Operand) -> Value:
    return zero if isinstance(zero, Value) else convert(zero, I32)


@row("quantized_decomposed.dequantize_per_tensor")
def dequantize_per_tensor(
    input: Value,
    scale: Operand,
    zero_point: Operand,
    quant_min: int,
    quant_max: int,
    dtype: DType,
    out_dtype: DType | None = None,
) -> Value:
    return ops.dequantize(input, convert(scale, F32), _zero_point(zero_point), dtype=out_dtype or F32)


@row("quantized_decomposed.dequantize_per_channel")
def dequantize_per_channel(
    input: Value,
    scales: Value,
    zero_points: Value | None,
    axis: int,
    quant_min: int,
    quant_max: int,
    dtype: DType,
    out_dtype: DType | None = None,
) -> Value:
    return ops.dequantize(input, convert(scales, F32), zero_points, dtype=out_dtype or F32, axis=axis)


@row("quantized_decomposed.dequantize_per_channel_group")
def dequantize_per_channel_group(
    w_int8: Value,
    scales: Value,
    zero_points: Value | None,
    quant_min: int,
    quant_max: int,
    dtype: DType,
    group_size: int = 128,
    output_dtype: DType = F32,
) -> Value:
    scales, *zeros = (ops.reshape(x, (w_int8.shape[0], -1)) for x in (scales, zero_points) if x)
    return ops.dequantize(w_int8, convert(scales, F32), *zeros, dtype=output_dtype, blocks=(1, group_size))


@row("quantized_decomposed.quantize_per_token")
def quantize_per_token(
    input: Value, scales: Value, zero_points: Value, quant_min: int, quant_max: int, dtype: DType
) -> Value:
    """Unlike the others, this adds the zero point before it rounds."""
    real = F64 if scales.dtype == F64 else F32
    steps = ops.cast(input, real) * ops.cast(1 / scales, real) + ops.cast(zero_points, real)
    return ops.quantize(steps, ops.scalar(1, real), dtype=dtype, limits=(quant_min, quant_max), reciprocal=True)


@row("quantized_decomposed.quantize_per_channel_group")
def quantize_per_channel_group(
    input: Value, scales: Value, zero_points: Value, quant_min: int, quant_max: int, dtype: DType, group_size: int = 128
) -> Value:
    groups = ops.reshape(input, (-1, dims.minimum(group_size, input.shape[-1])))
    scales, zero_points = (ops.reshape(x, (groups.shape[0], 1)) for x in (scales, zero_points))
    return ops.reshape(quantize_per_token(groups, scales, zero_points, quant_min, quant_max, dtype), input.shape)


@row("quantized_decomposed.dequantize_per_token")
def dequantize_per_token(
    input: Value,
    scales: Value,
    zero_points: Value,
    quant_min: int,
    quant_max: int,
    dtype: DType,
    output_dtype: DType = F32,
) -> Value:
    return ops.dequantize(input, scales, zero_points, dtype=output_dtype)


@row("quantized_decomposed.choose_qparams")
def choose_qparams(input: Value, quant_min: int, quant_max: int, eps: float, dtype: DType) -> list[Value]:
    low, high = _range(ops.reshape(input, [-1]))
    scale = ops.maximum(ops.cast((high - low) / (quant_max - quant_min), F32), eps)
    zero_point = ops.clip(quant_min - ops.round(ops.cast(low, F32) / scale), quant_min, quant_max)
    return _parameters(scale, zero_point, dtype)


@row("quantized_decomposed.choose_qparams_symmetric")
def choose_qparams_symmetric(input: Value, quant_min: int, quant_max: int, eps: float, dtype: DType) -> list[Value]:
    largest = ops.reduce(ops.abs(ops.reshape(input, [-1])), "max", keepdims=True)
    scale = ops.maximum(ops.cast(largest / ((quant_max - quant_min) / 2), F32), eps)
    return _parameters(scale, ops.full([1], 128 * (dtype == U8), F32), dtype)


@row("quantized_decomposed.choose_qparams_per_token")
def choose_qparams_per_token(input: Value, dtype: DType) -> list[Value]:
    largest = ops.reduce(ops.abs(input), "max", -1, keepdims=True)
    scale = ops.maximum(ops.cast(largest, F32) if input.dtype == F16 else largest, 1e-5) / 127
    return [scale, ops.full(scale.shape, 0, scale.dtype)]


@row("quantized_decomposed.choose_qparams_per_token_asymmetric")
def choose_qparams_per_token_asymmetric(input: Value, dtype: DType) -> list[Value]:
    low, high = _range(input)
    scale = ops.maximum((high - low) / 255, 2**-23)
    low, high = low / scale, high / scale
    zero_point = ops.select((low - 128) + (high + 127) > 0, -128 - low, 127 - high)
    return _parameters(scale, ops.round(ops.clip(zero_point, -128, 127)), I8)


def _range(x: Value) -> tuple[Value, Value]:
    """The extremes along the last axis, stretched to include 0."""
    low, high = (ops.reduce(x, kind, -1, keepdims=True) for kind in ("min", "max"))
    return ops.minimum(low, 0), ops.maximum(high, 0)


def _parameters(scale: Value, zero_point: Value, dtype: DType) -> list[Value]:
    """The zero point passes through the codes' type, which shows the compiler that it fits."""
    return [ops.cast(scale, F64), ops.cast(ops.cast(zero_point, dtype), I64)]
