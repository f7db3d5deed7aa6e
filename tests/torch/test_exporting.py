import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import graphweld as gw
from tests.torch.compiling import Function, assert_close


def test_names_and_weights_are_the_modules():
    module, x = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).eval(), torch.randn(4, 3)
    graph = gw.torch.export(module, x)
    assert (list(graph.inputs), list(graph.outputs)) == (["input"], ["output_0"])
    assert np.array_equal(graph.weights["0.weight"], module[0].weight.detach())
    assert_close(gw.compile(graph)(x), module(x))


def test_a_recurrent_layer_takes_any_length():
    module = nn.GRU(3, 4, batch_first=True)
    model = gw.compile(gw.torch.export(module, (torch.randn(2, 5, 3),), [{0: Dim("batch"), 1: Dim("length")}]))
    for x in (torch.randn(1, 1, 3), torch.randn(3, 50, 3)):
        assert_close(model(x), module(x))


def test_decompositions_serve_variable_sizes():
    module = Function(lambda x: (nn.functional.softshrink(x), torch.hstack([x, x]).nansum(1), torch.logit(x, 0.1)))
    graph, x = gw.torch.export(module, torch.rand(3, 4), [({0: Dim("n")},)]), torch.randn(6, 4)
    assert_close(gw.interpret(graph, x), module(x))


def test_a_while_loop():
    def doubling(x):
        return torch.while_loop(lambda x: x.sum() < 100, lambda x: (x * 2,), (x,))

    model = gw.compile(gw.torch.export(Function(doubling), torch.ones(2)))
    assert [model(np.float32([x, 1]))[0].tolist() for x in (1, 200)] == [[64, 64], [200, 1]]


def test_a_written_input():
    model, x = gw.compile(gw.torch.export(Function(lambda x: x.mul_(2).sum()), torch.ones(2))), np.float32([1, 2])
    assert (model(x), x.tolist()) == ((6,), [2, 4])


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Function(torch.special.airy_ai), "special_airy_ai"),
        (Function(lambda x: x if x.sum() > 0 else -x), "torch.export cannot trace"),
        (torch.sin, "takes a module"),
    ],
)
def test_refusals(module, message):
    with pytest.raises(gw.Error, match=message):
        gw.torch.export(module, torch.ones(2, 2))
