"""An output depends only on the inputs that it reads: a wild pixel leaves the others as they were. Against PyTorch."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import graphweld as gw
from graphweld import ops
from graphweld.compiler.pipeline import show
from graphweld.ir import TensorType, symbol
from tests.fences import compiled
from tests.graphs import normal, trace
from tests.native import every_target

WILD = [np.nan, np.inf, -np.inf, 3e3, 1e5, 1e9, 1e25, -3.4e38]


def assert_each_close(actual, expected, magnitude):
    """Each element is within 3e-5 of the magnitude of what it alone is made of."""
    with np.errstate(all="ignore"):
        expected = expected.astype(np.float32)
        is_finite = np.isfinite(expected)
        np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
        assert (abs(actual - expected) <= 3e-5 * magnitude)[is_finite].all()


def check_convolution(model, x, weight, pad):
    x64, weight64 = torch.tensor(x).double(), torch.tensor(weight).double()
    expected = torch.conv2d(x64, weight64, padding=pad).numpy()
    assert_each_close(model(x)[0], expected, torch.conv2d(x64**2, weight64**2, padding=pad).sqrt().numpy())


def convolution(weight, pad):
    return lambda x: ops.conv(x, ops.constant(weight), pads=[(pad, pad)] * 2)


@every_target
@pytest.mark.parametrize(
    ("shape", "outputs", "pad"),
    [
        ((1, 64, 56, 56), 64, 1),
        ((2, 67, 13, 18), 70, 1),
        ((1, 48, 29, 23), 40, 0),
        ((1, 256, 7, 7), 128, 2),
    ],
    ids=str,
)
def test_a_wild_pixel_under_winograd(shape, outputs, pad, target):
    weight = normal(outputs, shape[1], 3, 3, seed=1) / 24
    weight[::3, :, 1] = 0  # pruned taps read a huge pixel as 0
    example = normal(*shape)
    assert "Winograd" in show(trace(convolution(weight, pad), example), "fused", target=target)
    model, random = compiled(convolution(weight, pad), example, target=target), np.random.default_rng(0)
    for value in WILD:
        x = example.copy()
        x[0, 5, random.integers(shape[2], size=6), random.integers(shape[3], size=6)] = value
        x[-1, -1, -1, -1] = value
        check_convolution(model, x, weight, pad)


@pytest.mark.parametrize("fill", [0, -9999, 1e30])
def test_a_region_without_data_under_winograd(fill):
    weight = normal(32, 32, 3, 3) / 17
    model = compiled(convolution(weight, 1), TensorType((1, 32, symbol("height"), symbol("width"))))
    for height, width in [(37, 41), (30, 32)]:
        x = normal(1, 32, height, width)
        x[..., np.add.outer(np.arange(height), 2 * np.arange(width)) > 45] = fill
        check_convolution(model, x, weight, 1)


@pytest.mark.parametrize("weight_unit", [1e-12, 1, 1e12])
def test_an_outlier_is_found_in_any_units(weight_unit):
    weight = normal(32, 32, 3, 3) * np.float32(weight_unit)
    model = compiled(convolution(weight, 1), normal(1, 32, 32, 32))
    for unit in (1e-18, 1e-15, 1e12):
        x = normal(1, 32, 32, 32) * np.float32(unit)
        x[0, 7, 9, 10] = 1e6 * unit
        check_convolution(model, x, weight, 1)


@pytest.mark.parametrize("unit", [1e6, 1e9])
def test_an_outlier_is_not_hidden_by_a_channel_in_larger_units(unit):
    x, weight = normal(1, 64, 32, 32), normal(64, 64, 3, 3) / 24
    x[:, 0] *= unit
    weight[:, 0] /= unit
    x[0, 7, 9, 10] = 1e6
    check_convolution(compiled(convolution(weight, 1), x), x, weight, 1)


@pytest.mark.parametrize("is_compiled", [True, False])
@pytest.mark.parametrize(
    ("outputs", "size", "stride", "groups"), [(1, 3, 2, 1), (3, 5, 2, 1), (16, 3, 2, 1), (3, 2, 3, 1), (4, 7, 5, 4)]
)
def test_a_wild_pixel_under_a_transposed_convolution(outputs, size, stride, groups, is_compiled):
    x, weight = normal(1, 4, 6, 7), normal(4, outputs // groups, size, size)
    x[0, 1, 2, 3] = np.inf
    x64, weight64 = torch.tensor(x).double(), torch.tensor(weight).double()
    expected = torch.conv_transpose2d(x64, weight64, stride=stride, groups=groups).numpy()
    assert (~np.isfinite(expected)).sum() == size * size * outputs // groups
    window = {"strides": [stride] * 2, "starts": [0, 0], "dilations": [1, 1], "extents": expected.shape[2:]}
    graph = trace(lambda x: ops.conv_transpose(x, ops.constant(weight), groups=groups, **window), x)
    assert_each_close((gw.compile(graph)(x) if is_compiled else gw.interpret(graph, x))[0], expected, 1)


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (16, 1), (8, 8)])
def test_a_wild_cotangent_of_a_strided_convolution(channels, groups):
    x, weight = normal(1, channels, 12, 13), normal(8, channels // groups, 3, 3)
    g = normal(1, 8, 5, 6)
    g[0, 2, 3, 1] = np.nan
    graph = gw.vjp(trace(lambda x: ops.conv(x, ops.constant(weight), [2, 2], groups=groups), x))
    expected = torch.nn.grad.conv2d_input(
        x.shape, torch.tensor(weight).double(), torch.tensor(g).double(), 2, 0, 1, groups
    )
    assert_each_close(gw.compile(graph)(x, g)[1], expected.numpy(), 1)


class Resampling(torch.nn.Module):
    def forward(self, x, grid):
        modes = itertools.product(["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"])
        sampled = [F.grid_sample(x, grid, mode, padding, align_corners=True) for mode, padding in modes]
        return *sampled, F.interpolate(x, (5, 11), mode="bilinear")


def test_a_wild_pixel_under_resampling():
    x, grid = torch.tensor(normal(1, 2, 5, 5)), torch.linspace(-1.55, 1.65, 72).view(1, 6, 6, 2)
    graph = gw.torch.export(Resampling(), (x, grid))
    x[0, 0, 0, 0] = x[0, 1, 3, 1] = torch.nan
    for actual, expected in zip(gw.compile(graph)(x, grid), Resampling()(x, grid), strict=True):
        assert_each_close(actual, expected.numpy(), 1)


def test_a_grid_that_falls_on_pixels_has_a_gradient():
    x, grid = torch.tensor(normal(1, 2, 5, 5)), (torch.arange(-7, 11) / 2).roll(5).view(1, 3, 3, 2).requires_grad_()
    outputs = Resampling()(x, grid)[:-1]
    graph = gw.torch.export(Resampling(), (x, grid))
    for at, output in enumerate(outputs):
        (expected,) = torch.autograd.grad(output.sum(), grid)
        assert_each_close(gw.interpret(gw.grad(graph, ["grid"], at), x, grid.detach())[-1], expected.numpy(), 1)
