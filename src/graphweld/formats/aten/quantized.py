"""The conversions that PyTorch 2's quantisation puts around floating-point operations."""

from __future__ import annotations

from graphweld import ops
from graphweld.formats import recipes
from graphweld.formats.aten.scalars import Operand, convert
from graphweld.formats.aten.table import row
from graphweld.ir import DType, Value
from graphweld.ir.types import F32


@row("quantized_decomposed.quantize_per_tensor")
def quantize(input: Value, scale: Operand, zero_point: Operand, quant_min: int, quant_max: int, dtype: DType) -> Value:
    inverse = 1 / scale if isinstance(scale, float) else 1 / convert(scale, F32)
    steps = ops.round(ops.cast(input, F32) * inverse) + convert(zero_point, F32)
    return ops.cast(recipes.clamp(steps, quant_min, quant_max), dtype)


@row("quantized_decomposed.dequantize_per_tensor")
def dequantize(
    input: Value,
    scale: Operand,
    zero_point: Operand,
    quant_min: int,
    quant_max: int,
    dtype: DType,
    out_dtype: DType | None = None,
) -> Value:
    return ops.cast((ops.cast(input, F32) - convert(zero_point, F32)) * convert(scale, F32), out_dtype or F32)


@row("quantized_decomposed.quantize_per_channel")
def quantize_per_channel(
    input: Value, scales: Value, zero_points: Value, axis: int, quant_min: int, quant_max: int, dtype: DType
) -> Value:
    scale, zero = (ops.per_channel(x, input.rank, axis % input.rank) for x in (scales, zero_points))
    return quantize(input, scale, zero, quant_min, quant_max, dtype)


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
    scale, zero = (0 if x is None else ops.per_channel(x, input.rank, axis % input.rank) for x in (scales, zero_points))
    return dequantize(input, scale, zero, quant_min, quant_max, dtype, out_dtype)
