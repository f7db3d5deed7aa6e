"""Nothing beside a 16-bit tensor is rounded to 16 bits before PyTorch would round it, and long sums stay accurate."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import graphweld as gw
from graphweld import ops
from tests.graphs import normal, trace

pytestmark = pytest.mark.filterwarnings("ignore")
TENTHS = torch.arange(1, 97).div(10).reshape(2, 4, 12)
NOISE = torch.tensor(normal(2, 4, 12))


def results(function, x):
    """Under each precision, and then eager's."""
    graph = gw.loads(str(torch.jit.trace(lambda x: function(x), x, check_trace=False).graph))
    found = [gw.interpret(graph, x.numpy(), precision=precision)[0] for precision in ("default", "strict")]
    return [*found, gw.compile(graph)(x.numpy())[0]], function(x).numpy()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x // 0.1,
        lambda x: x % 0.1,
        lambda x: torch.div(x, 0.1, rounding_mode="trunc"),
        lambda x: 2049 // x,
        lambda x: (x * 20).round(decimals=6),
        lambda x: x.lerp(x * 3, 1.0),
        lambda x: (x * 4096).log2().floor(),
        lambda x: torch.linspace(-0.3, 1e-9, 96, dtype=torch.float64)[::95],
    ],
)
def test_what_is_exact_in_eager_is_the_same(function, dtype):
    found, expected = results(function, TENTHS.to(dtype))
    for actual in found:
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.batch_norm(x, torch.zeros(4), torch.full([4], 90_000.0)),
        lambda x: F.layer_norm(x / 1e4, [12], torch.full([12], 1e-9), torch.ones(12), eps=1e-12),
        lambda x: F.layer_norm(x * 0, [12], eps=1e-12),
        lambda x: F.group_norm(x, 2),
        lambda x: F.leaky_relu(x, 1e-7),
        lambda x: F.softplus(x / 20),
        lambda x: x / torch.full((), 1e5),
        lambda x: torch.addcdiv(x, x, x * 30, value=1e5),
        lambda x: x.std(-1),
        lambda x: F.avg_pool1d(x.abs().repeat(1, 1, 100), 1200),
        lambda x: x.norm(dim=-1),
        lambda x: x.abs().repeat(1, 1, 6000).mean(-1),
        lambda x: F.scaled_dot_product_attention(x, x, x),
    ],
)
def test_float16_operations_work_in_float32(function):
    found, expected = results(function, (NOISE * 300).half())
    assert np.isfinite(expected).all()
    for actual in found:
        np.testing.assert_allclose(actual, expected, rtol=3e-3, atol=1e-7)


@pytest.mark.parametrize("x", [NOISE * 0.1 + 1e6, NOISE * 1e25, NOISE * 1e-25, NOISE * 0 + 1000.1])
def test_a_standard_deviation_is_as_good_as_one_in_float64(x):
    for actual in results(lambda x: x.std(-1), x)[0]:
        np.testing.assert_allclose(actual, x.double().std(-1), rtol=1e-6)


def test_the_gradient_of_a_long_float16_mean():
    x = np.ones(100_000, np.float16)
    graph = trace(lambda x: ops.mean(x) * 1024, x)
    np.testing.assert_allclose(gw.interpret(gw.grad(graph, ["x0"]), x, precision="strict")[-1], 0.01024, rtol=1e-3)


def test_many_updates_to_one_place_add_up():
    x = np.full(2_000_000, 0.1, np.float32)
    graph = trace(lambda x: ops.scatter(ops.full([1], 0, x.dtype), [ops.full(x.shape, 0, "int64")], x, "sum"), x)
    np.testing.assert_allclose([gw.compile(graph)(x)[0], *gw.interpret(graph, x)], 200_000, rtol=1e-6)


def test_a_box_filter_of_equal_values_gives_that_value():
    x = np.arange(1, 200, dtype=np.float32)[:, None].repeat(49, 1)
    graph = trace(lambda x: x @ ops.constant(np.ones((49, 1), np.float32)) / 49, x)
    np.testing.assert_array_equal(gw.compile(graph)(x)[0], x[:, :1])


def test_adding_zero_clears_the_sign_of_zero():
    x = np.float32([-0.0])
    assert gw.compile(trace(lambda x: 1 / (x + 0), x))(x)[0] == np.inf
