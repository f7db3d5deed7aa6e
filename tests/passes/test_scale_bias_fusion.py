import numpy as np
import pytest

from graphweld import ops
from graphweld.interpreter import interpret
from graphweld.ir import TensorType, symbol
from graphweld.ir.types import F32
from graphweld.passes.pipeline import lower, optimize
from tests.graphs import normal, trace
from tests.passes.checking import constants, counts, optimized, weight

IMAGE = normal(2, 4, 6, 6)


def conv(x, groups=1):
    return ops.conv(x, weight(6, 4 // groups, 3, 3), pads=((1, 1), (1, 1)), groups=groups)


def channels(count=6, seed=2):
    return weight(count, 1, 1, seed=seed)


def batch_norm(x, axis=1, affine=True):
    scale, bias, mean, variance = (weight(x.shape[axis], seed=seed) for seed in range(4))
    return ops.batch_norm(x, *((scale, bias) if affine else (None, None)), mean, ops.exp(variance), axis=axis)


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: (conv(x) + channels()) * channels(seed=3) + channels(seed=4), {"add": 1}),
        (lambda x: 2 - conv(x, groups=2) / channels(), {"add": 1}),
        (lambda x: conv(x) * 3, {}),
        (lambda x: batch_norm(conv(x)), {"add": 1}),
        (lambda x: batch_norm(conv(x) + channels(), affine=False), {"add": 1}),
        (lambda x: batch_norm(conv(x), axis=2), {"batch_norm": 1}),
        (lambda x: ops.transpose(conv(x), (0, 2, 3, 1)) * weight(6), {"transpose": 1}),
        (lambda x: ops.reshape(conv(x), (2, 6, 36)) * weight(6, 1), {"reshape": 1}),
        (lambda x: ops.reshape(conv(x), (2, 36, 6)) * weight(6), {"reshape": 1, "mul": 1}),
        (lambda x: conv(x) * weight(6), {"mul": 1}),
        (lambda x: ops.relu(conv(x) + channels()) * weight(1), {"add": 1, "relu": 1, "mul": 1}),
        (lambda x: [y := conv(x), y * 3], {"mul": 1}),
        (lambda x: [y := conv(x) * 3, y * 5], {"mul": 1}),
    ],
)
def test_chains_after_a_conv(function, left):
    assert counts(optimized(function, IMAGE)) == {"conv": 1, **left}


def test_a_decomposed_batch_norm_folds_with_a_variable_batch():
    graph = trace(lambda x: batch_norm(conv(x)), TensorType((symbol("n"), 4, 6, 6)))
    assert counts(lower(graph)) == {"conv": 1, "add": 1}


def test_a_linear_layer_stays_one():
    graph = optimized(lambda x: batch_norm(ops.linear(x, weight(5, 3), weight(5))), normal(4, 3))
    assert counts(graph) == {"linear": 1}


@pytest.mark.parametrize(("start", "products"), [(2, 0), (1, 2)])
def test_slices_of_channels_fold_unless_they_overlap(start, products):
    def model(x):
        y = conv(x)
        return [ops.narrow(y, 1, 0, 2) * channels(2) + 1 + 2, ops.narrow(y, 1, start, 4) * channels(4)]

    assert counts(optimized(model, IMAGE)).get("mul", 0) == products


def test_a_constant_divided_by_a_conv_is_not_a_scale():
    x = np.array([[[1, 2]]], F32)
    graph = lower(trace(lambda x: 8 / ops.conv(x, ops.constant([[[2]]], F32)), x))
    assert interpret(graph, x)[0].tolist() == [[[4, 2]]]


@pytest.mark.parametrize(
    "after",
    [
        lambda y: y * np.inf,
        lambda y: y / 0,
        lambda y: y / np.inf * 2,
        lambda y: y * 3e38,
        lambda y: y * 1e30 * 1e30 * 1e-30,
        lambda y: y * 1e-30 * 1e-30 * 1e30,
        lambda y: (y + np.inf) * 0,
        lambda y: y + 12582912 - 12582912,
    ],
)
def test_extreme_constants_do_what_they_did(after):
    x, graph = normal(5, 3), trace(lambda x: after(x @ weight(3, 4)), normal(5, 3))
    np.testing.assert_allclose(interpret(optimize(graph), x), interpret(graph, x), rtol=1e-5)


def test_a_weight_that_would_overflow_is_not_scaled():
    x = np.array([[1e-30]], F32)
    graph = lower(trace(lambda x: x @ ops.constant([[1e35]], F32) * 1e6 + 1, x))
    np.testing.assert_allclose(interpret(graph, x)[0], [[1e11]], rtol=1e-6)


def test_a_shared_weight_is_not_copied():
    def model(x):
        w = weight(70, 70)
        return (ops.tanh(x @ w * 0.1) @ ops.swap_axes(w) + 1) * 3 + 2

    graph = optimized(model, normal(2, 70))
    assert counts(graph) == {"matmul": 2, "tanh": 1, "mul": 2, "add": 1}
    assert np.shares_memory(*(array for array in constants(graph) if array.ndim == 2))


def test_integers_are_left_alone():
    graph = optimized(lambda x: x @ ops.constant([[3], [5]]) / 2 * 2, np.array([[1, 2]]))
    assert counts(graph) == {"matmul": 1, "div": 1, "mul": 1}
