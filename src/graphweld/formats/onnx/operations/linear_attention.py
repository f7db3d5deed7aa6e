"""The parts of a gated DeltaNet layer, as onnxruntime-genai writes them for Qwen3.5 and LFM2."""

from __future__ import annotations

from collections.abc import Callable

from graphweld import ops
from graphweld.errors import GraphError
from graphweld.formats.common import fixed
from graphweld.formats.onnx.operations.fused import flag
from graphweld.formats.onnx.operations.table import rule
from graphweld.formats.onnx.operations.windows import conv
from graphweld.formats.tables import choose, only
from graphweld.ir import Dim, Value
from graphweld.ops import activations
from graphweld.ops.precision import rounded_once, widened
from graphweld.ops.transformer import scaled

_GATES: dict[str, Callable[[Value], Value]] = {"silu": activations.silu, "swish": activations.silu}


@rule("com.microsoft.CausalConvWithState")
@rounded_once
def causal_conv(
    input: Value,
    weight: Value,
    bias: Value | None = None,
    past_state: Value | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
) -> tuple[Value, ...]:
    """A depthwise convolution whose state is the frames that the next call will need."""
    only("ndim", ndim, 1)
    only("state_window", state_window, 0)
    is_last, (channels, _, taps) = flag("channels_last", channels_last), map(fixed, weight.shape)

    def channels_first(x: Value) -> Value:
        return ops.swap_axes(ops.reshape(x, (*x.shape[:2], channels))) if is_last else x

    def as_given(x: Value) -> Value:
        return ops.reshape(ops.swap_axes(x), (x.shape[0], x.shape[2], *input.shape[2:])) if is_last else x

    x, reach = channels_first(input), (taps - 1) * dilation
    shape = x.shape[0], channels, reach
    frames = ops.concat(
        [ops.relabel(channels_first(past_state), shape) if past_state else ops.full(shape, 0, x.dtype), x], 2
    )
    y = conv(frames, weight, bias, group=channels, dilations=[dilation])
    y = choose("activation", activation, {"none": lambda y: y, **_GATES})(y)
    return as_given(y), as_given(ops.narrow(frames, 2, x.shape[2], reach))


@rule("com.microsoft.LinearAttention")
def linear_attention(
    query: Value,
    key: Value,
    value: Value,
    past_state: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[Value, ...]:
    """Each head's state is a matrix from keys to values. A token decays it, writes to it, and then reads it."""
    only("state_window", state_window, 0)
    only("update_rule", update_rule, "linear", "gated", "delta", "gated_delta")
    is_gated, is_delta = "gated" in update_rule, "delta" in update_rule
    if (is_gated and decay is None) or (is_delta and beta is None):
        raise GraphError(f"update_rule={update_rule!r} lacks its decay or its beta")
    (batch, length, _), size = query.shape, query.shape[2] // q_num_heads
    readers = max(q_num_heads, kv_num_heads)

    def by_step(x: Value, have: Dim, wanted: int) -> Value:
        """As [steps, batch, wanted, features]. Neighbouring heads share one if there are too few."""
        heads = ops.reshape(widened(x), (batch, length, have, 1, x.shape[2] // have))
        repeated = ops.broadcast(heads, (batch, length, have, wanted // have, heads.shape[4]))
        return ops.swap_axes(ops.merge_axes(repeated, 2), 0, 1)

    sequences = {
        "q": by_step(query, q_num_heads, readers),
        "k": by_step(key, key.shape[2] // size, kv_num_heads),
        "v": by_step(value, kv_num_heads, kv_num_heads),
    }
    if is_gated and decay:
        sequences["kept"] = ops.exp(by_step(decay, kv_num_heads, kv_num_heads))
    if is_delta and beta:
        sequences["rate"] = by_step(beta, beta.shape[2], kv_num_heads)

    def step(_: Value, carried: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        (state,), row = carried, dict(zip(sequences, rows))
        k, v = ops.unsqueeze(row["k"], 3), row["v"]
        state = state * ops.unsqueeze(row["kept"], 3) if is_gated else state
        v = (v - ops.reduce(state * k, "sum", 2)) * row["rate"] if is_delta else v
        state += k * ops.unsqueeze(v, 2)
        q = ops.reshape(row["q"], (batch, kv_num_heads, readers // kv_num_heads, size, 1))
        return [state], [ops.reduce(q * ops.unsqueeze(state, 2), "sum", 3)]

    width, dtype = sequences["v"].shape[3], sequences["v"].dtype
    shape = batch, kv_num_heads, size, width
    first = ops.cast(ops.relabel(past_state, shape), dtype) if past_state else ops.full(shape, 0, dtype)
    (state,), (reads,) = ops.scan(step, length, [first], [*sequences.values()])
    y = ops.reshape(ops.swap_axes(scaled(reads, size, scale or None), 0, 1), (batch, length, readers * width))
    return ops.cast(y, query.dtype), ops.cast(state, (past_state or query).dtype)


@rule("com.microsoft.LinearAttentionGate")
def linear_attention_gate(a: Value, dt_bias: Value, decay_scale: Value, b: Value | None = None) -> tuple[Value, ...]:
    decay = ops.cast(decay_scale * activations.softplus(widened(a) + dt_bias), a.dtype)
    return (decay, ops.sigmoid(b)) if b else (decay,)


@rule("com.microsoft.GatedRMSNorm")
@rounded_once
def gated_rms_norm(X: Value, scale: Value, gate: Value, *, activation: str = "silu", epsilon: float = 1e-5) -> Value:
    """Each run of the last axis that is as long as `scale` has its own norm."""
    heads = ops.reshape(X, (*X.shape[:-1], X.shape[-1] // scale.shape[0], scale.shape[0]))
    normal = ops.reshape(ops.rms_norm(heads, scale, axes=[-1], epsilon=epsilon), X.shape)
    functions: dict[str, Callable[[Value], Value]] = {"sigmoid": ops.sigmoid, **_GATES}
    return normal * choose("activation", activation, functions)(gate)


@rule("com.microsoft.GatedAdd")
def gated_add(X: Value, Y: Value, gate: Value) -> Value:
    return X + Y * gate
