"""Attention and rotary position embeddings.

The steps of attention are public too, for sources that ask for its scores or weights, or that apply dropout to them.
"""

from __future__ import annotations

import math

from graphweld.errors import GraphError
from graphweld.ir import Dim, Value, dims
from graphweld.ir.types import BOOL, FLOATS
from graphweld.ops.activations import safe_softmax, softmax
from graphweld.ops.composite import composite
from graphweld.ops.elementwise import select, sqrt, tanh
from graphweld.ops.precision import rounded_once
from graphweld.ops.samples import Sample, bools, floats, ints
from graphweld.ops.sources import iota, scalar
from graphweld.ops.views import broadcast, concat, narrow, reshape, slice_range, stack, swap_axes, unsqueeze

NO_WINDOW = (-1, -1)

_HEADS = floats(2, 4, 3, 8), floats(2, 4, 5, 8), floats(2, 4, 5, 6)
_GROUPS = floats(2, 4, 3, 8), floats(2, 2, 5, 8), floats(2, 2, 5, 6)


@composite(
    Sample(*_HEADS, floats(2, 1, 3, 5)),
    Sample(floats(7, 8), floats(2, 8), floats(2, 19), bools(7, 2), scale=0.3, safe=True),
    Sample(*_GROUPS, causal=True, grouped=True),
    Sample(*_GROUPS, None, ints(3, 1, low=0, high=5), floats(4, 1, 1), window=(2, 1), softcap=1.5, grouped=True),
)
@rounded_once
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    sink: Value | None = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    causal: bool = False,
    window: tuple[int, int] = NO_WINDOW,
    grouped: bool = False,
    safe: bool = False,
) -> Value:
    """`softmax(query @ key.T * scale) @ value`, for operands of [..., heads, length, features].

    mask       Flags for the scores that count, or numbers to add to the scores.
    positions  Where each query stands among the keys, as int64 [..., queries, 1]. By default they are 0, 1, 2...
               After a cache they start at its length. Only `causal` and `window` read them.
    sink       One more score for each row, such as [heads, 1, 1]. It takes its share of the softmax and has no value.
    scale      By default 1 / sqrt(features).
    softcap    Scores become `softcap * tanh(score / softcap)`, before they are masked.
    causal     A query sees no key after its position.
    window     How many keys a query sees before its position, and how many after. -1 is no limit.
    grouped    Keys and values may have fewer heads, each shared by consecutive heads of the query.
    safe       A query that sees no key gives zeros, with finite gradients. Otherwise it gives NaN.
    """
    if query.dtype not in FLOATS or min(x.rank for x in (query, key, value)) < (3 if grouped else 2):
        raise GraphError(f"attention is not defined for {query.type}, {key.type} and {value.type}")
    scores = masked_scores(attention_scores(query, key, scale, softcap, grouped), mask, positions, causal, window)
    if not grouped or sink is not None:
        return head_matmul(attention_weights(scores, sink, safe), value, grouped)
    # With no reshape between the softmax and the product, the compiler divides by the row's sum after the product.
    return _split_groups(attention_weights(_merge_groups(scores, value), safe=safe) @ value, scores)


def head_matmul(a: Value, b: Value, grouped: bool) -> Value:
    """`a @ b`, where with `grouped` several heads of `a` may share one of `b`."""
    return _split_groups(_merge_groups(a, b) @ b, a) if grouped else a @ b


def _merge_groups(x: Value, shared: Value) -> Value:
    """The heads that share one of `shared` become rows of one matrix, so that `shared` need not be repeated."""
    (*batch, heads, rows, columns), groups = x.shape, shared.shape[-3]
    if heads == groups:
        return x
    if groups == 0 or dims.proves(heads % groups - 1):
        raise GraphError(f"{heads} heads of queries cannot share {groups} heads of keys and values")
    return reshape(x, (*batch, groups, heads // groups * rows, columns))


def _split_groups(x: Value, like: Value) -> Value:
    return reshape(x, (*x.shape[:-3], *like.shape[-3:-1], x.shape[-1]))


def scaled(x: Value, features: Dim, scale: float | None) -> Value:
    """`x` times the scale, which by default is 1 / sqrt(features)."""
    if scale is not None:
        return x * scale
    return x * (1 / math.sqrt(features or 1)) if isinstance(features, int) else x / sqrt(scalar(features, x.dtype))


def attention_scores(
    query: Value, key: Value, scale: float | None = None, softcap: float | None = None, grouped: bool = False
) -> Value:
    scores = scaled(head_matmul(query, swap_axes(key), grouped), query.shape[-1], scale)
    return scores if softcap is None else tanh(scores / softcap) * softcap


def masked_scores(
    scores: Value,
    mask: Value | None,
    positions: Value | None = None,
    causal: bool = False,
    window: tuple[int, int] = NO_WINDOW,
) -> Value:
    """The scores, with minus infinity for each key that a query does not see."""
    if mask is not None:
        scores = select(mask, scores, -math.inf) if mask.dtype == BOOL else scores + mask
    before, after = window
    after = 0 if causal else after
    if before < 0 and after < 0:
        return scores
    age = (positions or unsqueeze(iota(scores.shape[-2]), 1)) - iota(scores.shape[-1])
    is_seen = age >= -after if before < 0 else age <= before if after < 0 else (age >= -after) & (age <= before)
    return select(is_seen, scores, -math.inf)


def attention_weights(scores: Value, sink: Value | None = None, safe: bool = False) -> Value:
    normalize = safe_softmax if safe else softmax
    if sink is None:
        return normalize(scores)
    weights = normalize(concat([scores, broadcast(sink, (*scores.shape[:-1], 1))], -1))
    return narrow(weights, -1, 0, scores.shape[-1])


@composite(
    Sample(floats(2, 3, 5, 8), floats(5, 4), floats(5, 4)),
    Sample(floats(2, 5, 9), floats(2, 1, 3), floats(2, 1, 3), interleaved=True),
)
@rounded_once
def rotary(x: Value, cos: Value, sin: Value, *, interleaved: bool = False) -> Value:
    """Rotates pairs of features, each by one of the n angles along the last axis of `cos` and `sin`.

    Pair i is the features i and n + i, or 2i and 2i + 1 if `interleaved`. Features after the first 2n are unchanged.
    """
    count, step = cos.shape[-1], 2 if interleaved else 1
    a, b = (narrow(x, -1, start, count, step) for start in (0, 1 if interleaved else count))
    halves = [a * cos - b * sin, a * sin + b * cos]
    rotated = [reshape(stack(halves, -1), (*x.shape[:-1], 2 * count))] if interleaved else halves
    return concat([*rotated, slice_range(x, -1, 2 * count, None)], -1)
