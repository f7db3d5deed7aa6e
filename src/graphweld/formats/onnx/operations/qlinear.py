"""ONNX Runtime's own operators on quantised tensors, which its quantisers write in place of float ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphweld import ops
from graphweld.errors import GraphError
from graphweld.formats.onnx.operations.fused import plus
from graphweld.formats.onnx.operations.quantization import dequantize, integer_matmul, quantize
from graphweld.formats.onnx.operations.recurrence import lstm
from graphweld.formats.onnx.operations.table import OPERATIONS, rule, rule_each
from graphweld.formats.onnx.operations.windows import average_pool
from graphweld.formats.tables import Raw, only
from graphweld.ir import Value
from graphweld.ir.types import F32
from graphweld.ops.activations import leaky_relu


def _requantized(result: Value, like: Value, scale: Value, zero_point: Value | None) -> Value:
    return quantize(result, scale, zero_point or ops.scalar(0, like.dtype))


def _quantized_binary(
    function: Callable[[Value, Value], Value],
    A: Value,
    A_scale: Value,
    A_zero_point: Value | None,
    B: Value,
    B_scale: Value,
    B_zero_point: Value | None,
    C_scale: Value,
    C_zero_point: Value | None = None,
) -> Value:
    result = function(dequantize(A, A_scale, A_zero_point), dequantize(B, B_scale, B_zero_point))
    steps = plus(result / C_scale, C_zero_point and ops.cast(C_zero_point, F32))  # unlike the rest, these round last
    return _requantized(steps, A, ops.scalar(1, F32), None)


rule_each(_quantized_binary, {"com.microsoft.QLinearAdd": ops.add, "com.microsoft.QLinearMul": ops.mul})


@rule("com.microsoft.QLinearSigmoid")
def quantized_sigmoid(
    X: Value, X_scale: Value, X_zero_point: Value | None, Y_scale: Value, Y_zero_point: Value | None = None
) -> Value:
    return _requantized(ops.sigmoid(dequantize(X, X_scale, X_zero_point)), X, Y_scale, Y_zero_point)


@rule("com.microsoft.QLinearGlobalAveragePool")
def quantized_global_average_pool(
    X: Value, x_scale: Value, x_zero_point: Value, y_scale: Value, y_zero_point: Value, *, channels_last: int = 0
) -> Value:
    only("channels_last", channels_last, 0, 1)
    axes = range(2 - channels_last, X.rank - channels_last)
    return quantize(ops.mean(dequantize(X, x_scale, x_zero_point), axes=axes, keepdims=True), y_scale, y_zero_point)


@rule("com.microsoft.QLinearConcat")
def quantized_concat(Y_scale: Value, Y_zero_point: Value, *inputs: Value, axis: int) -> Value:
    parts = [dequantize(*triple) for triple in zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)]
    return quantize(ops.concat(parts, axis), Y_scale, Y_zero_point)


@rule("com.microsoft.QGemm")
def quantized_gemm(
    A: Value,
    a_scale: Value,
    a_zero_point: Value,
    B: Value,
    b_scale: Value,
    b_zero_point: Value,
    C: Value | None = None,
    y_scale: Value | None = None,
    y_zero_point: Value | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if (y_scale is None) != (y_zero_point is None):
        raise GraphError("QGemm needs both y_scale and y_zero_point, or neither")
    sums = integer_matmul(
        ops.swap_axes(A) if transA else A, ops.swap_axes(B) if transB else B, a_zero_point, b_zero_point
    )
    result = dequantize(plus(sums, C), a_scale * b_scale * alpha)
    return result if y_scale is None else quantize(result, y_scale, y_zero_point)


@rule("com.microsoft.QLinearLeakyRelu")
def quantized_leaky_relu(
    X: Value,
    X_scale: Value,
    X_zero_point: Value | None,
    Y_scale: Value,
    Y_zero_point: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    return _requantized(leaky_relu(dequantize(X, X_scale, X_zero_point), alpha), X, Y_scale, Y_zero_point)


@rule("com.microsoft.QLinearSoftmax")
def quantized_softmax(
    X: Value, X_scale: Value, x_zero_point: Value | None, y_scale: Value, y_zero_point: Value, **attributes: Any
) -> Value:
    """Its attribute `opset` is that of the Softmax which it replaced."""
    opset, x = attributes.pop("opset"), dequantize(X, X_scale, x_zero_point)
    return quantize(OPERATIONS.apply("Softmax", [x], attributes, opset=opset), y_scale, y_zero_point)


@rule("com.microsoft.QLinearAveragePool")
def quantized_average_pool(
    X: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    channels_last: int = 0,
    **window: Any,
) -> Value:
    only("channels_last", channels_last, 0, 1)
    axis = -1 if channels_last else 1
    pooled = average_pool(ops.move_axis(dequantize(X, x_scale, x_zero_point), axis, 1), **window)
    return _requantized(ops.move_axis(pooled, 1, axis), X, y_scale, y_zero_point)


@rule("com.microsoft.QLinearWhere")
def quantized_where(
    condition: Value,
    X: Value,
    x_scale: Value,
    x_zero_point: Value,
    Y: Value,
    y_scale: Value,
    y_zero_point: Value,
    z_scale: Value,
    z_zero_point: Value,
) -> Value:
    chosen = ops.select(condition, dequantize(X, x_scale, x_zero_point), dequantize(Y, y_scale, y_zero_point))
    return quantize(chosen, z_scale, z_zero_point)


@rule("com.microsoft.DynamicQuantizeLSTM")
def quantized_lstm(
    X: Value,
    W: Value,
    R: Value,
    B: Value | None,
    sequence_lens: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    P: Value | None,
    W_scale: Value,
    W_zero_point: Value,
    R_scale: Value,
    R_zero_point: Value,
    **attributes: Raw,
) -> tuple[Value, ...]:
    """The activations stay in floats, which is nearer to the float model than ONNX Runtime comes."""

    def matrices(codes: Value, *parameters: Value) -> Value:
        each = (ops.reshape(p, (codes.shape[0], 1, -1)) for p in parameters)  # one for a direction, or for a column
        return ops.swap_axes(ops.dequantize(codes, *each, dtype=F32))

    weights = matrices(W, W_scale, W_zero_point), matrices(R, R_scale, R_zero_point)
    return lstm(X, *weights, B, sequence_lens, initial_h, initial_c, P, **attributes)
