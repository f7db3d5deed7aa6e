"""Whole modules, with their weights given by name."""

import warnings

import pytest
import torch
from torch import nn

import graphweld as gw
from graphweld.formats.aten import Tensor, call
from tests.formats.aten.printing import assert_same
from tests.graphs import normal, trace


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(8, 8, 3, groups=8), nn.Hardswish(), nn.Upsample(scale_factor=2.0), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Dropout(), nn.Linear(8, 5), nn.Softmax(1)),
    )


MODULES = {
    "cnn": (cnn, (2, 3, 9, 8)),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, activation="gelu"), (5, 3, 8)),
    "lstm": (lambda: nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True), (3, 5, 4)),
    "gru": (lambda: nn.GRU(4, 6, 2, bias=False), (5, 3, 4)),
    "rnn": (lambda: nn.RNN(4, 6, nonlinearity="relu", bidirectional=True), (5, 3, 4)),
    "lstm_cell": (lambda: nn.LSTMCell(4, 6), (3, 4)),
    "gru_cell": (lambda: nn.GRUCell(4, 6), (3, 4)),
}


@pytest.fixture(autouse=True)
def quiet():
    with warnings.catch_warnings(action="ignore"):
        yield


def made(name):
    make, shape = MODULES[name]
    torch.manual_seed(0)
    return make().eval(), torch.tensor(normal(*shape))


def check_torchscript(module, graph, x):
    _, data, *_ = graph.inputs()
    weights = {name: value for name, value in module.state_dict().items() if value.is_floating_point()}
    loaded = gw.loads(str(graph), weights, {data.debugName(): x.shape})
    assert_same(gw.interpret(loaded, x.numpy()), module(x))


@pytest.mark.parametrize("name", MODULES)
def test_traced(name):
    module, x = made(name)
    check_torchscript(module, torch.jit.trace(module, x, check_trace=False).inlined_graph, x)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(("reverse", "has_biases", "batch_first"), [(False, True, False), (True, False, True)])
def test_a_layer_of_onednn(reverse, has_biases, batch_first):
    shapes = (5, 3, 4), (24, 4), (24, 6), (24,), (24,), (3, 6), (3, 6)
    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    options = reverse, [], 2, 6, 1, has_biases, False, batch_first, False
    expected = torch.mkldnn_rnn_layer(*map(torch.tensor, arrays), *options)[:3]
    graph = trace(lambda *xs: [y.value for y in call("mkldnn_rnn_layer", [*map(Tensor, xs), *options])[:3]], *arrays)
    assert_same(gw.interpret(graph, *arrays), expected)


@pytest.mark.parametrize("name", ["cnn", "lstm_cell", "gru_cell"])
def test_scripted(name):
    module, x = made(name)
    check_torchscript(module, torch.jit.script(module).inlined_graph, x)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("is_decomposed", [False, True])
def test_exported_with_a_variable_batch(name, is_decomposed):
    module, x = made(name)
    axis = int(name in ("encoder", "gru", "rnn"))
    program = torch.export.export(module, (x,), dynamic_shapes=[{axis: torch.export.Dim.AUTO}])
    program = program.run_decompositions() if is_decomposed else program
    signature = program.graph_signature
    names = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    graph = gw.loads(str(program), {ours: module.state_dict()[theirs] for ours, theirs in names.items()})
    (type,) = graph.inputs.values()
    for batch in [x] if type.is_static else [x, torch.cat([x, 2 * x], axis)]:
        assert_same(gw.interpret(graph, batch.numpy()), module(batch))
