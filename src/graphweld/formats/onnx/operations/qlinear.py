"""ONNX Runtime's own operators on quantised tensors, which its quantisers write in place of float ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphweld import ops
from graphweld.errors import GraphError
from graphweld.formats.onnx.operations.attention import self_attention
from graphweld.formats.onnx.operations.fused import (
    dynamically_quantized_matmul,
    embed_layer_normalization,
    integer_matmul_to_float,
    plus,
)
from graphweld.formats.onnx.operations.quantization import check_zero_point, dequantize, integer_matmul, quantize
from graphweld.formats.onnx.operations.recurrence import each_direction, row, summed_bias
from graphweld.formats.onnx.operations.table import OPERATIONS, rule, rule_each
from graphweld.formats.onnx.operations.windows import average_pool
from graphweld.formats.tables import Raw, only
from graphweld.ir import Value
from graphweld.ir.types import F32, I64
from graphweld.ops.activations import leaky_relu
from graphweld.ops.recurrent import gates_of, lstm_cell


def _requantized(result: Value, like: Value, scale: Value, zero_point: Value | None) -> Value:
    check_zero_point(like, zero_point)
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
    check_zero_point(A, C_zero_point)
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
    mean = ops.mean(dequantize(X, x_scale, x_zero_point), axes=axes, keepdims=True)
    return _requantized(mean, X, y_scale, y_zero_point)


@rule("com.microsoft.QLinearConcat")
def quantized_concat(Y_scale: Value, Y_zero_point: Value, *inputs: Value, axis: int) -> Value:
    parts = [dequantize(*triple) for triple in zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)]
    return _requantized(ops.concat(parts, axis), inputs[0], Y_scale, Y_zero_point)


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
    return _requantized(OPERATIONS.apply("Softmax", [x], attributes, opset=opset), X, y_scale, y_zero_point)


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
    return _requantized(chosen, X, z_scale, z_zero_point)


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
    """As in ONNX Runtime, a direction rounds all of its input at once, and its whole batch's state at each step."""
    is_coupled = bool(attributes.pop("input_forget", 0))

    def product(x: Value, at: int, *weight: Value) -> Value:
        codes, scale, zero_point = (row(each, at) for each in weight)
        return dynamically_quantized_matmul(x, codes, scale, zero_point)

    def layer(at: int, x: Value, h: Value, c: Value, *_: Value, reverse: bool, **cell: Raw) -> list[Value]:
        steps, peepholes = x.shape[0], gates_of(row(P, at), "iof") if P else None
        lengths = ops.cast(sequence_lens, I64) if sequence_lens else ops.broadcast(ops.scalar(steps, I64), h.shape[:1])
        time = ops.unsqueeze(ops.iota(steps), 1)
        is_live = ops.unsqueeze(time < lengths, 2)

        def in_order(y: Value) -> Value:
            """Each item is reversed within its own length, which decides whose states are rounded together."""
            mirrored = ops.select(time < lengths, lengths - 1 - time, time)
            return ops.gather(y, [mirrored, ops.iota(y.shape[1])]) if reverse else y

        def step(_: Value, states: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
            (shown, h, c), (projected, live) = states, rows
            total = projected + product(shown, at, R, R_scale, R_zero_point)
            new_h, new_c = lstm_cell(total, c, "iofc", peepholes=peepholes, coupled=is_coupled, **cell)
            shown = ops.select(live, new_h, 0)
            return [shown, ops.select(live, new_h, h), ops.select(live, new_c, c)], [shown]

        if sequence_lens:  # steps that no item reaches have no part in the range
            x = ops.select(ops.unsqueeze(time < ops.reduce(lengths, "max"), 2), x, 0)
        projected = plus(product(in_order(x), at, W, W_scale, W_zero_point), summed_bias(B, at))
        finals, (outputs,) = ops.scan(step, steps, [h, h, c], [projected, is_live])
        return [in_order(outputs), *(ops.select(ops.unsqueeze(lengths > 0, 1), state, 0) for state in finals[1:])]

    weights, defaults = (ops.swap_axes(W), ops.swap_axes(R)), ["Sigmoid", "Tanh", "Tanh"]
    return each_direction(layer, X, *weights, [initial_h, initial_c], defaults, **attributes)


@rule("com.microsoft.QAttention")
def quantized_attention(
    input: Value,
    weight: Value,
    bias: Value,
    input_scale: Value,
    weight_scale: Value,
    mask_index: Value | None = None,
    input_zero_point: Value | None = None,
    weight_zero_point: Value | None = None,
    past: Value | None = None,
    *,
    outputs: int,
    **attributes: Any,
) -> tuple[Value, ...]:
    """Only the projection is quantised."""
    zero_points = input_zero_point, weight_zero_point
    projected = integer_matmul_to_float(input, weight, input_scale, weight_scale, *zero_points, bias)
    return self_attention(projected, mask_index, past, None, outputs=outputs, **attributes)


@rule("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    input_ids: Value, segment_ids: Value | None, *operands: Value | None, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    """The operands are three tables, gamma and beta; then the mask; then five scales, and five zero points."""
    triples = zip(operands[:5], operands[6:11], operands[11:], strict=True)
    tables: list[Any] = [x and scale and dequantize(x, scale, zero_point) for x, scale, zero_point in triples]
    words, places, segments, gamma, beta = tables
    inputs = input_ids, segment_ids, words, places, segments, gamma, beta, operands[5]
    return embed_layer_normalization(*inputs, epsilon=epsilon)[:2]
