"""`precision="bfloat16"`, against PyTorch's rounding and arithmetic in float64."""

import functools

import numpy as np
import pytest
import torch

import graphweld as gw
from graphweld import ops
from graphweld.explain.checking import check
from tests.graphs import assert_close, normal, trace


def rounded(array):
    return torch.tensor(array).bfloat16().double().numpy()


X, W = normal(9, 130), normal(70, 130, seed=1)
LAYER = trace(lambda x: ops.relu(ops.linear(x, ops.constant(W))), X)


def test_the_interpreter_rounds_both_operands():
    assert_close(gw.interpret(LAYER, X, precision="bfloat16")[0], np.maximum(rounded(X) @ rounded(W).T, 0).astype("f4"))


def test_weights_are_halved_and_a_saved_model_keeps_them_so(tmp_path):
    model, x = gw.compile(LAYER, precision="bfloat16"), rounded(X).astype("f4")
    assert model.stats.weight_bytes <= 0.6 * gw.compile(LAYER).stats.weight_bytes
    model.save(tmp_path / "m.gwm")
    for each in (model, gw.load_model(tmp_path / "m.gwm", recompile=True)):
        assert_close(each(x)[0], np.maximum(x @ rounded(W).T, 0).astype("f4"))


def test_a_shared_weight_is_kept_once():
    def function(x):
        weight = ops.constant(normal(128, 128))
        return ops.relu(x @ weight) @ weight

    assert gw.compile(trace(function, normal(9, 128)), precision="bfloat16").stats.weight_bytes == 2 * 128 * 128


def test_a_weight_in_a_loop_is_halved():
    x, w = normal(2, 96), normal(96, 96) / 10
    graph = trace(lambda x: ops.scan(lambda _, h, rows: ([h[0] @ ops.constant(w)], []), 3, [x])[0], x)
    model = gw.compile(graph, precision="bfloat16")
    assert model.stats.weight_bytes < 0.7 * w.nbytes
    assert_close(model(x)[0], x @ w @ w @ w, 0.02)


@pytest.mark.parametrize(
    ("channels", "outputs", "groups"), [(3, 160, 1), (32, 32, 1), (32, 64, 2), (512, 512, 512), (512, 256, 256)]
)
def test_convolutions(channels, outputs, groups):
    x, w = rounded(normal(2, channels, 6, 7)), normal(outputs, channels // groups, 3, 3)
    graph = trace(lambda x: ops.conv(x, ops.constant(w), pads=[(1, 1)] * 2, groups=groups), x.astype("f4"))
    expected = torch.conv2d(torch.tensor(x), torch.tensor(rounded(w)), padding=1, groups=groups).float().numpy()
    assert_close(gw.compile(graph, precision="bfloat16")(x.astype("f4"))[0], expected)


def test_the_rest_stays_float32():
    x = normal(5, 3)
    graph = trace(lambda x: ops.exp(x) @ ops.constant(x.shape[1] * [[1.001]], "float32"), x)
    assert_close(gw.compile(graph, precision="bfloat16")(x)[0], np.exp(x).sum(1, keepdims=True) * 1.001)


def test_the_check_allows_rounding_and_no_more():
    def verdict(result):
        return check(LAYER, dict(zip(LAYER.inputs, [X])), [result], gw.compile, "bfloat16").ok

    (result,) = gw.compile(LAYER, precision="bfloat16")(X)
    assert verdict(result) and not verdict(result * 1.05)


def test_the_check_allows_what_a_deep_model_gathers():
    def function(x):
        for seed in range(16):
            x = ops.tanh(x @ ops.constant(normal(96, 96, seed=seed + 1) / 6))
        return x, ops.arg_reduce(x, "max", 1)

    x = normal(64, 96)
    graph = trace(function, x)
    compile = functools.partial(gw.compile, precision="bfloat16")
    results = compile(graph)(x)
    assert abs(results[0] - gw.interpret(graph, x)[0]).max() > 0.01
    assert check(graph, dict(zip(graph.inputs, [x])), results, compile, "bfloat16").ok
