"""Activation functions, and the backward operations that autograd records for them."""

from __future__ import annotations

from graphweld import ops
from graphweld.formats.aten.elementwise import unary
from graphweld.formats.aten.scalars import Operand, convert, promote
from graphweld.formats.aten.table import row
from graphweld.ir import DType, Value
from graphweld.ops import activations
from graphweld.ops.precision import rounded_once, widened

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@row(result="pointwise")
def gelu(self: Value, approximate: str = "none") -> Value:
    return ops.gelu(self, approximate={"none": False, "tanh": True}[approximate])


@row(result="pointwise")
@rounded_once
def leaky_relu(self: Value, negative_slope: float = 0.01) -> Value:
    return activations.leaky_relu(self, negative_slope)


@row("prelu", "_prelu_kernel", result="pointwise")
def prelu(self: Value, weight: Value) -> Value:
    slope = ops.per_channel(weight, self.rank) if self.rank > 1 and weight.rank == 1 else weight
    return activations.leaky_relu(self, slope)


@row(result="pointwise")
@rounded_once
def elu(self: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    negative = ops.select(self > 0, 0, self)  # `minimum` would halve the slope at 0
    return ops.select(self > 0, self * scale, ops.expm1(negative * input_scale) * (alpha * scale))


@row(result="pointwise")
def celu(self: Value, alpha: float = 1) -> Value:
    return elu(self, alpha, 1, 1 / alpha)


@row("graphweld.flat_clamp", result="pointwise")
def flat_clamp(self: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    low, high = (None if bound is None else convert(bound, self.dtype) for bound in (min, max))
    return ops.clip(self, low, high, flat_at_bounds=True)


@row(result="pointwise")
def hardtanh(self: Value, min_val: Operand = -1, max_val: Operand = 1) -> Value:
    return flat_clamp(self, min_val, max_val)


def _is_at_most(x: Value, threshold: Operand) -> Value:
    x = widened(x)
    return x <= convert(threshold, x.dtype)


@row("threshold", "_threshold", result="pointwise")
def threshold(self: Value, threshold: Operand, value: Operand) -> Value:
    return ops.select(_is_at_most(self, threshold), convert(value, self.dtype), self)


@row(result="pointwise")
@rounded_once
def softplus(self: Value, beta: float = 1, threshold: float = 20) -> Value:
    return ops.select(self * beta > threshold, self, ops.log1p(ops.exp(ops.minimum(self * beta, threshold))) / beta)


@row(result="pointwise")
@rounded_once
def softshrink(self: Value, lambd: float = 0.5) -> Value:
    return ops.select(ops.abs(self) <= lambd, 0, ops.select(self > 0, self - lambd, self + lambd))


@row()
def glu(self: Value, dim: int = -1) -> Value:
    value, gate = ops.split(self, dim, [self.shape[dim] // 2] * 2)
    return value * ops.sigmoid(gate)


def _hard_sigmoid(x: Value) -> Value:
    return activations.relu6(x + 3) / 6


def _log_sigmoid(x: Value) -> Value:
    return -activations.softplus(-x)


@row(result="pointwise")
def log_sigmoid_forward(self: Value) -> tuple[Value, Value]:
    """The second result is for PyTorch's own backward kernel."""
    return _log_sigmoid(self), ops.exp(-ops.abs(self))


unary("relu", ops.relu, promote)
unary("relu6", activations.relu6, promote)
unary("selu", lambda x: elu(x, _SELU_ALPHA, _SELU_SCALE))
unary("silu", activations.silu)
unary("mish", rounded_once(lambda x: x * ops.tanh(softplus(x))))
unary("hardsigmoid", _hard_sigmoid)
unary("hardswish", lambda x: x * _hard_sigmoid(x))
unary("log_sigmoid", _log_sigmoid)


def _normalizing(name: str, function: ops.Composite) -> None:
    @row(name)
    def public(self: Value, dim: int, dtype: DType | None = None) -> Value:
        x = ops.reshape(ops.cast(self, dtype or self.dtype), self.shape or (1,))
        return ops.reshape(function(x, axis=dim), self.shape)

    @row(f"_{name}")
    def internal(self: Value, dim: int, half_to_float: bool) -> Value:
        return public(ops.cast(self, "float32") if half_to_float else self, dim)


_normalizing("softmax", ops.softmax)
_normalizing("log_softmax", ops.log_softmax)


@row("_safe_softmax")
def safe_softmax(self: Value, dim: int, dtype: DType | None = None) -> Value:
    return ops.safe_softmax(ops.cast(self, dtype or self.dtype), axis=dim)


@row(result="pointwise")
def tanh_backward(grad_output: Value, output: Value) -> Value:
    return grad_output * (1 - output * output)


@row(result="pointwise")
def sigmoid_backward(grad_output: Value, output: Value) -> Value:
    return grad_output * (1 - output) * output


@row(result="pointwise")
def threshold_backward(grad_output: Value, self: Value, threshold: Operand) -> Value:
    return ops.select(_is_at_most(self, threshold), 0, grad_output)


@row("_softmax_backward_data")
def softmax_backward(grad_output: Value, output: Value, dim: int, input_dtype: DType) -> Value:
    return ops.cast(output * (grad_output - ops.reduce(grad_output * output, "sum", dim, keepdims=True)), input_dtype)


@row("_log_softmax_backward_data")
def log_softmax_backward(grad_output: Value, output: Value, dim: int, input_dtype: DType) -> Value:
    return ops.cast(grad_output - ops.exp(output) * ops.reduce(grad_output, "sum", dim, keepdims=True), input_dtype)
