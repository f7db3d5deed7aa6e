import pytest

import graphweld as gw
from graphweld.explain.reduction import Case, reduce_case
from tests.random_graphs import random_graph


@pytest.mark.parametrize("seed", range(25))
def test_any_node_can_be_cut_out_with_inputs_that_run(seed):
    graph, arrays = random_graph(seed)
    case = Case(graph.with_body(graph.body.pruned()), dict(zip(graph.inputs, arrays)))
    culprit = [node.op for node in case.nodes if node.outputs][seed % 3 - 3]
    small = reduce_case(case, lambda case: any(node.op is culprit for node in case.nodes))
    assert [node.op for node in small.nodes] == [culprit]
    assert [array.dtype for array in gw.interpret(small.graph, small.inputs)] == [
        type.dtype for type in small.graph.outputs.values()
    ]
