"""Each test stands a slightly or badly wrong interpreter in for the compiler."""

import math

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.explain.checking import check, run_on_copies
from graphweld.explain.comparison import relative_error
from graphweld.interpreter import Interpreter
from graphweld.ir import Builder, Graph, TensorType
from tests.graphs import trace


def judge(graph, x, op=None, alter=None):
    """The verdict on a compiler that passes the results of `op` through `alter`."""

    class Altered(Interpreter):
        def run_node(self, node, operands):
            results = super().run_node(node, operands)
            return alter(*results) if node.op is op else results

    def compile(graph):
        return lambda inputs: Altered("default").run(graph.body, list(inputs.values()))

    return check(graph, {"x0": x}, compile(graph)({"x0": x}), compile)


def floats(*values):
    return np.array(values, np.float32)


def nudge(*amounts):
    return lambda result: [result + floats(*amounts)]


TIED = floats(1, 1.000001, 0.5, 0.25)
RANKING = trace(lambda x: ops.top_k(x * 2, 3)[1], TIED)


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        (floats(1, 4), floats(2, 4), 0.25),
        (floats(np.nan, np.inf, 1), floats(np.nan, np.inf, 2), 0.5),
        (floats(np.nan, 1), floats(1, 1), math.inf),
        (floats(np.inf), floats(-np.inf), math.inf),
        (floats(1e-9), floats(0), math.inf),
        (floats(), floats(), 0),
        (floats(1, 1), floats(1), math.inf),
        (np.array([2**60 + 1]), np.array([2**60]), math.inf),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error(actual, expected) == error


@pytest.mark.parametrize(("amount", "ok"), [(1e-4, True), (3e-4, False)])
def test_the_tolerance_is_relative_to_the_largest_value(amount, ok):
    assert judge(trace(lambda x: x * 2, TIED), TIED, ops.mul, nudge(0, 0, 0, amount)).ok == ok


def test_a_near_tie_in_a_sort_is_allowed_and_reported():
    verdict = judge(RANKING, TIED, ops.mul, nudge(1e-5, 0, 0, 0))
    assert verdict.ok and [origin.operation for origin in verdict.near_ties] == ["top_k"]
    assert not judge(RANKING, TIED).near_ties


def test_a_near_tie_at_a_threshold_is_allowed():
    graph = trace(lambda x: ops.select(x * 2 > 1, x, 0.0), TIED)
    verdict = judge(graph, TIED, ops.mul, nudge(0, 0, 1e-6, 0))
    assert verdict.ok and len(verdict.near_ties) == 1


def test_a_near_tie_does_not_hide_wrong_keys():
    assert not judge(RANKING, TIED, ops.mul, nudge(1e-5, 0, 0.01, 0)).ok


def test_a_near_tie_does_not_hide_a_wrong_sort():
    assert not judge(RANKING, TIED, ops.top_k, lambda values, places: [values, places[[1, 0, 2]]]).ok


def test_a_near_tie_does_not_hide_a_later_fault():
    graph = trace(lambda x: ops.take(x * 2, ops.top_k(x * 2, 1)[1] + 2, 0), TIED)
    assert not judge(graph, TIED, ops.gather, nudge(0.01)).ok


def test_written_inputs_are_compared_and_left_as_they_were():
    with Builder() as builder:
        graph = Graph(builder.finish([builder.parameter(TensorType((2,))) + 1]), ("x",), (), written=("x",))
    inputs = {"x": floats(1, 2)}
    results = run_on_copies(graph, lambda own: gw.interpret(graph, own), inputs)
    assert (results[0].tolist(), inputs["x"].tolist()) == ([2, 3], [1, 2])
    assert check(graph, inputs, results, None).ok
    assert not check(graph, inputs, [inputs["x"]], None).ok


def test_results_that_prove_little_are_named():
    graph = trace(lambda x: (x * 0, x / 0, ops.entropy(), x), TIED)
    verdict = judge(graph, TIED)
    assert verdict.ok
    assert [line.split(",")[0] for line in verdict.warnings] == ["y0 is constant", "y1 is not finite", "y2 is random"]


SPREAD = np.linspace(0, 1, 999, dtype=np.float32)
CANCELLING = trace(lambda x: (x + 8192) - 8192, SPREAD)  # float32 leaves each element off by up to 2 ** -11


@pytest.mark.parametrize(
    ("result", "ok"),
    [
        (SPREAD, True),
        (SPREAD + floats(3e-4), True),
        (SPREAD + floats(1e-3), False),
        (np.where(SPREAD == 1, floats(1.003), SPREAD), False),
    ],
    ids=["exact", "as far off as the interpreter", "further on average", "further at one element"],
)
def test_magnified_rounding_is_judged_against_float64(result, ok):
    verdict = judge(CANCELLING, SPREAD, ops.sub, lambda _: [result])
    assert verdict.differences[0].error > 1e-4 and verdict.ok == ok


def test_float64_does_not_excuse_a_rounding_that_was_left_out():
    def scaled(x):
        return x * ops.cast(ops.cast(ops.constant(floats(1.0004)), np.dtype(np.float16)), x.dtype)

    assert not judge(trace(scaled, TIED), TIED, ops.mul, lambda _: [TIED * floats(1.0004)]).ok


@pytest.mark.parametrize(("fault", "ok"), [(0, True), (1, False)])
def test_generated_code_is_checked_when_every_input_is_bound(fault, ok):
    graph = trace(lambda x: x * 2, TIED).bind({"x0": TIED})

    def compile(graph):  # folding is right, whatever the kernels do
        return lambda inputs: [y + fault * len(inputs) for y in gw.interpret(graph, inputs)]

    verdict = check(graph, {}, compile(graph)({}), compile)
    assert verdict.unfolded and verdict.ok == ok
