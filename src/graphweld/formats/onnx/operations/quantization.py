"""Quantised operators. Their sums are exact in 32-bit integers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes

from graphweld import ops
from graphweld.errors import GraphError
from graphweld.formats.onnx.operations.table import rule
from graphweld.formats.onnx.operations.windows import biased, convolve
from graphweld.formats.onnx.tensors import CODES, PACKED_BITS, WIDENED, dtype_of, name_of
from graphweld.formats.tables import choose, only
from graphweld.ir import Value
from graphweld.ir.types import F32, FLOATS, I32, U8
from graphweld.ops.operands import axis_of
from graphweld.ops.precision import widened
from graphweld.ops.quantization import aligned, centered

_EXPONENT = 0xFF << 23  # the bits of a float32 that hold it
_SMALL_FLOATS = {
    f"float8{kind}": getattr(ml_dtypes, f"float8_{kind}") for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")
}


def check_zero_point(x: Value, zero_point: Value | None) -> None:
    if zero_point is not None and zero_point.dtype != x.dtype:
        problem = f"the zero point {zero_point.type} does not have the type of its quantised tensor, {x.type}"
        raise GraphError(problem, remedy=f"Store it as {x.dtype}.")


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
    *,
    narrow: Sequence[int] = (),
) -> Value:
    """`narrow` is the reader's: for each input, ONNX's code of its type if that is seen in a wider one, or else 0."""
    dtype = y_zero_point.dtype if y_zero_point else dtype_of(output_dtype) if output_dtype else U8
    code = (narrow[2] if len(narrow) > 2 else 0) or CODES[dtype]
    if output_dtype not in (0, code):
        raise GraphError(f"output_dtype is {name_of(output_dtype)}, but the zero point is {name_of(code)}")
    real = dtype_of(precision) if precision else y_scale.dtype if y_scale.dtype in FLOATS else F32
    granularity = _granularity(x, y_scale, axis, block_size)
    x, scale, limits = ops.cast(x, real), ops.cast(y_scale, real), None
    if bits := PACKED_BITS.get(code):
        limits = (0, 2**bits - 1) if dtype == U8 else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    elif code in WIDENED:
        only("saturate", saturate, 1)
        return _as_small_float(widened(x) / widened(aligned(scale, x, **granularity)), code)
    return ops.quantize(x, scale, y_zero_point, dtype=dtype, limits=limits, **granularity)


def _as_small_float(x: Value, code: int) -> Value:
    """The nearest number that a float of 8 bits holds, as a float32."""
    info = ml_dtypes.finfo(choose("the type of the zero point", name_of(code), _SMALL_FLOATS))
    x = ops.clip(ops.cast(x, F32), float(info.min), float(info.max))
    power = ops.bitcast(ops.bitcast(x, I32) & _EXPONENT, F32)
    step = ops.maximum(power, float(info.smallest_normal)) * float(info.eps)
    return ops.round(x / step) * step


@rule("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    *,
    narrow: Sequence[int] = (),
) -> Value:
    check_zero_point(x, x_zero_point)
    if len(narrow) > 2 and x_zero_point and narrow[0] != narrow[2]:
        own, zeros = (name_of(code or CODES[x.dtype]) for code in narrow[::2])
        raise GraphError(f"the zero point is {zeros}, but its quantised tensor is {own}", remedy=f"Store it as {own}.")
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
    for x, zero_point, depth in ((A, a_zero_point, -1), (B, b_zero_point, -2)):
        check_zero_point(x, zero_point)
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
    check_zero_point(x, x_zero_point)
    check_zero_point(w, w_zero_point)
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
