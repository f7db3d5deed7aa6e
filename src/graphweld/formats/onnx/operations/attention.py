"""Attention: the standard's operator, and ONNX Runtime's."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from graphweld import ops
from graphweld.errors import GraphError, UnsupportedError
from graphweld.formats.onnx.operations.fused import flag, plus
from graphweld.formats.onnx.operations.heads import appended, join_heads, query_positions, split_heads
from graphweld.formats.onnx.operations.table import rule
from graphweld.formats.onnx.sizes import as_size, elements
from graphweld.formats.onnx.tensors import CODES
from graphweld.formats.tables import choose, only
from graphweld.ir import Dim, Value, dims
from graphweld.ir.types import BOOL, F64, FLOATS, I64
from graphweld.ops.precision import rounded_once, widened, working_type
from graphweld.ops.transformer import NO_WINDOW, attention_scores, attention_weights, masked_scores


@rule("Attention")
def standard_attention(
    Q: Value,
    K: Value,
    V: Value,
    attn_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int = 0,
    opset: int,
    outputs: int,
) -> tuple[Value, ...]:
    if (past_key is None) != (past_value is None) or (past_key and nonpad_kv_seqlen):
        raise GraphError("Attention takes past_key and past_value together, and not with nonpad_kv_seqlen")
    if {Q.rank, K.rank, V.rank} not in ({3}, {4}):
        raise GraphError(f"Attention needs three tensors of rank 3 or of rank 4, not {Q.type}, {K.type} and {V.type}")
    if min(left_window_size, right_window_size) < -1:
        raise GraphError("a window size of Attention must be -1 for no limit, or at least 0")
    if Q.rank == 3 and not (q_num_heads and kv_num_heads):
        raise GraphError("Attention on tensors of rank 3 needs q_num_heads and kv_num_heads")
    q, k, v = (Q, K, V) if Q.rank == 4 else map(split_heads, (Q, K, V), (q_num_heads, kv_num_heads, kv_num_heads))
    k, v = appended(past_key, k), appended(past_value, v)
    queries, keys, mask = q.shape[2], k.shape[2], attn_mask
    if mask is not None and mask.dtype not in FLOATS | {BOOL}:
        mask = ops.cast(mask, q.dtype)
    hidden = False if mask is None or mask.dtype == BOOL else -np.inf
    if mask is not None and mask.rank and opset >= 24:  # a short mask hides the last keys
        mask = ops.pad(mask, [(0, 0)] * (mask.rank - 1) + [(0, keys - mask.shape[-1])], hidden)
    positions = past_key and query_positions(queries, past_key.shape[2])
    if nonpad_kv_seqlen is not None:
        lengths = ops.reshape(nonpad_kv_seqlen, (-1, 1, 1, 1))
        positions = query_positions(queries, -queries) + lengths
        if not is_causal:  # otherwise no query sees that far
            mask = ops.select(ops.iota(keys) < lengths, mask, hidden) if mask else ops.iota(keys) < lengths
    causal, window, cap = bool(is_causal), (left_window_size, right_window_size), softcap if softcap > 0 else None
    positions = positions if causal or window != NO_WINDOW else None
    grouped, safe = q.shape[1] != k.shape[1], bool(mask or nonpad_kv_seqlen) or left_window_size >= 0
    wide = ops.cast(q, F64) if softmax_precision == CODES[F64] else q
    options = {"scale": scale, "softcap": cap, "causal": causal, "window": window, "grouped": grouped, "safe": safe}
    y = ops.cast(ops.attention(wide, k, v, mask, positions, **options), Q.dtype)
    results = y if Q.rank == 4 else join_heads(y), k, v
    if outputs < 4:
        return results

    @rounded_once
    def steps(q: Value, k: Value, mask: Value | None) -> tuple[Value, ...]:
        capped = attention_scores(q, k, scale, cap, grouped)
        masked = masked_scores(capped, mask, positions, causal, window)
        return attention_scores(q, k, scale, None, grouped), capped, masked, attention_weights(masked, safe=safe)

    step = choose("qk_matmul_output_mode", qk_matmul_output_mode, dict(enumerate(steps(wide, k, mask))))
    return *results, ops.cast(step, Q.dtype)


def _unmasked(mask: Value, batch: Dim, queries: Dim, keys: Dim) -> Value:
    """Flags for the scores. `mask` holds each row's end, then perhaps its start; or flags, by key or by query too."""
    if mask.rank > 1:
        only("the rank of the mask", mask.rank, 2, 3)
        shape = (batch, keys) if mask.rank == 2 else (batch, queries, keys)
        return ops.unsqueeze(ops.relabel(mask, shape) > 0, range(1, 5 - mask.rank))
    parts = ops.split(mask, 0, [batch, batch]) if mask.shape == (2 * batch,) else [ops.relabel(mask, [batch])]
    end, *start = (ops.unsqueeze(ops.cast(part, I64), [1, 2, 3]) for part in parts)
    places = ops.iota(keys)
    return (places < end) & (places >= start[0]) if start else places < end


def _attend(
    query: Value,
    key: Value,
    value: Value,
    past: Dim,
    mask: Value | None,
    bias: Value | None,
    unidirectional: int,
    scale: float,
    fill: float,
) -> Value:
    """If unidirectional, the first query stands at the key after the `past` ones, and the last sees every key."""
    (batch, _, queries, _), keys, dtype = query.shape, key.shape[2], working_type(query.dtype)
    lowest, causal = float(ml_dtypes.finfo(dtype).min), flag("unidirectional", unidirectional)
    rows = query_positions(queries, 0)
    positions = ops.select(rows < queries - 1, rows + past, keys)
    padding = None
    if mask is not None:
        fill = fill if np.isinf(fill) else max(fill, lowest)
        padding = ops.select(_unmasked(mask, batch, queries, keys), ops.scalar(0, dtype), fill)
    if causal and (bias or (mask and fill <= lowest)):
        # ONNX Runtime gives a later key the lowest finite score, so it counts if the other keys' are as low.
        padding, causal = ops.select(ops.iota(keys) <= positions, padding or ops.scalar(0, dtype), lowest), False
    added = plus(padding, bias and widened(bias)) if padding else bias
    result = ops.attention(query, key, value, added, positions if causal else None, scale=scale or None, causal=causal)
    return join_heads(result)


@rule("com.microsoft.Attention")
def attention(
    input: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    outputs: int,
    **attributes: Any,
) -> tuple[Value, ...]:
    return self_attention(plus(input @ weights, bias), mask_index, past, attention_bias, outputs=outputs, **attributes)


def self_attention(
    projected: Value,
    mask_index: Value | None,
    past: Value | None,
    attention_bias: Value | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: list[int] | None = None,
    scale: float = 0,
    unidirectional: int = 0,
    outputs: int,
    **unknown: Any,
) -> tuple[Value, ...]:
    if unknown:
        raise UnsupportedError(f"attention with {', '.join(unknown)} is not supported")
    only("do_rotary", do_rotary, 0)
    only("past_present_share_buffer", past_present_share_buffer, 0)
    parts = ops.split(projected, 2, qkv_hidden_sizes or [projected.shape[2] // 3] * 3)
    query, key, value = (split_heads(part, num_heads) for part in parts)
    if past is not None:
        key, value = (appended(ops.squeeze(old, 0), new) for old, new in zip(ops.split(past, 0, [1, 1]), (key, value)))
    mask = None if mask_index and mask_index.shape[1:] == (1,) else mask_index  # one flag for all keys favours none
    before = key.shape[2] - query.shape[2]
    result = _attend(query, key, value, before, mask, attention_bias, unidirectional, scale, mask_filter_value)
    return (result,) if outputs == 1 else (result, ops.stack([key, value], 0))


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
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0,
    unidirectional: int = 0,
    outputs: int,
) -> tuple[Value, ...]:
    """With `past_sequence_length`, the past has room for the new keys after that many, and keeps its size."""
    if (past_key or past_value) and outputs < 3:  # ONNX Runtime joins the past to the new keys in those outputs
        raise UnsupportedError("a past needs the outputs present_key and present_value", remedy="Add them to the node.")
    width = query.shape[-1]
    biases = [None] * 3 if bias is None else ops.split(bias, 0, [width, width, bias.shape[0] - 2 * width])
    query = split_heads(plus(query, biases[0]), num_heads)
    if key.rank != 4:  # or else they are a cross-attention's cache, with their biases in them
        key, value = (split_heads(plus(x, own), num_heads) for x, own in zip((key, value), biases[1:]))
    if past_key and past_value and past_sequence_length:
        count = key.shape[2]
        past = as_size(elements(past_sequence_length)[0], past_key.shape[2] - count)
        presents = [_overwritten(old, new, past) for old, new in ((past_key, key), (past_value, value))]
        key, value = (ops.narrow(x, 2, 0, past + count) for x in presents)
        if cache_indirection and not dims.proves(count - 2):
            key, value = (_from_beams(x, cache_indirection, past) for x in (key, value))
    else:
        past = past_key.shape[2] if past_key else 0
        key, value = presents = [appended(past_key, key), appended(past_value, value)]
    result = _attend(
        query, key, value, past, key_padding_mask, attention_bias, unidirectional, scale, mask_filter_value
    )
    if outputs < 4:
        return result, *presents
    if key_padding_mask or attention_bias or unidirectional:
        raise UnsupportedError("the output qk of masked attention is not supported", remedy="Leave that output out.")
    return result, *presents, attention_scores(query, key, scale or None)


def _overwritten(cache: Value, new: Value, start: Dim) -> Value:
    end = start + new.shape[2]
    return ops.concat([ops.narrow(cache, 2, 0, start), new, ops.narrow(cache, 2, end, cache.shape[2] - end)], 2)


def _from_beams(cache: Value, beams: Value, past: Dim) -> Value:
    """Each past row from the beam that `beams`, of [batch, beams, positions], names. Only a single query uses them."""
    (items, _, total), width = (shape := cache.shape[:3]), beams.shape[1]
    named = ops.relabel(ops.narrow(ops.merge_axes(ops.cast(beams, I64), 0), 1, 0, total), (items, total))
    own, places = ops.positions(shape, 0), ops.positions(shape, 2)
    is_redirected = (places < past) & (ops.scalar(total - past, I64) < 2) & (ops.scalar(width, I64) > 1)
    sources = ops.select(is_redirected, own - ops.rem(own, width) + ops.unsqueeze(named, 1), own)
    return ops.gather(cache, [sources, ops.positions(shape, 1), places])


@rule("com.microsoft.DecoderMaskedMultiHeadAttention")
def decoder_masked_attention(
    query: Value,
    key: Value,
    value: Value,
    mask_index: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    beam_width: Value | None = None,
    cache_indirection: Value | None = None,
    bias: Value | None = None,
    *,
    output_qk: int = 0,
    past_present_share_buffer: int = 0,
    outputs: int,
    **attributes: Any,
) -> tuple[Value, ...]:
    """MultiHeadAttention for one query."""
    only("output_qk", output_qk, *([1] if outputs > 3 else [0, 1]))
    if past_key and not (past_present_share_buffer and past_sequence_length):
        raise GraphError("a past needs past_present_share_buffer and past_sequence_length")
    beams = cache_indirection if past_key and beam_width else None
    if beams and beam_width:
        ops.check(ops.equal(beam_width, beams.shape[1]), "beam_width must be the second size of cache_indirection")
    rest = bias, mask_index, attention_bias, past_key, past_value, past_sequence_length, beams
    one = ops.relabel(query, (query.shape[0], 1, query.shape[2]))
    return multi_head_attention(one, key, value, *rest, outputs=outputs, **attributes)
