"""What ONNX Runtime's graph optimiser makes of a layer and the operations that follow it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphweld import ops
from graphweld.formats.onnx.operations.fused import flag, plus
from graphweld.formats.onnx.operations.layers import gemm
from graphweld.formats.onnx.operations.quantization import quantized_conv
from graphweld.formats.onnx.operations.table import OPERATIONS, rule
from graphweld.formats.onnx.operations.windows import conv, max_pool
from graphweld.formats.tables import choose, only
from graphweld.ir import Value
from graphweld.ops import activations
from graphweld.ops.precision import rounded_once

_AFTER_CONV: dict[str, Callable[..., Value]] = {
    "": lambda x: x,
    "Clip": activations.clip,
    "HardSigmoid": activations.hard_sigmoid,
    "HardSwish": lambda x, alpha=1 / 6, beta=0.5: x * activations.hard_sigmoid(x, alpha, beta),
    "LeakyRelu": activations.leaky_relu,
    "Relu": ops.relu,
    "Sigmoid": ops.sigmoid,
    "Tanh": ops.tanh,
}
_AFTER_GEMM = (
    "Elu HardSigmoid LeakyRelu ParametricSoftplus Relu ScaledTanh Selu Sigmoid Softplus Softsign Tanh ThresholdedRelu"
)


@rule("com.microsoft.FusedConv")
def fused_conv(
    X: Value,
    W: Value,
    B: Value | None = None,
    Z: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Value:
    return choose("activation", activation, _AFTER_CONV)(plus(conv(X, W, B, **window), Z), *activation_params)


@rule("com.microsoft.FusedGemm")
def fused_gemm(A: Value, B: Value, C: Value | None = None, *, activation: str, opset: int, **attributes: Any) -> Value:
    """An attribute such as `activation_alpha` is the activation's `alpha`."""
    only("activation", activation, *_AFTER_GEMM.split())
    own = {key.removeprefix("activation_"): attributes.pop(key) for key in [*attributes] if "activation_" in key}
    return OPERATIONS.apply(activation, [gemm(A, B, C, **attributes)], own, opset=opset)


rule("ScaledTanh")(rounded_once(activations.scaled_tanh))


@rule("ParametricSoftplus")
@rounded_once
def parametric_softplus(X: Value, *, alpha: float, beta: float) -> Value:
    return activations.softplus(X * beta) * alpha


@rule("com.microsoft.QLinearConv")
def quantized_conv_in_any_layout(x: Value, *operands: Value, channels_last: int = 0, **window: Any) -> Value:
    """The weights keep their usual layout."""
    axis = -1 if flag("channels_last", channels_last) else 1
    return ops.move_axis(quantized_conv(ops.move_axis(x, axis, 1), *operands, **window), 1, axis)


@rule("com.microsoft.NhwcMaxPool")
def max_pool_with_channels_last(x: Value, **window: Any) -> Value:
    return ops.move_axis(max_pool(ops.move_axis(x, -1, 1), **window, outputs=1)[0], 1, -1)


@rule("MemcpyFromHost", "MemcpyToHost")
def copy_between_devices(X: Value) -> Value:
    return X
