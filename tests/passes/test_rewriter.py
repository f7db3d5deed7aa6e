import gc
import tracemalloc

import numpy as np
import pytest

from graphweld import ops
from graphweld.errors import Origin, RunError
from graphweld.interpreter import interpret
from graphweld.ir import current
from graphweld.passes.pipeline import lower, optimize
from tests.graphs import normal, trace
from tests.passes.checking import constants, counts, optimized, weight


def test_a_long_chain_needs_no_recursion():
    def chain(x):
        for _ in range(10_000):
            x = ops.sin(ops.neg(x))
        return x

    graph = optimize(trace(chain, normal(3)))
    assert counts(graph) == {"sin": 10_000, "neg": 10_000}


def test_a_rule_that_walks_up_a_chain_needs_no_recursion():
    def grow(x):
        rows = x
        for _ in range(1500):
            rows = ops.concat([rows, x], 0)
        return ops.narrow(rows, 0, 0, 1)

    assert counts(optimized(grow, normal(1, 2)))["slice"] == 1


def test_origins_survive():
    def model(x):
        with current().at(Origin("m.txt", 3)):
            y = x @ weight(3, 4)
        with current().at(Origin("m.txt", 4)):
            return ops.relu(y * 3) / 2

    lines = {node.op.name: node.origin.line for node in lower(trace(model, normal(2, 3))).body.nodes}
    assert (lines["matmul"], lines["maximum"], lines["mul"]) == (3, 4, 4)


def test_effects_stay_and_dead_nodes_go():
    def model(x):
        ops.exp(x)
        ops.check(x > 0, "not positive")
        return x

    graph = optimize(trace(model, normal(3)))
    assert counts(graph) == {"less": 1, "check": 1}
    with pytest.raises(RunError, match="not positive"):
        interpret(graph, -np.ones(3, np.float32))


def test_random_draws_are_neither_merged_nor_folded():
    graph = optimize(trace(lambda: [ops.entropy(), ops.entropy()]))
    assert counts(graph) == {"entropy": 2}


def test_small_constants_merge_by_their_bits():
    graph = optimized(lambda x: [ops.atan2(ops.constant(z, x.dtype), x) for z in (0.0, 0.0, -0.0)], normal(5))
    assert counts(graph) == {"atan2": 2}


def test_large_constants_merge_by_identity():
    w = normal(100, 100)
    graph = optimized(lambda x: [x * ops.constant(a) for a in (w, w[:], w.copy(), w.T)], normal(100, 100))
    assert counts(graph) == {"mul": 3}


def test_a_fold_that_repeats_is_stored_once():
    def model(x):
        w = weight(100, 100)
        for _ in range(3):
            x = ops.tanh(x @ (w * 0.1))
        return x

    assert [array.shape for array in constants(optimized(model, normal(2, 100)))] == [(100, 100)]


def test_intermediate_weights_are_freed_at_once():
    def model(x):
        for layer in range(8):
            q, k = ((weight(256, 256, seed=2 * layer + at) - 1) * 0.01 + 0.02 for at in range(2))
            x = ops.tanh(x @ q * 3) + ops.tanh(x @ k * 5)
        return x

    graph = trace(model, normal(1, 256))
    size = sum(array.nbytes for array in constants(graph))
    gc.disable()
    tracemalloc.start()
    try:
        lowered = lower(graph)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert counts(lowered)["matmul"] == 8
    assert peak < 1.3 * size
