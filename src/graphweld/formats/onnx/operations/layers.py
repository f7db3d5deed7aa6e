"""Matrix products, normalisations and softmax."""

from __future__ import annotations

from collections.abc import Callable

from graphweld import ops
from graphweld.errors import GraphError
from graphweld.formats import common
from graphweld.formats.einsum import einsum as contract
from graphweld.formats.onnx.operations.shapes import flatten
from graphweld.formats.onnx.operations.table import rule, rule_each
from graphweld.formats.onnx.tensors import CODES
from graphweld.formats.tables import only
from graphweld.ir import Value
from graphweld.ir.types import F64, FLOATS, NARROW_FLOATS
from graphweld.ops.operands import axis_of
from graphweld.ops.precision import rounded_once, widened, with_any_parameters


@rule("MatMul")
def matmul(A: Value, B: Value) -> Value:
    return A @ B


@rule("Gemm")
def gemm(
    A: Value, B: Value, C: Value | None = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Value:
    def scaled(x: Value, factor: float) -> Value:
        real = x if x.dtype in FLOATS or (alpha % 1 == beta % 1 == 0) else ops.cast(x, F64)
        return real if factor == 1 else real * factor

    if A.dtype in NARROW_FLOATS and (alpha != 1 or beta not in (0, 1)):
        return rounded_once(gemm)(A, B, C, alpha, beta, transA, transB)
    product = scaled((ops.swap_axes(A) if transA else A) @ (ops.swap_axes(B) if transB else B), alpha)
    return ops.cast(product if C is None or beta == 0 else product + scaled(C, beta), A.dtype)


@rule("Einsum")
def einsum(*inputs: Value, equation: str) -> Value:
    return contract(equation, inputs)


@rule("Det")
def determinant(X: Value) -> Value:
    """Gaussian elimination with partial pivoting, a column to a step."""
    rows = ops.positions(X.shape[:-1], -1)

    def eliminate(step: Value, state: list[Value], _: list[Value]) -> tuple[list[Value], list[Value]]:
        matrix, product = state
        best = ops.arg_reduce(ops.select(rows >= step, ops.abs(ops.take(matrix, step, -1)), -1), "max", -1, True)
        order = ops.select(ops.equal(rows, step), best, ops.select(ops.equal(rows, best), step, rows))
        matrix = ops.take_along(matrix, ops.broadcast(ops.unsqueeze(order, -1), X.shape), -2)
        row = ops.take(matrix, step, -2)
        pivot = ops.unsqueeze(ops.take(row, step, -1), -1)
        factors = ops.select((rows > step) & ops.not_equal(pivot, 0), ops.take(matrix, step, -1) / pivot, 0)
        signed = ops.squeeze(ops.select(ops.equal(best, step), pivot, -pivot), -1)
        return [matrix - ops.unsqueeze(factors, -1) * ops.unsqueeze(row, -2), product * signed], []

    matrix = widened(X)
    (_, product), _ = ops.scan(eliminate, X.shape[-1], [matrix, ops.full(X.shape[:-2], 1, matrix.dtype)])
    return ops.cast(product, X.dtype)


def _hardmax(x: Value, axis: int) -> Value:
    return ops.cast(ops.equal(ops.positions(x.shape, axis), ops.arg_reduce(x, "max", axis, True)), x.dtype)


def _over_axis(function: Callable[..., Value], input: Value, axis: int | None = None, *, opset: int) -> Value:
    """Before opset 13, these work on everything from the axis onward."""
    along = axis_of((-1 if opset >= 13 else 1) if axis is None else axis, input.rank)
    if opset >= 13 or along == input.rank - 1:
        return function(input, axis=along)
    return ops.reshape(function(flatten(input, along), axis=1), input.shape)


rule_each(_over_axis, {"Softmax": ops.softmax, "LogSoftmax": ops.log_softmax, "Hardmax": _hardmax})


def moments(x: Value, axes: tuple[int, ...]) -> tuple[Value, Value]:
    mean = ops.mean(x, axes=axes, keepdims=True)
    centred = x - mean
    return mean, ops.mean(centred * centred, axes=axes, keepdims=True)


@rule("BatchNormalization")
def batch_normalization(
    X: Value,
    scale: Value,
    B: Value,
    input_mean: Value,
    input_var: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 1,
) -> tuple[Value, ...]:
    only("spatial", spatial, 1)
    only("is_test", is_test, 1)
    stored = used = [input_mean, input_var]
    if training_mode:
        used = [ops.reshape(x, [-1]) for x in moments(widened(X), (0, *range(2, X.rank)))]
    result = with_any_parameters(ops.batch_norm, X, scale, B, *used, epsilon=epsilon)
    updated = map(rounded_once(lambda old, new: old * momentum + new * (1 - momentum)), stored, used)
    return result, *(updated if training_mode else ())


def _stashed(x: Value, stash_type: int) -> Value:
    """`x` in at least the precision that a norm asks for."""
    return ops.cast(x, F64) if stash_type == CODES[F64] else widened(x)


@rule("LayerNormalization")
def layer_normalization(
    X: Value,
    Scale: Value,
    B: Value | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    *,
    outputs: int,
) -> tuple[Value, ...]:
    axes, x = tuple(range(axis_of(axis, X.rank), X.rank)), _stashed(X, stash_type)
    scale, bias = ops.cast(Scale, x.dtype), B and ops.cast(B, x.dtype)
    result = ops.cast(ops.layer_norm(x, scale, bias, axes=axes, epsilon=epsilon), X.dtype)
    if outputs == 1:
        return (result,)
    mean, variance = moments(x, axes)
    return result, ops.cast(mean, "float32"), ops.cast(1 / ops.sqrt(variance + epsilon), "float32")


@rule("RMSNormalization")
def rms_normalization(X: Value, scale: Value, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    x, axes = _stashed(X, stash_type), range(axis_of(axis, X.rank), X.rank)
    if x.dtype == scale.dtype:
        return ops.rms_norm(x, scale, axes=axes, epsilon=epsilon)
    return ops.cast(ops.rms_norm(x, axes=axes, epsilon=epsilon), scale.dtype) * scale  # ONNX rounds before it scales


@rule("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    X: Value, scale: Value, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, *, outputs: int
) -> tuple[Value, ...]:
    result = rms_normalization(X, scale, axis, epsilon, stash_type)
    if outputs == 1:
        return (result,)
    x = _stashed(X, stash_type)
    return result, 1 / ops.sqrt(ops.mean(x * x, axes=range(axis_of(axis, X.rank), X.rank), keepdims=True) + epsilon)


@rule("InstanceNormalization")
def instance_normalization(input: Value, scale: Value, B: Value, epsilon: float = 1e-5) -> Value:
    x, *affine = (widened(x) for x in (input, ops.per_channel(scale, input.rank), ops.per_channel(B, input.rank)))
    if (image := _grouped_image(input)) is None or not scale.shape == B.shape == input.shape[1:2]:
        return ops.cast(ops.layer_norm(x, *affine, axes=range(2, input.rank), epsilon=epsilon), input.dtype)
    groups = input.shape[1]
    assert isinstance(groups, int)
    result = _scaled_by_group(ops.group_norm(widened(image), groups=groups, epsilon=epsilon), scale, B)
    return ops.reshape(ops.cast(result, input.dtype), input.shape)


def _grouped_image(x: Value) -> Value | None:
    """PyTorch exports a group norm as an instance norm of [N, groups, rest]. This finds the tensor before that."""
    if not (reshape := x.made_by(ops.reshape)) or x.rank != 3 or not isinstance(groups := x.shape[1], int):
        return None
    image = reshape.inputs[0]
    fits = image.rank > 2 and image.shape[0] == x.shape[0] and groups > 0 and image.shape[1] % groups == 0
    return image if fits else None


def _scaled_by_group(x: Value, scale: Value, bias: Value) -> Value:
    """The scale and the bias have an element for each channel, or for each group of them."""
    repeated = (ops.broadcast(ops.unsqueeze(y, 1), (y.shape[0], x.shape[1] // y.shape[0])) for y in (scale, bias))
    scale, bias = (ops.per_channel(ops.cast(y, x.dtype), x.rank) for y in repeated)
    return x * scale + bias


@rule("GroupNormalization")
def group_normalization(
    X: Value, scale: Value, bias: Value, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    """The scale and the bias are per channel, or before opset 21 per group."""
    if (
        X.rank > 1
        and isinstance(X.shape[1], int)
        and any(y.type.size not in (X.shape[1], num_groups) for y in (scale, bias))
    ):
        raise GraphError(f"{scale.type} and {bias.type} fit neither the channels of {X.type} nor {num_groups} group(s)")
    return ops.cast(
        _scaled_by_group(ops.group_norm(_stashed(X, stash_type), groups=num_groups, epsilon=epsilon), scale, bias),
        X.dtype,
    )


@rule("LpNormalization")
@rounded_once
def lp_normalization(input: Value, axis: int = -1, p: int = 2) -> Value:
    only("p", p, 1, 2)
    total = ops.reduce(ops.abs(input) if p == 1 else input * input, "sum", axis, True)
    is_zero = ops.equal(total, 0)
    total = ops.select(is_zero, 1, total)  # dividing by 0 would spoil the slope
    return ops.select(is_zero, 0, input / (total if p == 1 else ops.sqrt(total)))


@rule("LRN")
def local_response(X: Value, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    pads = (size - 1) // 2, size // 2
    return ops.cast(common.local_response_norm(widened(X), 1, pads, alpha, beta, bias), X.dtype)


@rule("Dropout")
def dropout(
    data: Value, ratio: float | None = None, training_mode: bool = False, seed: int = 0, is_test: int = 1, *, opset: int
) -> tuple[Value, Value]:
    if ratio != 0:
        only("training_mode", training_mode, False)
        only("is_test", is_test, 1)
    return data, ops.full(data.shape, 1, bool if opset >= 10 else data.dtype)
