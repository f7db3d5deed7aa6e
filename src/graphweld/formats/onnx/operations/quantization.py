"""Quantised operators. Their sums are exact in 32-bit integers."""

from __future__ import annotations

from typing import Any

from graphweld import ops
from graphweld.errors import GraphError
from graphweld.formats.onnx.operations.table import rule
from graphweld.formats.onnx.operations.windows import biased, convolve
from graphweld.formats.onnx.tensors import dtype_of
from graphweld.ir import Value
from graphweld.ir.types import F32, FLOATS, I32, U8
from graphweld.ops.operands import axis_of
from graphweld.ops.precision import widened
from graphweld.ops.quantization import aligned, centered


def _granularity(x: Value, scale: Value, axis: int, block_size: int) -> dict[str, Any]:
    """A scale is one for the tensor, one for each index along `axis`, or one for each block along it."""
    if scale.type.size == 1:
        return {}
    if scale.rank > 1 and not block_size:
        raise GraphError(f"the scale {scale.type} has several axes, but there is no block_size")
    axis = axis_of(axis, x.rank)
    return {"blocks": [block_size if at == axis else 1 for at in range(x.rank)]} if block_size else {"axis": axis}


@rule("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    x: Value,
    y_scale: Value,
    y_zero_point: Value | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = y_zero_point.dtype if y_zero_point else dtype_of(output_dtype) if output_dtype else U8
    real = dtype_of(precision) if precision else y_scale.dtype if y_scale.dtype in FLOATS else F32
    granularity = _granularity(x, y_scale, axis, block_size)
    return ops.quantize(ops.cast(x, real), ops.cast(y_scale, real), y_zero_point, dtype=dtype, **granularity)


@rule("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else x_scale.dtype
    return ops.dequantize(x, x_scale, x_zero_point, dtype=dtype, **_granularity(x, x_scale, axis, block_size))


@rule("DynamicQuantizeLinear")
def quantize_dynamically(x: Value) -> tuple[Value, Value, Value]:
    low, high = ops.minimum(ops.reduce(x, "min"), 0), ops.maximum(ops.reduce(x, "max"), 0)
    scale = ops.select(ops.equal(low, high), 1, (high - low) / 255)
    zero_point = quantize(-low, scale)
    return quantize(x, scale, zero_point), scale, zero_point


@rule("MatMulInteger")
def integer_matmul(A: Value, B: Value, a_zero_point: Value | None = None, b_zero_point: Value | None = None) -> Value:
    for zero_point, depth in ((a_zero_point, -1), (b_zero_point, -2)):
        if zero_point and zero_point.rank > 1 and zero_point.shape[depth] != 1:
            raise GraphError(f"the zero point {zero_point.type} varies along the axis that is summed")
    return ops.matmul(centered(A, a_zero_point, -2), centered(B, b_zero_point, -1), F32 if A.dtype in FLOATS else I32)


@rule("QLinearMatMul")
def quantized_matmul(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
) -> Value:
    sums = ops.cast(integer_matmul(a, b, a_zero_point, b_zero_point), F32)
    row, column, out = (widened(aligned(x, sums, axis)) for x, axis in ((a_scale, -2), (b_scale, -1), (y_scale, -2)))
    return ops.quantize(
        sums, row * column / out, aligned(y_zero_point, sums, -2), dtype=y_zero_point.dtype, reciprocal=True
    )


@rule("ConvInteger")
def integer_conv(
    x: Value, w: Value, x_zero_point: Value | None = None, w_zero_point: Value | None = None, **window: Any
) -> Value:
    return convolve(centered(x, x_zero_point, 1), centered(w, w_zero_point, 0), I32, **window)


@rule("QLinearConv")
def quantized_conv(
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    B: Value | None = None,
    **window: Any,
) -> Value:
    if x_scale.type.size != 1 or y_scale.type.size != 1:
        raise GraphError(f"the scales {x_scale.type} and {y_scale.type} of the input and the output must be scalars")
    sums = biased(integer_conv(x, w, x_zero_point, w_zero_point, **window), B)
    multiplier = x_scale * w_scale / y_scale
    return ops.quantize(sums, multiplier, y_zero_point, dtype=y_zero_point.dtype, axis=1, reciprocal=True)
