"""Attention, and the fused layers of `torch.nn` that are built on it."""

from __future__ import annotations

import math

from graphweld import ops
from graphweld.formats.aten.activations import safe_softmax
from graphweld.formats.aten.creation import native_dropout, tril
from graphweld.formats.aten.reductions import logsumexp
from graphweld.formats.aten.table import row
from graphweld.formats.aten.views import chunk, flatten, repeat_interleave, unflatten
from graphweld.formats.tables import only
from graphweld.ir import Dim, Value
from graphweld.ir.types import BOOL
from graphweld.ops.precision import rounded_once, widened

_PADDING_MASK = 1  # the `mask_type` of a mask with one row of keys for each item of the batch


def _scaled(x: Value, depth: Dim, scale: float | None) -> Value:
    if scale is not None:
        return x * scale
    return x * (1 / math.sqrt(depth)) if isinstance(depth, int) else x / ops.sqrt(ops.scalar(depth, x.dtype))


def _scores(query: Value, key: Value, mask: Value | None, is_causal: bool, scale: float | None) -> Value:
    scores = _scaled(query @ ops.swap_axes(key), query.shape[-1], scale)
    if is_causal:
        scores = ops.select(tril(ops.full(scores.shape[-2:], True, BOOL)), scores, -math.inf)
    if mask is None:
        return scores
    return ops.select(mask, scores, -math.inf) if mask.dtype == BOOL else scores + ops.cast(mask, scores.dtype)


def _weights(scores: Value, mask: Value | None) -> Value:
    return ops.softmax(scores, axis=-1) if mask is None else safe_softmax(scores, -1)


def for_each_head(x: Value, query: Value) -> Value:
    """Keys or values, where a group of the query's heads may share one."""
    return x if x.shape[-3] == query.shape[-3] else repeat_interleave(x, query.shape[-3] // x.shape[-3], -3)


@row()
@rounded_once
def scaled_dot_product_attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    if enable_gqa:
        key, value = for_each_head(key, query), for_each_head(value, query)
    weights = _weights(_scores(query, key, attn_mask, is_causal, scale), attn_mask)
    return (native_dropout(weights, dropout_p, True)[0] if dropout_p else weights) @ value


@row("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    query: Value,
    key: Value,
    value: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> tuple[Value, Value]:
    """The second result is for PyTorch's own backward kernel."""
    only("dropout_p", dropout_p, 0)
    keys, values = (for_each_head(widened(x), query) for x in (key, value))
    scores = _scores(widened(query), keys, attn_mask, is_causal, scale)
    return ops.cast(_weights(scores, attn_mask) @ values, query.dtype), logsumexp(scores, [-1])


@row("_scaled_dot_product_flash_attention_for_cpu_backward")
@rounded_once
def flash_attention_backward(
    grad_out: Value,
    query: Value,
    key: Value,
    value: Value,
    out: Value,
    logsumexp: Value,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> tuple[Value, Value, Value]:
    def shared(gradient: Value) -> Value:
        return ops.reduce(unflatten(gradient, 1, [key.shape[1], query.shape[1] // key.shape[1]]), "sum", 2)

    only("dropout_p", dropout_p, 0)
    keys, values = for_each_head(key, query), for_each_head(value, query)
    weights = _weights(_scores(query, keys, attn_mask, is_causal, scale), attn_mask)
    centre = ops.reduce(grad_out * out, "sum", -1, keepdims=True)
    slopes = _scaled(weights * (grad_out @ ops.swap_axes(values) - centre), query.shape[-1], scale)
    return slopes @ keys, shared(ops.swap_axes(slopes) @ query), shared(ops.swap_axes(weights) @ grad_out)


@row("_native_multi_head_attention")
def multi_head_attention(
    query: Value,
    key: Value,
    value: Value,
    embed_dim: int,
    num_head: int,
    qkv_weight: Value,
    qkv_bias: Value,
    proj_weight: Value,
    proj_bias: Value,
    mask: Value | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Value, Value]:
    """Whatever its dtype, the mask hides the keys at which it is not zero."""
    q, k, v = (
        ops.swap_axes(unflatten(ops.linear(x, weight, bias), -1, [num_head, embed_dim // num_head]), 1, 2)
        for x, weight, bias in zip((query, key, value), chunk(qkv_weight, 3), chunk(qkv_bias, 3))
    )
    if mask is not None:
        mask = ~ops.cast(ops.unsqueeze(mask, (1, 2)) if (mask_type, mask.rank) == (_PADDING_MASK, 2) else mask, BOOL)
    weights = ops.softmax(_scores(q, k, mask, False, None), axis=-1)
    result = ops.linear(flatten(ops.swap_axes(weights @ v, 1, 2), 2), proj_weight, proj_bias)
    if not need_weights:
        return result, ops.full([0], 0, result.dtype)
    return result, ops.mean(weights, axes=(1,)) if average_attn_weights else weights


@row("_transformer_encoder_layer_fwd")
def encoder_layer(
    src: Value,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Value,
    qkv_bias: Value,
    proj_weight: Value,
    proj_bias: Value,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Value,
    norm_bias_1: Value,
    norm_weight_2: Value,
    norm_bias_2: Value,
    ffn_weight_1: Value,
    ffn_bias_1: Value,
    ffn_weight_2: Value,
    ffn_bias_2: Value,
    mask: Value | None = None,
    mask_type: int | None = None,
) -> Value:
    def attend(x: Value) -> Value:
        projections = qkv_weight, qkv_bias, proj_weight, proj_bias
        return multi_head_attention(x, x, x, embed_dim, num_heads, *projections, mask, False, mask_type=mask_type)[0]

    def feed(x: Value) -> Value:
        hidden = ops.linear(x, ffn_weight_1, ffn_bias_1)
        return ops.linear(ops.gelu(hidden) if use_gelu else ops.relu(hidden), ffn_weight_2, ffn_bias_2)

    for block, *affine in ((attend, norm_weight_1, norm_bias_1), (feed, norm_weight_2, norm_bias_2)):
        if norm_first:
            src = src + block(ops.layer_norm(src, *affine, axes=(-1,), epsilon=eps))
        else:
            src = ops.layer_norm(src + block(src), *affine, axes=(-1,), epsilon=eps)
    return src
