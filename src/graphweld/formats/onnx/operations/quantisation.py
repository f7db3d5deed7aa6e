"""Quantised operators. Their sums are exact in 32-bit integers."""

from __future__ import annotations

from graphweld import ops
from graphweld.formats import recipes
from graphweld.formats.onnx.operations.table import rule
from graphweld.formats.onnx.operations.windows import Ints, conv
from graphweld.formats.onnx.tensors import dtype_of
from graphweld.ir import DType, Value
from graphweld.ir.types import F32, FLOATS, I32, U8, extremes
from graphweld.ops.precision import widened


def spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point, shaped to meet `x`: one for all, one per index on `axis`, or one per block along it."""
    if parameter.type.size == 1:
        return ops.reshape(parameter, ())
    if block_size:
        return ops.take(parameter, ops.iota(x.shape[axis]) / block_size, axis)
    return ops.per_channel(parameter, x.rank, axis) if parameter.rank == 1 else parameter


def centred(x: Value, zero_point: Value | None, axis: int, block_size: int = 0) -> Value:
    wide = F32 if x.dtype in FLOATS else I32
    return (
        ops.cast(x, wide) - ops.cast(spread(zero_point, x, axis, block_size), wide) if zero_point else ops.cast(x, wide)
    )


def _saturated(steps: Value, zero_point: Value | None, dtype: DType) -> Value:
    whole = ops.round(widened(steps))
    shifted = whole if zero_point is None else whole + ops.cast(zero_point, whole.dtype)
    return ops.cast(recipes.clamp(shifted, *extremes(dtype)), dtype)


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
    steps = ops.cast(x, real) / ops.cast(spread(y_scale, x, axis, block_size), real)
    return _saturated(steps, y_zero_point and spread(y_zero_point, x, axis, block_size), dtype)


@rule("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    scale = widened(spread(x_scale, x, axis, block_size))
    result = ops.cast(centred(x, x_zero_point, axis, block_size), scale.dtype) * scale
    return ops.cast(result, dtype_of(output_dtype) if output_dtype else x_scale.dtype)


@rule("DynamicQuantizeLinear")
def quantize_dynamically(x: Value) -> tuple[Value, Value, Value]:
    low, high = ops.minimum(ops.reduce(x, "min"), 0), ops.maximum(ops.reduce(x, "max"), 0)
    scale = ops.select(ops.equal(low, high), 1, (high - low) / 255)
    zero_point = _saturated(-low / scale, None, U8)
    return quantize(x, scale, zero_point), scale, zero_point


@rule("MatMulInteger")
def integer_matmul(A: Value, B: Value, a_zero_point: Value | None = None, b_zero_point: Value | None = None) -> Value:
    return centred(A, a_zero_point, -2) @ centred(B, b_zero_point, -1)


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
    row, column, out = (widened(spread(x, sums, axis)) for x, axis in ((a_scale, -2), (b_scale, -1), (y_scale, -2)))
    return _saturated(sums * (row * column / out), spread(y_zero_point, sums, -2), y_zero_point.dtype)


@rule("ConvInteger")
def integer_conv(
    x: Value,
    w: Value,
    x_zero_point: Value | None = None,
    w_zero_point: Value | None = None,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    operands = centred(x, x_zero_point, 1), centred(w, w_zero_point, 0)
    return conv(*operands, None, auto_pad, dilations, group, kernel_shape, pads, strides)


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
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    operands = centred(x, x_zero_point, 1), centred(w, w_zero_point, 0)
    sums = conv(*operands, B, auto_pad, dilations, group, kernel_shape, pads, strides)
    steps = ops.cast(sums, F32) * spread(x_scale * w_scale / y_scale, sums, 1)
    return _saturated(steps, y_zero_point, y_zero_point.dtype)
