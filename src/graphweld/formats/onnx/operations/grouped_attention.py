"""ONNX Runtime's attention for decoders, where each item of a batch has filled its cache to its own length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphweld import ops
from graphweld.errors import GraphError, UnsupportedError
from graphweld.formats.onnx.operations.fused import flag
from graphweld.formats.onnx.operations.heads import join_heads, query_positions, rotated, split_heads
from graphweld.formats.onnx.operations.table import rule
from graphweld.formats.onnx.sizes import as_size, elements
from graphweld.formats.tables import choose, only
from graphweld.ir import Dim, Value, dims
from graphweld.ir.types import F32, I8, I64, U8
from graphweld.ops.caches import write_cache
from graphweld.ops.transformer import NO_WINDOW


def _projections(query: Value, key: Value | None, value: Value | None, heads: int, shared: int) -> Sequence[Value]:
    """The heads of the queries, the keys and the values, which may all come in `query`."""
    if key is None and value is None:
        return ops.split(split_heads(query, heads + 2 * shared), 1, [heads, shared, shared])
    if key is None or value is None:
        raise GraphError("grouped attention needs both key and value, or neither")
    q = split_heads(query, heads)
    return q, *(ops.relabel(split_heads(x, shared), (q.shape[0], shared, *q.shape[2:])) for x in (key, value))


def _rotated_both(q: Value, k: Value, at: Value, cos: Value | None, sin: Value | None, interleaved: int) -> list[Value]:
    if cos is None or sin is None:
        raise GraphError("do_rotary needs cos_cache and sin_cache")
    return [rotated(x, at, cos, sin, interleaved=flag("rotary_interleaved", interleaved)) for x in (q, k)]


def _by_item(x: Value) -> Value:
    return ops.unsqueeze(x, [1, 2, 3])


def _written(past: Value | None, new: Value, starts: Value, length: Dim) -> Value:
    if past is None:
        return ops.pad(new, [(0, 0), (0, 0), (0, length - new.shape[2]), (0, 0)])
    return write_cache(ops.relabel(past, (*new.shape[:2], past.shape[2], new.shape[3])), new, starts, length=length)


def _resident(count: Value, capacity: Dim, window: int) -> Value:
    """How many of `count` tokens a sliding cache holds. When it is full, it drops all that the window has left."""
    dropped = capacity - window + 1
    return count - ops.div(ops.maximum(count - capacity, 0) + (dropped - 1), dropped) * dropped


def _slid(cache: Value, first: Value, count: Value, capacity: Dim) -> Value:
    """`count` rows of each item from its `first`, then zeros."""
    shape = (*cache.shape[:2], capacity)
    places = ops.positions(shape, 2)
    is_kept = places < ops.unsqueeze(count, [1, 2])
    sources = ops.select(is_kept, places + ops.unsqueeze(first, [1, 2]), 0)
    rows = ops.gather(cache, [ops.positions(shape, 0), ops.positions(shape, 1), sources])
    return ops.select(ops.unsqueeze(is_kept, 3), rows, 0)


class _Codec(NamedTuple):
    """How a cache holds its numbers: as they are, as int8, or as two 4-bit fields in a byte."""

    scale: Value | None
    bits: int

    @classmethod
    def of(cls, kind: str, scale: Value | None, bits: int, new: Value) -> _Codec:
        shapes = {"NONE": None, "PER_TENSOR": (), "PER_CHANNEL": (new.shape[1], 1, new.shape[3])}
        if (shape := choose("the quantisation of the cache", kind, shapes)) is None:
            return cls(None, 0)
        if scale is None:
            raise GraphError("a quantised cache needs k_scale and v_scale")
        only("kv_cache_bit_width", bits, 4, 8)
        return cls(ops.cast(ops.reshape(scale, shape), F32), bits)

    def encoded(self, x: Value) -> Value:
        if self.scale is None:
            return x
        if self.bits == 8:
            return ops.quantize(x, 1 / self.scale, dtype=I8, reciprocal=True)
        codes = ops.quantize(x, 1 / self.scale, ops.scalar(8, U8), dtype=U8, limits=(0, 15), reciprocal=True)
        low, high = (ops.slice_range(codes, 3, first, None, 2) for first in (0, 1))
        return low | ops.shift_left(high, 4)

    def decoded(self, x: Value, like: Value) -> Value:
        if self.scale is None:
            return x
        if self.bits == 8:
            return ops.dequantize(x, self.scale, dtype=like.dtype)
        codes = ops.merge_axes(ops.stack([x & 15, ops.shift_right(x, 4)], 4), 3)
        return ops.dequantize(codes, self.scale, ops.scalar(8, U8), dtype=like.dtype)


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
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0,
    v_quant_type: str = "NONE",
) -> tuple[Value, ...]:
    """An item's new tokens end at its `seqlens_k`. The cache grows only if it is shorter than the total length."""
    slides, is_causal = flag("sliding_window_cache", sliding_window_cache), flag("causal", causal)
    only("qk_output", qk_output, 0)
    if q_norm_weight or k_norm_weight:
        raise UnsupportedError("q_norm_weight and k_norm_weight are for GPUs", remedy="Build the model with `-e cpu`.")
    if local_window_size == 0 or (local_window_size > 0 and not is_causal):
        problem = f"local_window_size={local_window_size} with causal={causal} is not supported"
        raise UnsupportedError(problem, remedy="Write -1 for no window.")
    if (past_key is None) != (past_value is None) or (slides and (past_key is None or local_window_size < 0)):
        raise GraphError("past_key and past_value go together, and a sliding cache needs them and a local_window_size")
    q, k, v = _projections(query, key, value, num_heads, kv_num_heads)
    (batch, _, length, _), room = q.shape, 0 if past_key is None else past_key.shape[2]
    counts = ops.reshape(ops.cast(seqlens_k, I64), [batch]) + 1
    fresh = ops.cast(ops.relabel(query_seqlens, [batch]), I64) if query_seqlens else ops.minimum(counts, length)
    before = counts - fresh
    if slides:  # the new tokens go after those in the cache, and only then are old ones dropped
        ops.require(room - local_window_size, "a sliding cache must be at least as long as local_window_size")
        total, starts = room + length, _resident(before, room, local_window_size)
    else:
        total, starts = as_size(elements(total_sequence_length)[0], None if query_seqlens else room + length), before
    fits = (counts > 0) & (fresh >= 0) & (fresh <= length) & (before >= 0) & (starts <= room)
    fits &= (counts <= ops.cast(total_sequence_length, I64)) & (starts + length <= dims.maximum(room, total))
    ops.check(fits, "seqlens_k does not fit the cache and the total length; the mask must cover past and new tokens")
    if flag("do_rotary", do_rotary):
        at = ops.unsqueeze(before, 1) + ops.iota(length)
        if position_ids is not None:  # a first prompt counts on from the first of them, in every row
            given = ops.relabel(position_ids, (batch, length))
            is_first = ops.equal(ops.cast(ops.reshape(total_sequence_length, ()), I64), length)
            at = given if query_seqlens else ops.select(is_first, ops.slice(given, [0, 0], [1, 1]) + at, given)
        q, k = _rotated_both(q, k, at, cos_cache, sin_cache, rotary_interleaved)
    caches, seen = [], []
    for past, new, kind, step in ((past_key, k, k_quant_type, k_scale), (past_value, v, v_quant_type, v_scale)):
        codec = _Codec.of(kind, step, kv_cache_bit_width, new)
        caches.append(_written(past, codec.encoded(new), starts, dims.maximum(room, total)))
        seen.append(codec.decoded(ops.narrow(caches[-1], 2, 0, total), q))
    if slides:
        kept = _resident(counts, room, local_window_size)
        caches = [_slid(cache, starts + fresh - kept, kept, room) for cache in caches]
    bias = attention_bias and (
        _columns(attention_bias, before - starts, total) if slides else ops.narrow(attention_bias, 3, 0, total)
    )
    last = _by_item(starts + fresh - 1)
    positions = ops.minimum(query_positions(length, 0) + _by_item(starts), last) if is_causal else last
    sink = ops.per_channel(head_sink, 4) if head_sink else ops.scalar(0, q.dtype) if smooth_softmax == 1 else None
    window = (local_window_size - 1, -1) if local_window_size > 0 else NO_WINDOW
    cap = softcap if softcap > 0 else None
    options = {"scale": scale or None, "softcap": cap, "causal": True, "window": window, "grouped": True}
    return join_heads(ops.attention(q, *seen, bias, positions, sink, **options)), *caches


def _columns(bias: Value, first: Value, count: Dim) -> Value:
    """Of a bias for all positions, the columns for those in a sliding cache."""
    shape = (first.shape[0], *bias.shape[1:3])
    columns = ops.minimum(_by_item(first) + ops.iota(count), bias.shape[3] - 1)
    return ops.take_along(ops.broadcast(bias, (*shape, bias.shape[3])), ops.broadcast(columns, (*shape, count)), 3)


@rule("com.microsoft.SparseAttention")
def sparse_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value,
    past_value: Value,
    block_row_indices: Value,
    block_col_indices: Value,
    total_sequence_length: Value,
    key_total_sequence_lengths: Value,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    sparse_block_size: int,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0,
) -> tuple[Value, ...]:
    """Computed as dense attention with a mask. The heads take the layouts in turn."""
    q, k, v = _projections(query, key, value, num_heads, kv_num_heads)
    (batch, _, length, _), room = q.shape, past_key.shape[2]
    total = as_size(elements(total_sequence_length)[0], room)
    problem = "SparseAttention on a padded batch is not supported, since ONNX Runtime's result for it is undefined"
    ops.check(ops.equal(key_total_sequence_lengths, total), problem)
    starts, at = (
        ops.broadcast(ops.scalar(total - length, I64), [batch]),
        ops.unsqueeze(ops.iota(length) + (total - length), 0),
    )
    if flag("do_rotary", do_rotary):
        q, k = _rotated_both(q, k, at, cos_cache, sin_cache, rotary_interleaved)
    caches = [_written(past, new, starts, room) for past, new in ((past_key, k), (past_value, v))]
    rows, layouts = ops.unsqueeze(at, [1, 3]), ops.rem(ops.iota(num_heads), block_row_indices.shape[0])
    blocks = [ops.per_channel(layouts, 4), *(ops.div(x, sparse_block_size) for x in (rows, ops.iota(total)))]
    mask = ops.gather(_dense(block_row_indices, block_col_indices), blocks)
    keys, values = (ops.narrow(cache, 2, 0, total) for cache in caches)
    options = {"scale": scale or None, "causal": True, "grouped": True}
    result = ops.attention(q, keys, values, mask, rows, **options)
    return join_heads(result), *caches


def _dense(offsets: Value, columns: Value) -> Value:
    """Flags of [layouts, rows, columns], from their compressed sparse rows."""
    layouts, size = offsets.shape[0], offsets.shape[1] - 1
    ends = ops.unsqueeze(ops.cast(ops.narrow(offsets, 1, 1, size), I64), 1)
    rows = ops.reduce(ops.cast(ends <= ops.unsqueeze(ops.iota(columns.shape[1]), 1), I64), "sum", 2)
    places = [ops.positions(rows.shape, 0), rows, ops.select(rows < size, columns, 0)]
    flags = ops.scatter(ops.full((layouts, size + 1, size), False, bool), places, ops.constant(True))
    return ops.narrow(flags, 1, 0, size)  # the padding after the last entry went to a spare row
