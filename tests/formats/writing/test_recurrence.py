"""Recurrent layers are written as each dialect's own, for any number of steps."""

import pytest

import graphweld as gw
from graphweld import ops
from graphweld.ir import TensorType
from graphweld.ir.dims import symbol
from tests.formats.writing.peers import DIALECTS, run_outside, trip
from tests.graphs import assert_close, normal, trace

LAYERS = {
    "lstm": (ops.lstm, 4, {"order": "ifoc"}),
    "lstm backwards": (ops.lstm, 4, {"order": "ifoc", "reverse": True}),
    "gru": (ops.gru, 3, {"order": "rnu"}),
    "gru that resets first": (ops.gru, 3, {"order": "rnu", "reset_after": False}),
    "rnn": (ops.rnn, 1, {"activations": [("relu",)]}),
}
LACKING = {("gru", "mil"), ("gru that resets first", "fx"), ("gru that resets first", "torchscript")}


@pytest.mark.parametrize(
    ("name", "dialect"), [(name, to) for name in LAYERS for to in (*DIALECTS, "mil") if (name, to) not in LACKING]
)
def test_a_layer_stays_whole(name, dialect, tmp_path):
    op, gates, attrs = LAYERS[name]
    shapes = {"w_ih": (5 * gates, 3), "w_hh": (5 * gates, 5), "bias": (5 * gates,)}

    def layer(x, *states):
        return op(x, *states, *(ops.constant(normal(*shape) / 2, name=key) for key, shape in shapes.items()), **attrs)

    arrays = [normal(7, 2, 3), *(normal(2, 5, seed=seed) for seed in range(1 + (op is ops.lstm)))]
    graph = trace(layer, TensorType((symbol("steps"), 2, 3)), *arrays[1:])
    expected = gw.interpret(graph, *arrays)
    once, first = trip(graph, dialect, tmp_path / "first")
    assert op in {node.op for node in once.body.nodes}
    assert once.weights.keys() >= shapes.keys()
    assert trip(once, dialect, tmp_path / "second")[1] == first
    runs = [gw.interpret(once, *arrays)] + ([] if dialect == "mil" else [run_outside(graph, dialect, arrays, tmp_path)])
    for results in runs:
        for actual, wanted in zip(results, expected, strict=True):
            assert_close(actual, wanted)
