"""One resident copy of each weight."""

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.fusion.steps import Loop
from tests.graphs import assert_close, normal, trace
from tests.plans import scheduled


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


def test_so_does_one_in_an_epilogue():
    table, tokens, x = normal(2001, 256), np.array([0, 77, 2000]), normal(3, 2001) / 40
    model = gw.compile(trace(lambda i, x: x @ (w := ops.constant(table)) + ops.take(w, i, 0), tokens, x))
    assert model.stats.weight_bytes < 1.1 * table.nbytes
    assert_close(model(tokens, x)[0], x @ table + table[tokens])


@pytest.mark.parametrize("is_carried", [False, True])
def test_a_loop_packs_a_matrix_once_unless_it_changes(is_carried):
    x, w = normal(40, 96), normal(96, 96, seed=1) / 10

    def function(x, w):
        def step(_, state, __):
            return [ops.tanh(state[0] @ (state[1] if is_carried else w)), -state[1]], []

        return ops.scan(step, 3, [x, w])[0]

    graph, expected = trace(function, x, w), x
    for sign in (1, -1 if is_carried else 1, 1):
        expected = np.tanh(expected @ (sign * w))
    assert_close(gw.compile(graph)(x, w)[0], expected)
    (loop,) = (step for step in scheduled(graph).plan.steps if isinstance(step, Loop))
    assert sum(any(node.op is ops.matmul for node in launch.nodes) for launch in loop.body) == 1 + is_carried
