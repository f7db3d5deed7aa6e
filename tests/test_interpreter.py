from dataclasses import replace

import numpy as np
import pytest

from graphweld import ops
from graphweld.errors import InputError, Origin, RunError
from graphweld.interpreter import interpret
from graphweld.ir import TensorType, current, symbol
from graphweld.ir.types import F16, F32, F64, I64
from tests.graphs import normal, trace

INTEGER, VECTOR = TensorType((), I64), TensorType((symbol("n"),))


def lists(graph, *arguments, **options):
    return [array.tolist() for array in interpret(graph, *arguments, **options)]


def test_a_branch_runs_only_the_arm_that_it_takes():
    graph = trace(lambda k: ops.branch(ops.not_equal(k, 0), lambda: [12 / k], lambda: [k - 1]), INTEGER)
    assert (lists(graph, 4), lists(graph, 0)) == ([3], [-1])


def test_arms_may_give_different_sizes():
    graph = trace(lambda k, x: ops.branch(k > 0, lambda: [ops.concat([x, x], 0)], lambda: [-x]), INTEGER, VECTOR)
    assert (lists(graph, 1, [1, 2]), lists(graph, 0, [1, 2])) == ([[1, 2, 1, 2]], [[-1, -2]])


@pytest.mark.parametrize(
    ("reverse", "x", "expected"),
    [
        (False, [1, 2, 3], [123, [1, 12, 123], [0, 1, 2]]),
        (True, [1, 2, 3], [321, [321, 32, 3], [0, 1, 2]]),
        (False, [], [0, [], []]),
    ],
)
def test_scan(reverse, x, expected):
    def step(number, carried, rows):
        digits = carried[0] * 10 + rows[0]
        return [digits], [digits, number]

    def model(x):
        final, stacks = ops.scan(step, x.shape[0], [ops.constant(0, F32)], [x], reverse)
        return final + stacks

    assert lists(trace(model, VECTOR), x) == expected


@pytest.mark.parametrize(("start", "limit", "visited"), [(3, None, [6, 12, 24]), (3, 2, [6, 12]), (50, None, [])])
def test_while_loop(start, limit, visited):
    def model(k):
        final, stacks = ops.while_loop(lambda _, h: (h[0] * 2 < 20, [h[0] * 2], [h[0] * 2]), k < 20, [k], limit)
        return final + stacks

    assert lists(trace(model, INTEGER), start) == [[start, *visited][-1], visited]


def test_a_size_from_the_data_is_checked_against_its_bound():
    graph = trace(lambda k: ops.iota(ops.define_size(k, 4)), INTEGER)
    assert lists(graph, 3) == [[0, 1, 2]]
    for size in (-1, 5):
        with pytest.raises(RunError, match=f"out of range: {size}"):
            interpret(graph, size)


@pytest.mark.parametrize(
    ("precision", "total", "dtype"), [("default", 2050, F16), ("strict", 2048, F16), ("float64", 2050, F64)]
)
def test_precisions(precision, total, dtype):
    (result,) = interpret(trace(lambda x: x + 1 + 1, TensorType((), F16)), 2048, precision=precision)
    assert (result, result.dtype) == (total, dtype)


def test_an_explicit_cast_rounds_except_in_float64():
    graph = trace(lambda x: ops.cast(ops.cast(x, F16), F32), VECTOR)
    assert (lists(graph, [2049]), lists(graph, [2049], precision="float64")) == ([[2048]], [[2049]])


def test_an_unknown_precision_is_refused():
    with pytest.raises(InputError, match="default, strict, bfloat16, tf32, float64"):
        interpret(trace(lambda x: x, VECTOR), [1], precision="half")


def test_the_caller_owns_each_output():
    x, w = normal(3), normal(3, seed=1)
    outputs = interpret(trace(lambda x: [y := x + 3, y, x, ops.constant(w)], x), x)
    arrays = [*outputs, x, w]
    assert not any(np.shares_memory(a, b) for at, a in enumerate(arrays) for b in arrays[:at])


def test_an_input_is_written_only_once_nothing_can_fail():
    def model(x, k):
        following = x * 3
        with current().at(Origin("model.txt", 9)):
            return [ops.gather(x, [k]), following]

    graph = replace(trace(model, VECTOR, INTEGER), output_names=("y",), written=("x0",))
    x = np.array([1, 2], F32)
    with pytest.raises(RunError, match=r"model\.txt:9: an index is out of range"):
        interpret(graph, x, 2)
    assert x.tolist() == [1, 2]
    assert (lists(graph, x, 1), x.tolist()) == ([2], [3, 6])
