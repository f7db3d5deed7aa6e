"""One resident copy of each weight."""

import numpy as np

import graphweld as gw
from graphweld import ops
from tests.graphs import assert_close, normal, trace


def test_a_constant_broadcast_over_a_batch_is_packed_once():
    weight, x = normal(1, 4, 64, 64), normal(32, 4, 5, 64)
    model = gw.compile(trace(lambda x: x @ ops.broadcast(ops.constant(weight), (32, 4, 64, 64)), x))
    assert model.stats.weight_bytes == weight.nbytes
    assert_close(model(x)[0], x @ weight)


def test_a_tied_embedding_reads_the_packed_matrix():
    table, tokens = normal(2001, 256), np.array([0, 77, 2000])
    model = gw.compile(trace(lambda i: ops.take(w := ops.constant(table), i, 0) @ ops.swap_axes(w), tokens))
    assert model.stats.weight_bytes < 1.1 * table.nbytes
    assert_close(model(tokens)[0], table[tokens] @ table.T)
