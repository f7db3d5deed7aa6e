"""Winograd's method, depthwise convolutions and chains, against PyTorch in float64."""

import numpy as np
import pytest
import torch

import graphweld as gw
from graphweld import ops
from graphweld.backends.layouts import choose_layouts
from graphweld.compiler.pipeline import show
from graphweld.ir import TensorType, symbol
from tests.graphs import assert_close, normal, trace
from tests.native import every_target
from tests.plans import scheduled


def doubles(*arrays):
    return [torch.from_numpy(array).double() for array in arrays]


def residual_conv(weight, pad):
    return lambda x, y: ops.relu(ops.conv(x, ops.constant(weight), pads=[(pad, pad)] * 2) + y)


def expected_conv(x, weight, y, pad):
    x, weight, y = doubles(x, weight, y)
    return (torch.conv2d(x, weight, padding=pad) + y).relu().float()


@every_target
@pytest.mark.parametrize(
    ("shape", "outputs", "pad", "method"),
    [
        ((2, 37, 45, 51), 70, 1, "F(4, 3) ["),
        ((1, 64, 14, 14), 150, 1, "F(4, 3) transform"),
        ((1, 48, 18, 23), 48, 0, "F(4, 3)"),
        ((3, 256, 5, 6), 256, 1, "F(2, 3)"),
    ],
)
def test_winograd(shape, outputs, pad, method, target):
    x, weight = normal(*shape), normal(outputs, shape[1], 3, 3)
    y = normal(shape[0], outputs, *(extent + 2 * pad - 2 for extent in shape[2:]))
    graph = trace(residual_conv(weight, pad), x, y)
    assert target != "x86-64-v4" or method in show(graph, "fused", target=target)
    assert_close(gw.compile(graph, target=target)(x, y)[0], expected_conv(x, weight, y, pad), 5e-6)


def test_winograd_with_variable_sizes():
    n, h, w = map(symbol, "nhw")
    weight = normal(80, 32, 3, 3)
    graph = trace(residual_conv(weight, 1), TensorType((n, 32, h, w)), TensorType((n, 80, h, w)))
    assert "Winograd" in show(graph, "fused")
    model = gw.compile(graph)
    for n, h, w in ((1, 1, 1), (3, 5, 38), (1, 64, 61)):
        x, y = normal(n, 32, h, w), normal(n, 80, h, w)
        assert_close(model(x, y)[0], expected_conv(x, weight, y, 1), 5e-6)


def attention(q, k, v, mask):
    return ops.softmax(q @ ops.swap_axes(k) * 0.125 + mask) @ v


@every_target
@pytest.mark.parametrize("lengths", [[197], [1, 7, 130, 301]])
def test_attention_never_stores_its_scores(lengths, target):
    length = symbol("length") if len(lengths) > 1 else lengths[0]
    graph = trace(attention, *[TensorType((2, 6, length, 24))] * 3, TensorType((2, 1, 1, length)))
    model = gw.compile(graph, target=target)
    for length in lengths:
        arrays = [*(normal(2, 6, length, 24, seed=seed) for seed in range(3)), normal(2, 1, 1, length)]
        expected = torch.nn.functional.scaled_dot_product_attention(*doubles(*arrays), scale=0.125)
        assert_close(model(*arrays)[0], expected.float())
    assert model.stats.at({"length": length}).arena_bytes < 2 * 6 * length * length * 4 / 2


def test_layer_norm_is_one_kernel():
    x = normal(301, 500) + np.float32(100)
    model = gw.compile(trace(lambda x: ops.layer_norm(x, axes=(-1,)), x))
    assert (model.stats.kernels, model.stats.arena_bytes) == (1, 0)
    assert_close(model(x)[0], torch.layer_norm(*doubles(x), [500]).float(), 1e-4)


@every_target
@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize(
    ("shape", "taps", "stride", "pad", "dilation"),
    [
        ((2, 37, 19, 30), (3, 3), 1, 1, 1),
        ((1, 300, 7, 7), (7, 7), 1, 3, 1),
        ((1, 32, 23, 41), (5, 3), 2, 2, 2),
        ((3, 20, 1, 1), (3, 3), 1, 1, 1),
        ((2, 48, 70), (31,), 1, 15, 1),
        ((1, 5, 4, 5, 20), (2, 3, 3), 1, 1, 1),
    ],
)
def test_depthwise(shape, taps, stride, pad, dilation, is_constant, target):
    x, weight, rank = normal(*shape), normal(shape[1], 1, *taps), len(taps)

    def layer(x, given):
        window = [stride] * rank, [(pad, pad)] * rank, [dilation] * rank
        return ops.conv(x, ops.constant(weight) if is_constant else given, *window, groups=shape[1])

    graph = trace(layer, TensorType((*shape[:-1], shape[-1] if is_constant else symbol("width"))), weight)
    assert "depthwise" in show(graph, "fused")
    expected = getattr(torch, f"conv{rank}d")(*doubles(x, weight), None, stride, pad, dilation, shape[1])
    assert_close(gw.compile(graph, target=target)(x, weight)[0], expected.float())


@pytest.mark.parametrize(("is_flipped", "places"), [(False, 1), (True, 2)])
def test_a_chain_overwrites_a_buffer_only_element_for_element(is_flipped, places):
    x, weight = normal(1500, 64), normal(64, 64) / 8

    def function(x):
        y = x @ ops.constant(weight)
        return ops.tanh((ops.flip(y, 1) if is_flipped else y) - ops.reduce(y, "max", 1, keepdims=True)) @ ops.constant(
            weight
        )

    graph = trace(function, x)
    (chain,) = scheduled(graph, None).launches
    assert len({local.start for local in chain.kernel.locals if local.row_length == 64}) == places
    y = x.astype(float) @ weight
    expected = np.tanh((y[:, ::-1] if is_flipped else y) - y.max(1, keepdims=True)) @ weight
    assert_close(gw.compile(graph)(x)[0], expected.astype(np.float32))


@pytest.mark.parametrize(("index", "order"), [([2, 0, 0], (0, 2, 3, 1)), ([[1], [0]], (0, 1, 3, 4, 2))])
def test_a_gather_keeps_a_convolutions_channels_last(index, order):
    x, weight, index = normal(3, 5, 6, 7), normal(20, 5, 3, 3), np.array(index)
    graph = trace(lambda x: ops.take(ops.conv(x, ops.constant(weight)), ops.constant(index), 0), x)
    assert choose_layouts(graph.body)[graph.body.results[0]].order == order
    assert_close(gw.compile(graph)(x)[0], torch.conv2d(*doubles(x, weight))[index].float())


@pytest.mark.parametrize(("shape", "groups"), [((2, 6, 3), 0), ((2, 6, 3), 4), ((6,), 2)])
def test_a_group_norm_checks_its_groups(shape, groups):
    with pytest.raises(gw.GraphError, match="cannot divide the channels"):
        trace(lambda x: ops.group_norm(x, groups=groups), normal(*shape))
