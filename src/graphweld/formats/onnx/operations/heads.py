"""What the attention operators share: heads, and rotary embeddings on them."""

from __future__ import annotations

from graphweld import ops
from graphweld.errors import UnsupportedError
from graphweld.ir import Dim, Value


def split_heads(x: Value, count: int) -> Value:
    """[batch, length, heads * size] as [batch, heads, length, size]."""
    if x.rank != 3:
        raise UnsupportedError(f"attention on the packed {x.type} is not supported", remedy="Export the model unfused.")
    return ops.swap_axes(ops.reshape(x, (*x.shape[:2], count, x.shape[2] // count)), 1, 2)


def join_heads(x: Value) -> Value:
    return ops.reshape(ops.swap_axes(x, 1, 2), (x.shape[0], x.shape[2], x.shape[1] * x.shape[3]))


def appended(past: Value | None, new: Value) -> Value:
    return new if past is None else ops.concat([past, new], 2)


def query_positions(count: Dim, first: Dim) -> Value:
    """The positions of consecutive queries, as a column."""
    return ops.unsqueeze(ops.iota(count) + first, 1)


def rotated(x: Value, positions: Value | None, *caches: Value, interleaved: bool) -> Value:
    """`x` is [batch, heads, length, size]. The caches of cosines and sines have a row for each position or token."""
    cos, sin = (ops.unsqueeze(ops.take(cache, positions, 0) if positions else cache, 1) for cache in caches)
    return ops.rotary(x, cos, sin, interleaved=interleaved)
