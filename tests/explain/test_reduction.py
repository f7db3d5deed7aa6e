import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.explain.reduction import reduce_case
from graphweld.explain.region_reduction import Loop
from graphweld.explain.subgraphs import Case
from graphweld.interpreter import Interpreter
from tests.graphs import normal, trace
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


def case_of(function, *arrays):
    graph = trace(function, *arrays)
    return Case(graph, dict(zip(graph.inputs, arrays)))


def long_way(x):
    """The sine of x, among sixty other nodes."""
    for at in range(20):
        x = ops.sin(x) if at == 13 else x
        x = x + ops.tanh(x) * 0.0
    return x


def counting(x, body=long_way, reverse=False):
    """The body sees x + 0, x + 1, ... x + 39."""
    return ops.scan(lambda _, state, rows: ([state[0] + 1.0], [body(state[0])]), 40, [x], reverse=reverse)[1][0]


def counting_while(x):
    def step(at, state):
        return at < 39, [state[0] + 1.0], [long_way(state[0])]

    return ops.tanh(ops.while_loop(step, ops.constant(True), [x])[1][0])


def branching(x):
    return ops.branch(x > 5.0, lambda: [-x], lambda: [long_way(x)])[0]


def operands_of_sines(case):
    seen = []

    class Watcher(Interpreter):
        def run_node(self, node, operands):
            seen.extend(float(x) for x in operands if node.op is ops.sin)
            return super().run_node(node, operands)

    Watcher("default").run(case.graph.body, [case.inputs[name] for name in case.graph.input_names])
    return seen


ZERO = np.zeros((), np.float32)


@pytest.mark.parametrize(
    ("network", "bad"),
    [
        (counting, 0),
        (counting, 27),
        (lambda x: counting(x, reverse=True), 39),
        (counting_while, 27),
        (branching, 0),
        (lambda x: counting(x, branching), 3),
    ],
)
def test_a_fault_at_one_step_comes_out_of_its_loop_or_branch(network, bad):
    small = reduce_case(case_of(network, ZERO), lambda case: bad in operands_of_sines(case))
    assert [node.op for node in small.all_nodes] == [ops.sin]
    assert list(small.inputs.values()) == [bad]


def test_a_fault_that_takes_two_steps_keeps_both():
    small = reduce_case(case_of(counting, ZERO), lambda case: {19, 20} <= set(operands_of_sines(case)))
    assert [node.op for node in small.all_nodes] == [ops.sin, ops.sin]


@pytest.mark.parametrize("network", [counting, lambda x: counting(x, reverse=True)])
def test_a_fault_that_needs_the_loop_keeps_little_of_its_body(network):
    def fails(case):
        return 27 in operands_of_sines(case) and all(node.op is not ops.sin for node in case.nodes)

    small = reduce_case(case_of(network, ZERO), fails)
    assert [node.op for node in small.all_nodes] == [ops.scan, ops.sin]


def test_a_fault_that_needs_the_branch_keeps_little_of_its_arm():
    def fails(case):
        return 3 in operands_of_sines(case) and all(node.op is not ops.sin for node in case.nodes)

    small = reduce_case(case_of(branching, ZERO + 3), fails)
    assert [node.op for node in small.all_nodes] == [ops.branch, ops.neg, ops.sin]


def test_an_arm_that_is_not_taken_can_hold_the_fault():
    small = reduce_case(case_of(branching, ZERO + 9), lambda case: ops.sin in [node.op for node in case.all_nodes])
    assert [node.op for node in small.all_nodes] == [ops.sin]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("method", [Loop.unrolled, Loop.shortened])
def test_some_steps_give_what_they_gave_in_the_whole_loop(method, reverse):
    def weighted_sums(rows):
        def step(at, state, row):
            total = state[0] + row[0] * ops.cast(at, np.float32)
            return [total], [total]

        return ops.scan(step, 7, [ops.constant(np.zeros(3, np.float32))], [rows], reverse)[1][0]

    rows, order = normal(7, 3), slice(None, None, -1 if reverse else 1)
    case = case_of(weighted_sums, rows)
    part = method(Loop(case, case.nodes[-1]), range(2, 5))
    expected = np.cumsum((rows * np.arange(7)[:, None])[order], axis=0)[2:5][order]
    np.testing.assert_allclose(gw.interpret(part.graph, part.inputs)[-1], expected, rtol=1e-5)
