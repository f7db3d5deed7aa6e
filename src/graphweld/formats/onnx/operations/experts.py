"""Mixtures of experts. Each expert is a network of two layers, and runs on just the tokens that chose it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from graphweld import ops
from graphweld.errors import GraphError, UnsupportedError
from graphweld.formats.common import fixed
from graphweld.formats.onnx.operations.fused import flag, unpacked
from graphweld.formats.onnx.operations.table import rule
from graphweld.formats.tables import Raw, choose, only
from graphweld.ir import Value, dims
from graphweld.ir.types import U8
from graphweld.ops import activations
from graphweld.ops.precision import widened

Layer = Callable[[int, Value], Value]  # (the expert's number, its tokens) -> the layer's result

_CHUNK = 24  # tokens that an expert takes at a time. With one size for all experts, their kernels are compiled once


def _own(x: Value, expert: int) -> Value:
    return ops.squeeze(ops.narrow(x, 0, expert, 1), 0)


def _swiglu(x: Value, alpha: float, beta: float, limit: float | None) -> Value:
    """The gates and the linear terms alternate."""
    gate, linear = (ops.slice_range(x, -1, first, None, 2) for first in (0, 1))
    if limit is not None:
        gate, linear = ops.minimum(gate, limit), ops.clip(linear, -limit, limit)
    return gate * ops.sigmoid(gate * alpha) * (linear + beta)


def _mixture(
    input: Value,
    logits: Value,
    given_shares: Value | None,
    first: Layer,
    second: Layer,
    *,
    activation_alpha: float = 1,
    activation_beta: float = 0,
    activation_type: str = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float | None = None,
    use_sparse_mixer: int = 0,
    **unknown: Raw,
) -> Value:
    if unknown:
        raise UnsupportedError(f"a mixture of experts with {', '.join(unknown)} is not supported")
    only("use_sparse_mixer", use_sparse_mixer, 0)
    only("swiglu_fusion", swiglu_fusion, 1 if activation_type == "swiglu" else 0)
    functions: dict[str, Callable[[Value], Value]] = {
        "gelu": partial(ops.gelu, approximate=True),
        "identity": lambda x: x,
        "relu": ops.relu,
        "silu": activations.silu,
        "swiglu": partial(_swiglu, alpha=activation_alpha, beta=activation_beta, limit=swiglu_limit),
    }
    activate = choose("activation_type", activation_type, functions)
    x = widened(ops.merge_axes(input, 0) if input.rank == 3 else input)
    logits = widened(ops.relabel(logits, (x.shape[0], logits.shape[1])))
    experts, normalizes = fixed(logits.shape[1]), flag("normalize_routing_weights", normalize_routing_weights)
    chosen = experts - 1 - ops.top_k(ops.flip(logits, 1), k)[1]  # of two that tie, ONNX Runtime takes the later
    shares = ops.take_along(widened(given_shares) if given_shares else ops.softmax(logits), chosen, 1)
    shares = shares / ops.reduce(shares, "sum", 1, True) if normalizes else shares
    is_chosen = ops.equal(ops.unsqueeze(chosen, 0), ops.per_channel(ops.iota(experts), 3, 0))  # [experts, tokens, k]
    weights = ops.reduce(ops.select(is_chosen, shares, 0), "sum", 2)
    places, counts = ops.compact(ops.reduce(is_chosen, "max", 2))
    size = dims.minimum(x.shape[0], _CHUNK)

    def chunk(expert: int, step: Value, carried: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        count, slots = _own(counts, expert), step * size + ops.iota(size)
        tokens = ops.take(_own(places, expert), ops.minimum(slots, count - 1), 0)
        y = second(expert, activate(first(expert, ops.take(x, tokens, 0))))
        y = ops.select(
            ops.unsqueeze(slots < count, 1), y * ops.unsqueeze(ops.take(_own(weights, expert), tokens, 0), 1), 0
        )
        return (step + 1) * size < count, [ops.scatter(carried[0], [tokens], y, "sum")], []

    total = ops.full(x.shape, 0, x.dtype)
    for expert in range(experts):
        (total,), _ = ops.while_loop(partial(chunk, expert), _own(counts, expert) > 0, [total])
    return ops.cast(ops.reshape(total, input.shape), input.dtype)


def _refuse_third_layer(*operands: Value | None) -> None:
    if any(operands):
        remedy = "Interleave it with the first, as swiglu_fusion=1 does. ONNX Runtime needs that on a CPU too."
        raise UnsupportedError("a mixture of experts with a separate fc3 is not supported", remedy=remedy)


def _linear(weight: Value, bias: Value | None, expert: int, x: Value) -> Value:
    return ops.linear(x, ops.cast(weight, x.dtype), bias and ops.cast(_own(bias, expert), x.dtype))


@rule("com.microsoft.MoE")
def mixture_of_experts(
    input: Value,
    router_probs: Value,
    fc1_experts_weights: Value,
    fc1_experts_bias: Value | None,
    fc2_experts_weights: Value,
    fc2_experts_bias: Value | None = None,
    *fc3: Value | None,
    **attributes: Raw,
) -> Value:
    def layer(weights: Value, bias: Value | None) -> Layer:
        """Older files declare [experts, in, out], but hold [experts, out, in] like the rest."""
        return lambda expert, x: _linear(ops.reshape(_own(weights, expert), (-1, x.shape[1])), bias, expert, x)

    _refuse_third_layer(*fc3)
    first, second = layer(fc1_experts_weights, fc1_experts_bias), layer(fc2_experts_weights, fc2_experts_bias)
    return _mixture(input, router_probs, None, first, second, **attributes)


@rule("com.microsoft.QMoE")
def quantized_mixture_of_experts(
    input: Value,
    router_probs: Value,
    fc1_experts_weights: Value,
    fc1_scales: Value,
    fc1_experts_bias: Value | None,
    fc2_experts_weights: Value,
    fc2_scales: Value,
    fc2_experts_bias: Value | None = None,
    fc3_experts_weights: Value | None = None,
    fc3_scales: Value | None = None,
    fc3_experts_bias: Value | None = None,
    fc1_zero_points: Value | None = None,
    fc2_zero_points: Value | None = None,
    fc3_zero_points: Value | None = None,
    router_weights: Value | None = None,
    *,
    accuracy_level: int = 0,
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    **attributes: Raw,
) -> Value:
    def layer(codes: Value, scales: Value, zeros: Value | None, bias: Value | None, bits: int) -> Layer:
        only("expert_weight_bits", bits, 2, 4, 8)
        rows, blocks = scales.shape[1], scales.shape[2] if scales.rank == 3 else 1

        def apply(expert: int, x: Value) -> Value:
            size = block_size if blocks != 1 else fixed(x.shape[1])
            if codes.dtype != U8 or blocks * size != x.shape[1]:
                raise GraphError(f"the experts {codes.type} and their scales {scales.type} do not fit {x.type}")
            zero = ops.scalar(2 ** (bits - 1), U8)
            if zeros is not None:  # packed along the blocks, or along the rows if there are none
                fields = unpacked(_own(zeros, expert), bits)
                zero = ops.reshape(ops.narrow(fields, -1, 0, blocks if zeros.rank == 3 else rows), (rows, blocks))
            integers, scale = unpacked(ops.reshape(_own(codes, expert), (rows, -1)), bits), _own(scales, expert)
            weight = ops.dequantize(integers, ops.reshape(scale, (rows, blocks)), zero, dtype=x.dtype, blocks=(1, size))
            return _linear(
                weight, bias, expert, ops.round_blocks(x, size=size) if accuracy_level == 4 and blocks != 1 else x
            )

        return apply

    if router_weights is None:  # ONNX Runtime then takes the softmax of the chosen logits alone
        attributes["normalize_routing_weights"] = 1
    only("quant_type", quant_type, "int")
    only("weights_prepacked", weights_prepacked, -1, 0)
    _refuse_third_layer(fc3_experts_weights, fc3_scales, fc3_experts_bias, fc3_zero_points)
    bits = [own or expert_weight_bits for own in (fc1_expert_weight_bits, fc2_expert_weight_bits)]
    first = layer(fc1_experts_weights, fc1_scales, fc1_zero_points, fc1_experts_bias, bits[0])
    second = layer(fc2_experts_weights, fc2_scales, fc2_zero_points, fc2_experts_bias, bits[1])
    return _mixture(input, router_probs, router_weights, first, second, **attributes)
