"""A recurrent layer is one node, but to precision it is the loop that it stands for."""

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.errors import Origin
from graphweld.ir import current
from graphweld.passes.mixed_precision import to_half
from tests.graphs import normal, trace


@pytest.mark.parametrize(("precision", "total"), [("default", 2052), ("strict", 2048)])
def test_strict_precision_rounds_the_state_at_every_step(precision, total):
    """In float16, 2048 + 1 is 2048."""
    one = np.ones((1, 1), np.float16)
    arrays = np.ones((4, 1, 1), np.float16), one * 2048, one, one
    graph = trace(lambda *operands: ops.rnn(*operands, activations=[("identity",)])[1], *arrays)
    assert gw.interpret(graph, *arrays, precision=precision)[0].item() == total
    assert gw.compile(graph, precision=precision, threads=1)(*arrays)[0].item() == total


def named_gru(*operands):
    with current().at(Origin(name="encoder")):
        return ops.gru(*operands)


GRU = trace(named_gru, normal(4, 2, 3), normal(2, 5), normal(15, 3), normal(15, 5))


def test_the_steps_of_a_layer_have_its_origin():
    nodes = list(ops.with_explicit_loops(GRU.body).walk())
    assert ops.tanh in {node.op for node in nodes}
    assert {node.origin.name for node in nodes} == {"encoder"}


def test_a_kind_of_operation_inside_a_layer_can_be_kept_in_float32():
    assert ops.gru in {node.op for node in to_half(GRU).body.nodes}
    types = {node.op: node.outputs[0].dtype for node in to_half(GRU, ["tanh"]).body.walk()}
    assert (types[ops.tanh], types[ops.sigmoid]) == (np.float32, np.float16)
