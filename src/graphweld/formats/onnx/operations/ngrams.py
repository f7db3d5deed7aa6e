"""TfIdfVectorizer, on integers."""

from __future__ import annotations

import itertools

import numpy as np

from graphweld import ops
from graphweld.errors import GraphError, UnsupportedError
from graphweld.formats.onnx.operations.table import rule
from graphweld.formats.tables import only
from graphweld.ir import Array, Value, dims
from graphweld.ir.types import F32, I64


def _find(keys: Array, x: Value) -> Value:
    """Where each element stands among sorted keys, or -1, by binary search."""
    table, at = ops.constant(keys), ops.full(x.shape, 0, I64)
    for power in reversed(range((len(keys) - 1).bit_length())):
        probe = ops.minimum(at + 2**power, len(keys) - 1)
        at = ops.select(ops.take(table, probe, 0) <= x, probe, at)
    return ops.select(ops.equal(ops.take(table, at, 0), x), at, -1)


def _matches(grams: Array, columns: Array, x: Value, distance: int, spare: int) -> Value:
    """For each place in `x`, the column of the n-gram that starts there, or else `spare`.

    Prefixes are numbered one item at a time, as the nodes of a trie, so memory does not grow with the pool.
    """
    count = dims.maximum(x.shape[1] - (grams.shape[1] - 1) * distance, 0)
    nodes, found = np.zeros(len(grams), I64), ops.full((x.shape[0], count), 0, I64)
    for at, items in enumerate(grams.T):
        words, numbers = np.unique(items, return_inverse=True)
        keys, nodes = np.unique(nodes * len(words) + numbers, return_inverse=True)
        word = _find(words, ops.narrow(x, 1, at * distance, count))
        found = _find(keys, ops.select((word < 0) | (found < 0), -1, found * len(words) + word))
    table = np.full(len(grams) + 1, spare)
    table[nodes + 1] = columns
    return ops.take(ops.constant(table), found + 1, 0)


@rule("TfIdfVectorizer")
def tf_idf(
    X: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: list[int] | None = None,
    pool_strings: list[str] | None = None,
    weights: list[float] | None = None,
) -> Value:
    only("mode", mode, "TF", "IDF", "TFIDF")
    if pool_strings or not pool_int64s:
        raise UnsupportedError("TfIdfVectorizer on strings is not supported", remedy="Number the words beforehand.")
    if X.rank not in (1, 2) or min(ngram_indexes) < 0:
        raise GraphError(f"TfIdfVectorizer needs an input of rank 1 or 2, not {X.type}, and no negative index")
    x, width, first = ops.cast(X if X.rank == 2 else ops.unsqueeze(X, 0), I64), max(ngram_indexes) + 1, 0
    counts = ops.full((x.shape[0], width + 1), 0, F32)
    for n, (start, end) in enumerate(itertools.pairwise([*ngram_counts, len(pool_int64s)]), 1):
        grams = np.array(pool_int64s[start:end], I64).reshape(-1, n)
        columns, first = np.array(ngram_indexes[first : first + len(grams)], I64), first + len(grams)
        if len(grams) and min_gram_length <= n <= max_gram_length:
            for skip in range(max_skip_count + 1 if n > 1 else 1):
                places = ops.indices_along(_matches(grams, columns, x, skip + 1, width), 1)
                counts = ops.scatter(counts, places, ops.scalar(1, F32), "sum")
    y = ops.narrow(counts, 1, 0, width)
    y = ops.minimum(y, 1) if mode == "IDF" else y
    if weights and mode != "TF":  # they are in the order of the pool
        factors = np.zeros(width, F32)
        factors[ngram_indexes] = weights
        if (factors[ngram_indexes] != np.array(weights, F32)).any():
            raise UnsupportedError("n-grams that share an index but differ in weight are not supported")
        y *= ops.constant(factors)
    return y if X.rank == 2 else ops.squeeze(y, 0)
