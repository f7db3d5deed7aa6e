import math

import numpy as np
import pytest

from graphweld import ops
from graphweld.interpreter import interpret
from graphweld.ir.types import F16
from graphweld.passes.pipeline import lower, optimize
from tests.graphs import normal, trace
from tests.passes.checking import counts, optimized, weight

OPERANDS = normal(2, 3, 8), normal(2, 8, 5), normal(2, 5, 4), normal(3, 5)


def root_mean_square(x):
    return ops.sqrt(ops.mean(ops.pow(x, 2), axes=[-1], keepdims=True) + 1e-6)


def assert_recognised(function, name, *arrays):
    graph = trace(function, *arrays)
    found = optimize(graph)
    assert counts(found)[name] == 1
    assert counts(found).keys().isdisjoint(["matmul", "mean", "mul"])
    np.testing.assert_array_equal(*(interpret(it, *arrays)[0] for it in (found, graph)))
    assert counts(lower(found)) == counts(lower(graph))


@pytest.mark.parametrize(
    "weights",
    [
        lambda scores, mask: ops.softmax(scores),
        lambda scores, mask: ops.softmax(mask + 0.3 * scores, axis=2),
        lambda scores, mask: ops.softmax(scores / 8 + mask),
        lambda scores, mask: ops.safe_softmax(ops.select(mask > 1, scores * 0.3, -math.inf)),
    ],
)
def test_attention_is_recognised(weights):
    assert_recognised(lambda q, k, v, mask: weights(q @ k, mask) @ v, "attention", *OPERANDS)


def test_a_mask_of_the_hidden_keys_is_inverted():
    graph = optimized(lambda q, k, v, mask: ops.softmax(ops.select(mask > 1, -math.inf, q @ k)) @ v, *OPERANDS)
    assert counts(graph)["attention"] == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v, mask: ops.softmax(q @ k, axis=1) @ v,
        lambda q, k, v, mask: ops.softmax(q @ k / 3) @ v,
        lambda q, k, v, mask: ops.softmax(ops.select(mask > 1, q @ k, -1e4)) @ v,
        lambda q, k, v, mask: [(weights := ops.softmax(q @ k)) @ v, weights],
        lambda q, k, v, mask: ops.softmax(q @ weight(8, 5)) @ v,
        lambda q, k, v, mask: ops.softmax(ops.cast(q, F16) @ ops.cast(k, F16)) @ ops.cast(v, F16),
        lambda q, k, v, mask: q / root_mean_square(q),
        lambda q, k, v, mask: (q + 1) * (1 / root_mean_square(q)),
    ],
)
def test_other_arithmetic_is_left_alone(function):
    assert counts(optimized(function, *OPERANDS)).keys().isdisjoint(["attention", "rms_norm"])


def test_an_rms_norm_is_recognised_with_its_scale():
    assert_recognised(lambda x: weight(8) * (x * (1 / root_mean_square(x))), "rms_norm", normal(2, 3, 8))
