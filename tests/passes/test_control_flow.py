"""Static branches, captured constants, hoisting, and the trimming of regions."""

import numpy as np
import pytest

from graphweld import ops
from graphweld.ir import TensorType, symbol
from graphweld.ir.types import F16, I64
from graphweld.passes.pipeline import lower
from tests.graphs import normal, trace
from tests.passes.checking import counts, optimized, weight


def only(graph, op):
    (node,) = (node for node in graph.body.walk() if node.op is op)
    return node


def inside(graph, op=ops.scan):
    return [node.op.name for node in only(graph, op).attrs["body"].nodes if node.op is not ops.broadcast]


def test_a_flag_that_a_loop_captures_decides_a_branch_inside_it():
    def model(x):
        flag = ops.constant(False)
        return ops.scan(lambda _, h, r: (ops.branch(flag, lambda: [-h[0]], lambda: [ops.sin(h[0])]), []), 3, [x])[0]

    assert inside(optimized(model, normal(3))) == ["sin"]


def test_an_inlined_arm_may_define_a_size():
    def model(x, count):
        return ops.branch(ops.constant(True), lambda: [ops.narrow(x, 0, 0, ops.define_size(count, 5))], lambda: [x])

    assert "branch" not in counts(optimized(model, normal(5), np.asarray(2)))


def test_a_narrow_weight_moves_into_the_loop_and_stays_narrow():
    def model(x):
        w = weight(80, 80, dtype=F16)
        return ops.scan(lambda _, h, rows: ([ops.tanh(ops.linear(h[0], w))], []), 2, [x])[0]

    graph = lower(trace(model, normal(1, 80, dtype=F16)))
    assert inside(graph) == ["constant", "cast", "matmul", "tanh"]
    assert only(graph, ops.constant).output.dtype == F16


def test_invariants_leave_nested_loops():
    def model(x, w):
        def inner(_, h, rows):
            return [h[0] * ops.sigmoid(ops.swap_axes(w) + 1)], []

        return ops.scan(lambda _, h, rows: (ops.scan(inner, 2, h)[0], []), 3, [x])[0]

    graph = optimized(model, normal(2, 3), normal(3, 2))
    assert {"add", "sigmoid"} <= {node.op.name for node in graph.body.nodes}


@pytest.mark.parametrize("risky", [lambda x, i: ops.gather(x, [i]), lambda x, i: 7 / (i - 9)])
def test_what_can_fail_stays_in_a_loop_that_may_not_run(risky):
    def model(x, i):
        return ops.scan(lambda _, h, rows: ([h[0] + risky(x, i)], []), x.shape[0], [i])[0]

    types = [TensorType((symbol("n"),), I64), TensorType((), I64)]
    graph = optimized(model, np.zeros(0, I64), np.asarray(9), types=types)
    assert {"gather", "div"} & set(inside(graph))


def test_what_depends_on_a_size_of_the_step_stays():
    def model(x):
        def step(number, h, rows):
            ramp = ops.cast(ops.iota(ops.define_size(number)), x.dtype)
            return [h[0] + ops.reduce(ramp, "sum")], []

        return ops.scan(step, 4, [x])[0]

    assert "reduce" in inside(optimized(model, normal(2)))


def test_random_draws_stay_in_the_loop():
    assert inside(lower(trace(lambda: ops.scan(lambda *_: ([], [~ops.entropy()]), 3, [])[1]))) == ["entropy", "bit_not"]


def test_a_carried_value_that_feeds_a_wanted_one_stays():
    def model(x, xs):
        def step(_, h, rows):
            return [h[0] + h[1], h[1] * rows[1], ops.exp(h[2]) + rows[0]], [h[2]]

        return ops.scan(step, 4, [x, x, x], [-xs, xs])[0][0]

    graph = optimized(model, normal(3), normal(4, 3))
    assert counts(graph) == {"scan": 1, "add": 1, "mul": 1}
    assert (only(graph, ops.scan).attrs["carried"], only(graph, ops.scan).attrs["scanned"]) == (2, 1)


def test_a_while_loop_keeps_what_its_flag_needs():
    def model(x):
        def step(_, h):
            return h[0] < 20, [h[0] * 2, h[1] + 1, ops.neg(h[2])], [h[2]]

        return ops.while_loop(step, ops.constant(True), [x, x, x])[0][1]

    assert counts(optimized(model, np.asarray(1))) == {"while_loop": 1, "less": 1, "mul": 1, "add": 1}


def test_a_branch_loses_unused_results_and_their_operands():
    def model(flag, x):
        y = ops.exp(x)
        return ops.branch(flag, lambda: [-x, y], lambda: [x, ops.sin(y)])[0]

    assert counts(optimized(model, np.bool_(True), normal(3))) == {"branch": 1, "neg": 1}
