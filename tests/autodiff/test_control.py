"""Derivatives through branches and loops, and with variable sizes."""

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.ir import TensorType, symbol
from tests.autodiff.differences import check_compiled, check_derivatives
from tests.graphs import assert_close, normal, trace


def recurrence(xs, h, w, b, reverse=False):
    def step(_, carried, rows):
        gate, news = ops.split(ops.linear(carried[0], w, b), 1, [4, 4])
        h = ops.sigmoid(gate) * ops.tanh(news + rows[0])
        return [h], [h * h]

    final, stacks = ops.scan(step, xs.shape[0], [h], [xs], reverse)
    return [*final, *stacks]


def rotation(a, b, c):
    """Only the third step brings `c` to the result, and a counter is carried too."""
    final, _ = ops.scan(
        lambda n, s, _: ([ops.sin(s[1]), s[2] * 2, s[0], s[3] + n], []), 4, [a, b, c, ops.scalar(0, int)]
    )
    return final[1]


def lookups(xs, table, memory):
    def step(number, carried, _):
        h = carried[0] + ops.gather(table, [ops.rem(number, 2)]) * ops.gather(xs, [number])
        return [ops.tanh(ops.squeeze(ops.unsqueeze(h, 1) @ memory, 1))], []

    return ops.scan(step, 5, [ops.full((3, 4), 0.5, xs.dtype)])[0]


def growth(x, w):
    def step(_, carried):
        y = carried[0] * 1.5 + ops.tanh(carried[0] @ w) * 0.1
        return ops.reduce(y * y, "sum") < 200, [y], [ops.sin(y)]

    final, stacks = ops.while_loop(step, ops.reduce(x * x, "sum") < 200, [x])
    return [*final, *stacks]


def choice(x, w):
    return ops.branch(ops.reduce(x, "sum") > 0, lambda: [ops.tanh(x @ w), x], lambda: [ops.exp(x * 0.3), x @ w])


def nested(xs, w):
    def step(_, carried, rows):
        y = choice(carried[0] + rows[0], w)[0]
        last, stack = growth(y + 1, w)
        return [last * 0.05], [ops.reduce(stack, "sum", 0)]

    final, stacks = ops.scan(step, xs.shape[0], [ops.full((3, 4), 0.1, xs.dtype)], [xs])
    return [*final, *stacks]


def uneven(x):
    return ops.branch(ops.reduce(x, "sum") > 0, lambda: [ops.sin(x)], lambda: [ops.narrow(x * x, 0, 1, 2)])


def images(x, w, depthwise):
    y = ops.conv(ops.conv(x, w, (2, 1), ((1, 1), (1, 0))), depthwise, pads=((1, 1), (1, 1)), groups=4)
    return ops.pool(y, "max", (2, 3), (2, 2)), ops.pool(y, "sum", (3, 2), (2, 2)), ops.slice_range(y, 2, None, None, -2)


RECURRENT = normal(5, 3, 4), normal(3, 4), normal(8, 4), normal(8)
IMAGES = normal(2, 3, 9, 8), normal(4, 3, 3, 3), normal(4, 1, 3, 3)
CASES = {
    "scan": (recurrence, RECURRENT),
    "reversed": (lambda *xs: recurrence(*xs, reverse=True), RECURRENT),
    "no steps": (recurrence, (normal(0, 3, 4), *RECURRENT[1:])),
    "rotation": (rotation, [normal(3, seed=seed) for seed in range(3)]),
    "lookups": (lookups, (normal(5, 3, 4), normal(2, 4), normal(3, 4, 4))),
    "while": (growth, (normal(3, 4), normal(4, 4))),
    "never": (growth, (normal(3, 4) * 99, normal(4, 4))),
    "then": (choice, (abs(normal(3, 4)), normal(4, 4))),
    "otherwise": (choice, (-abs(normal(3, 4)), normal(4, 4))),
    "uneven": (uneven, (-abs(normal(4, 2)),)),
    "nested": (nested, (normal(3, 3, 4), normal(4, 4))),
    "variable length": (recurrence, RECURRENT, (symbol("t"), 3, 4)),
    "variable batch": (images, IMAGES, (symbol("n"), 3, 9, 8)),
    "variable image": (images, IMAGES, (2, 3, symbol("h", 5), symbol("w", 5))),
}


def build(function, arrays, first_shape=None):
    return trace(function, TensorType(first_shape or arrays[0].shape), *arrays[1:]), list(arrays)


@pytest.mark.parametrize("name", CASES)
def test_first_and_second_derivatives(name):
    check_derivatives(*build(*CASES[name]), order=2)


def test_third_derivative_through_a_loop():
    check_derivatives(*build(*CASES["while"]), order=3)


@pytest.mark.parametrize("name", CASES)
def test_compiled(name):
    check_compiled(*build(*CASES[name]))


def test_a_weight_gets_one_product_after_the_loop():
    derived = gw.grad(trace(recurrence, *RECURRENT), ["x2", "x3"])
    _, backward = (node.attrs["body"] for node in derived.body.nodes if node.op is ops.scan)
    assert [node.output.shape for node in backward.nodes if node.op in (ops.matmul, ops.reduce)] == [(3, 4)]


def test_an_unused_result_of_a_loop_does_not_spoil_the_gradient():
    graph = trace(lambda x: ops.scan(lambda _, s, r: ([s[0] * 2, ops.sqrt(s[0] * 0)], []), 3, [x, x])[0], normal(2))
    assert gw.interpret(gw.grad(graph), normal(2))[-1].tolist() == [8, 8]


@pytest.mark.parametrize("inside", ["branch", "scan"])
def test_the_backward_pass_sees_the_random_numbers_of_the_forward_pass(inside):
    def noisy(x):
        return [x * ops.cast(ops.rem(ops.entropy(), 1000), x.dtype)]

    def model(x):
        if inside == "branch":
            return ops.branch(ops.reduce(x, "sum") > 0, lambda: noisy(x), lambda: [x])
        return ops.scan(lambda _, s, rows: ([], noisy(rows[0])), 6, [], [x])[1]

    ones = np.ones(6, np.float32)
    assert_close(*gw.interpret(gw.grad(trace(model, ones)), ones))
