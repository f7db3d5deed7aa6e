"""Cases that other compilers got wrong, compiled. Each goes through `torch.compile` or `graphweld.torch.export`."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import graphweld as gw
from tests.torch.compiling import Function, assert_close, compiled, nothing_in_eager

NAN, INF = math.nan, math.inf


def exported(function):
    """Here weights are constants, which is what tempts a compiler to fold."""

    def run(*inputs):
        model = gw.compile(gw.torch.export(Function(function), tuple(x.clone() for x in inputs)))
        return [torch.from_numpy(x) for x in model(*inputs)]

    return run


def in_place_of_eager(function):
    def run(*inputs):
        torch._dynamo.reset()
        with torch.no_grad(), nothing_in_eager():
            results = compiled(function)(*inputs)
        return results if isinstance(results, tuple) else [results]

    return run


@pytest.fixture(params=[exported, pytest.param(in_place_of_eager, marks=pytest.mark.exhaustive)])
def run(request):
    def run(function, *inputs):
        return request.param(function)(*(torch.as_tensor(x, dtype=torch.float32) for x in inputs))

    return run


def shift_right(x):
    x[1:4] = x[0:3].clone()
    return x


CASES = {
    "padding before a max pool": (lambda x: F.max_pool2d(F.pad(x, [1] * 4), 2), [[[[-1, -2], [-3, -4]]]], [0] * 4),
    "dividing by a convolution": (lambda x: 8 / F.conv2d(x, torch.full((1, 1, 1, 1), 2.0)), [[[[1, 2]]]], [4, 2]),
    "a round trip through fp16": (lambda x: x.half().float(), [[1e-9, 2049, 70000]], [0, 2048, INF]),
    "maximum keeps NaN": (lambda a, b: torch.maximum(a, b) + 1, [[NAN, 1, 3], [2, NAN, 5]], [NAN, NAN, 6]),
    "tanh saturates": (torch.tanh, [[0.5, 45, 100, -100]], [0.462117, 1, 1, -1]),
    "a long mean": (torch.mean, [np.full(2**22, 0.1)], [0.1]),
    "layer norm far from 0": (lambda x: F.layer_norm(x, [3]), [[30000, 30001, 30002]], [-1.224736, 0, 1.224736]),
    "an overlapping copy": (shift_right, [[10, 20, 30, 40]], [10, 10, 20, 30]),
    "sub with alpha": (lambda a, b: torch.sub(a, b, alpha=3), [[10, 20], [1, 2]], [7, 14]),
    "the sign of a remainder": (lambda x: torch.remainder(x, 1), [[0.75, 3.5, -0.25]], [0.75, 0.5, 0.75]),
}


@pytest.mark.parametrize("case", CASES)
def test_known_answers(case, run):
    function, inputs, expected = CASES[case]
    np.testing.assert_allclose(run(function, *inputs)[0].flatten(), expected, rtol=1e-5)


@pytest.mark.parametrize("channels", [3, 32])
def test_a_constant_of_one_element_broadcasts_in_every_layout(channels, run):
    torch.manual_seed(0)
    weight, bias, factor = torch.randn(channels, channels, 3, 3), torch.randn(channels), torch.tensor([-1.5])
    x = torch.randn(1, channels, 6, 5)

    def function(x):
        return F.conv2d(x, weight, bias).relu() * factor

    for layout in (torch.contiguous_format, torch.channels_last):
        assert_close(run(function, x.contiguous(memory_format=layout)), function(x))


@pytest.mark.filterwarnings("ignore:graphweld leaves")
@pytest.mark.parametrize("prepare", [exported, pytest.param(compiled, marks=pytest.mark.exhaustive)])
def test_overlapping_inputs_are_refused_or_right(prepare):
    x = torch.arange(1.0, 6.0)
    try:
        (result,) = prepare(lambda a, b: [a.mul_(3) + b])(x[0:3], x[1:4])
    except gw.InputError as error:
        assert "overlap" in str(error)
        assert x.tolist() == [1, 2, 3, 4, 5]
    else:
        assert result.tolist() == [9, 15, 13]


def test_equal_outputs_are_separate(run):
    first, second = run(lambda x: (x + 3, x + 3), [1, 2])
    first.zero_()
    assert second.tolist() == [4, 5]


def test_a_random_vector_is_drawn_once(run):
    (rows,) = run(lambda x: x + torch.rand(4), np.zeros((3, 4)))
    assert rows[0].tolist() == rows[1].tolist() == rows[2].tolist()
    assert len(set(rows[0].tolist())) == 4
