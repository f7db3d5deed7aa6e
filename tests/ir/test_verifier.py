from dataclasses import replace

import pytest

from graphweld import ops
from graphweld.errors import GraphError, Origin
from graphweld.ir import Node, Region, TensorType, Value, symbol, verify
from tests.graphs import normal, trace


def ending_in(graph, op, inputs, attrs, type):
    node = Node(op, inputs, attrs, [type], Origin())
    return graph.with_body(Region(graph.body.params, (node,), node.outputs))


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda g: replace(g, output_names=("y", "y")), "same name"),
        (lambda g: replace(g, output_names=("y", "z")), "do not match"),
        (lambda g: replace(g, output_names=(), written=("other",)), "is written to input 'other'"),
        (lambda g: g.with_body(replace(g.body, nodes=g.body.nodes[::-1])), "before its definition"),
        (lambda g: g.with_body(replace(g.body, nodes=g.body.nodes[:1])), "does not define"),
        (lambda g: ending_in(g, ops.neg, g.body.params, {}, TensorType((4,))), "should be float32"),
        (lambda g: ending_in(g, ops.iota, [], {"size": symbol("k")}, TensorType([symbol("k")], int)), "undefined"),
        (
            lambda g: g.with_body(Region(*[x := (Value(TensorType((symbol("k") // 2,))),), (), x])),
            "no input's shape determines",
        ),
    ],
)
def test_a_malformed_graph_is_refused(damage, problem):
    with pytest.raises(GraphError, match=problem):
        verify(damage(trace(lambda x: ops.exp(-x), normal(3))))


def test_a_size_defined_in_a_loop_cannot_leave_it():
    with pytest.raises(GraphError, match="undefined sizes"):
        trace(lambda: ops.scan(lambda step, *_: ([], [ops.iota(ops.define_size(step))]), 3, [])[1])
