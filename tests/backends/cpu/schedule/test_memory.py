"""How much memory and code a model takes."""

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from tests.graphs import normal, trace
from tests.plans import dump, scheduled


def test_the_ssds_arena_is_under_64_mb():
    assert scheduled(dump("ssd512")).launcher.arena.nbytes < 64e6


def test_a_long_chain_takes_turns_in_two_buffers():
    def function(x):
        for _ in range(12):
            y = ops.tanh(x)
            x = y + ops.flip(y, 0)
        return x

    x = normal(4096)
    assert 0 < scheduled(trace(function, x)).launcher.arena.nbytes <= 2 * x.nbytes


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_weight_used_by_products_of_many_shapes_is_kept_once_and_as_narrow_as_it_came(dtype):
    weight = normal(384, 384, dtype=dtype)

    def function(*xs):
        w = ops.cast(ops.constant(weight), np.float32)
        _, (stack,) = ops.scan(lambda _, state, __: ([ops.tanh(state[0] @ w)], state), 5, [xs[0]])
        return stack, *(ops.tanh(x @ w) @ w for x in xs)

    model = gw.compile(trace(function, normal(1, 384), normal(7, 384), normal(200, 384)), threads=1)
    assert weight.nbytes <= model.stats.weight_bytes < 1.2 * weight.nbytes


def test_the_decoder_keeps_its_weights_once():
    graph = dump("rnnt_decoder")
    assert gw.compile(graph, threads=1).stats.weight_bytes < 1.05 * sum(w.nbytes for w in graph.weights.values())


def test_code_and_arena_do_not_grow_with_a_loops_trip_count():
    def stats(steps):
        def function(x, w):
            return ops.scan(lambda _, state, __: ([ops.tanh(state[0] @ w)], []), steps, [x])[0]

        return gw.compile(trace(function, normal(4, 32), normal(32, 32)), threads=1).stats

    short, long = stats(100), stats(1_000_000)
    assert (long.kernels, long.arena_bytes) == (short.kernels, short.arena_bytes)
    assert long.code_bytes < short.code_bytes + 256
