"""ONNX Runtime's fused attention operators. The standard's own are read through their definitions."""

from __future__ import annotations

import numpy as np

from graphweld import ops
from graphweld.errors import UnsupportedError
from graphweld.formats import recipes
from graphweld.formats.onnx.operations.fused import plus
from graphweld.formats.onnx.operations.table import rule
from graphweld.formats.tables import only
from graphweld.ir import Value
from graphweld.ir.types import I64


def _heads(x: Value, count: int) -> Value:
    """[batch, length, heads * size] as [batch, heads, length, size]."""
    if x.rank != 3:
        raise UnsupportedError(f"attention on the packed {x.type} is not supported", remedy="Export it unfused.")
    return ops.swap_axes(ops.reshape(x, (*x.shape[:2], count, x.shape[2] // count)), 1, 2)


def _joined(x: Value) -> Value:
    return ops.reshape(ops.swap_axes(x, 1, 2), (x.shape[0], x.shape[2], x.shape[1] * x.shape[3]))


def _scores(query: Value, key: Value, scale: float) -> Value:
    return (query @ ops.swap_axes(key)) * (scale or recipes.fixed(query.shape[-1]) ** -0.5)


def _attend(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    bias: Value | None,
    causal: int,
    scale: float,
    fill: float,
) -> Value:
    """`mask` holds each row's length, or flags for the keys, or flags for each query and key."""
    scores = _scores(query, key, scale)
    keys = ops.iota(key.shape[2])
    if mask is not None:
        if mask.rank == 1:
            mask = keys < ops.cast(ops.unsqueeze(ops.relabel(mask, query.shape[:1]), 1), I64)
        scores += ops.select(
            ops.unsqueeze(ops.cast(mask, bool), range(1, 5 - mask.rank)), ops.scalar(0, scores.dtype), fill
        )
    if causal:
        scores = ops.select(keys <= ops.positions(scores.shape, 2) + (key.shape[2] - query.shape[2]), scores, -np.inf)
    return _joined(ops.softmax(plus(scores, bias)) @ value)


def _without(**inputs: Value | None) -> None:
    if given := [name for name, value in inputs.items() if value is not None]:
        raise UnsupportedError(f"attention with {given[0]} is not supported", remedy="Export the model unfused.")


@rule("com.microsoft.Attention")
def attention(
    input: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: list[int] | None = None,
    scale: float = 0,
    unidirectional: int = 0,
    outputs: int,
) -> tuple[Value, ...]:
    only("do_rotary", do_rotary, 0)
    only("past_present_share_buffer", past_present_share_buffer, 0)
    parts = ops.split(plus(input @ weights, bias), 2, qkv_hidden_sizes or [weights.shape[1] // 3] * 3)
    query, *cache = (_heads(part, num_heads) for part in parts)
    if past is not None:
        cache = [ops.concat([ops.squeeze(old, 0), new], 2) for old, new in zip(ops.split(past, 0, [1, 1]), cache)]
    result = _attend(query, cache[0], cache[1], mask_index, attention_bias, unidirectional, scale, mask_filter_value)
    return (result,) if outputs == 1 else (result, ops.stack(cache, 0))


@rule("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0,
    unidirectional: int = 0,
) -> tuple[Value, ...]:
    _without(past_sequence_length=past_sequence_length)
    width = query.shape[-1]
    biases = [None] * 3 if bias is None else ops.split(bias, 0, [width, width, bias.shape[0] - 2 * width])
    query = _heads(plus(query, biases[0]), num_heads)
    if key.rank != 4:  # or else they are a cross-attention's cache, with their biases in them
        key, value = (_heads(plus(x, own), num_heads) for x, own in zip((key, value), biases[1:]))
    key, value = (
        new if old is None else ops.concat([old, new], 2) for old, new in ((past_key, key), (past_value, value))
    )
    result = _attend(query, key, value, key_padding_mask, attention_bias, unidirectional, scale, mask_filter_value)
    return result, key, value


def _rotated(x: Value, positions: Value, cos_cache: Value, sin_cache: Value, interleaved: int) -> Value:
    """Turns pairs of features of [batch, heads, length, size] by the angles at `positions`, [batch, length]."""
    cos, sin = (ops.unsqueeze(ops.take(cache, positions, 0), 1) for cache in (cos_cache, sin_cache))
    half, step = cos.shape[-1], 2 if interleaved else 1
    a, b = (ops.narrow(x, -1, start, half, step) for start in (0, 1 if interleaved else half))
    pairs = ops.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    return ops.concat([ops.reshape(pairs, (*x.shape[:3], 2 * half)), ops.slice_range(x, -1, 2 * half, None)], -1)


@rule("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    input: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> Value:
    only("is_packed_batching", is_packed_batching, 0)
    only("scale", scale, 1)
    if rotary_embedding_dim:
        cos_cache, sin_cache = (ops.narrow(x, 1, 0, rotary_embedding_dim // 2) for x in (cos_cache, sin_cache))
    x = (
        input
        if input.rank == 4
        else _heads(input, num_heads or recipes.fixed(input.shape[2] // (2 * cos_cache.shape[1])))
    )
    if position_ids.rank < 2:
        position_ids = ops.reshape(position_ids, (1, 1)) + ops.iota(x.shape[2])
    result = _rotated(x, position_ids, cos_cache, sin_cache, interleaved)
    return result if input.rank == 4 else _joined(result)


@rule("com.microsoft.GroupQueryAttention")
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0,
    softcap: float = 0,
) -> tuple[Value, ...]:
    """For a cache that grows by the new tokens at each call, with every row full."""
    _without(head_sink=head_sink)
    if key is None or value is None:
        q, k, v = ops.split(_heads(query, num_heads + 2 * kv_num_heads), 1, [num_heads, kv_num_heads, kv_num_heads])
    else:
        q, k, v = _heads(query, num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    batch, _, length, size = q.shape
    past = 0 if past_key is None else past_key.shape[2]
    problem = "GroupQueryAttention with padded rows, or with a cache that has spare room, is not supported"
    ops.check(ops.equal(seqlens_k, past + length - 1), problem)
    places = ops.iota(length) + past
    if do_rotary and cos_cache and sin_cache:
        at = position_ids or ops.unsqueeze(places, 0)
        q, k = (_rotated(x, at, cos_cache, sin_cache, rotary_interleaved) for x in (q, k))
    k, v = (new if old is None else ops.concat([old, new], 2) for old, new in ((past_key, k), (past_value, v)))
    grouped = (batch, kv_num_heads, num_heads // kv_num_heads * length)
    scores = ops.reshape(_scores(ops.reshape(q, (*grouped, size)), k, scale), (*q.shape[:3], past + length))
    scores = plus(ops.tanh(scores / softcap) * softcap if softcap else scores, attention_bias)
    age = ops.unsqueeze(places, 1) - ops.iota(past + length)
    is_seen = (age >= 0) & (age < local_window_size) if local_window_size > 0 else age >= 0
    weights = ops.reshape(ops.softmax(ops.select(is_seen, scores, -np.inf)), (*grouped, past + length))
    return _joined(ops.reshape(weights @ v, q.shape)), k, v
