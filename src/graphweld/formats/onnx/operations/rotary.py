"""Rotary position embeddings: the standard's operator, and ONNX Runtime's."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphweld import ops
from graphweld.errors import GraphError, UnsupportedError
from graphweld.formats import common
from graphweld.formats.onnx.operations.fused import flag
from graphweld.formats.onnx.operations.heads import join_heads, rotated, split_heads
from graphweld.formats.onnx.operations.table import rule
from graphweld.formats.tables import choose, only
from graphweld.ir import Value


@rule("RotaryEmbedding")
def standard_rotary_embedding(
    X: Value,
    cos_cache: Value,
    sin_cache: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    if X.rank == 3 and not num_heads:
        raise GraphError("RotaryEmbedding on a tensor of rank 3 needs num_heads")
    x = X if X.rank == 4 else split_heads(X, num_heads)
    half = (rotary_embedding_dim or x.shape[3]) // 2
    caches = (ops.relabel(cache, (*cache.shape[:-1], half)) for cache in (cos_cache, sin_cache))
    result = rotated(x, position_ids, *caches, interleaved=bool(interleaved))
    return result if X.rank == 4 else join_heads(result)


@rule("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    input: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> Value:
    only("is_packed_batching", is_packed_batching, 0)
    only("scale", scale, 1)
    turned = 2 * cos_cache.shape[1]
    if rotary_embedding_dim not in (0, turned):
        problem = f"rotary_embedding_dim={rotary_embedding_dim} with the cache {cos_cache.type} is not supported"
        raise UnsupportedError(problem, remedy=f"Give the caches {rotary_embedding_dim // 2} columns.")
    x = input if input.rank == 4 else split_heads(input, num_heads or common.fixed(input.shape[2] // turned))
    if position_ids.rank < 2:
        position_ids = ops.reshape(position_ids, (1, 1)) + ops.iota(x.shape[2])
    result = rotated(x, position_ids, cos_cache, sin_cache, interleaved=flag("interleaved", interleaved))
    return result if input.rank == 4 else join_heads(result)


@rule("com.microsoft.MRotaryEmbedding")
def multimodal_rotary_embedding(
    input: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    mrope_section: list[int],
    mrope_layout: int = 0,
    **attributes: Any,
) -> Value:
    """A token has a position in time, height and width, and each angle follows one of them."""
    (_, batch, length), angles = position_ids.shape, np.arange(common.fixed(cos_cache.shape[1]))
    if len(mrope_section) != 3 or sum(mrope_section) != len(angles):
        raise GraphError(f"mrope_section={mrope_section} must divide the {len(angles)} angles in three")
    in_turn = np.where(angles < 3 * np.array(mrope_section)[angles % 3], angles % 3, 0)
    owners = choose("mrope_layout", mrope_layout, {0: np.repeat(range(3), mrope_section), 1: in_turn})
    rows = ops.take(ops.reshape(ops.move_axis(position_ids, 0, 2), (batch * length, 3)), ops.constant(owners), 1)
    cos, sin = (ops.take_along(cache, rows, 0) for cache in (cos_cache, sin_cache))
    return rotary_embedding(input, ops.reshape(ops.iota(batch * length), (batch, length)), cos, sin, **attributes)
