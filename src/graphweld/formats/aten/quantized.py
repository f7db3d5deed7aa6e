"""The conversions that PyTorch 2's quantisation puts around floating-point operations."""

from __future__ import annotations

from graphweld import ops
from graphweld.formats.aten.scalars import Operand, convert
from graphweld.formats.aten.table import row
from graphweld.ir import DType, Value
from graphweld.ir.types import F32, I32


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
