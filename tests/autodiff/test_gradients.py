"""`grad` and `vjp` as a user meets them. The expected values are worked out by arithmetic."""

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.ir import TensorType
from tests.graphs import assert_close, normal, trace, writing


def gradients(function, *values, **options):
    arrays = [np.array(value, np.float32) for value in values]
    graph = trace(function, *arrays)
    return [g.tolist() for g in gw.compile(gw.grad(graph, **options), threads=1)(*arrays)[len(graph.outputs) :]]


def test_a_broadcast_operand_sums_its_gradient():
    assert gradients(ops.sub, normal(2, 3), normal(3), wrt="x1") == [[-2, -2, -2]]


def test_uneven_chunks_to_the_second_order():
    def chunks(x):
        p, q, r, s = ops.split(x, 0, [2, 2, 2, 1])
        return ops.reduce(p * q + r * s, "sum")

    x = np.arange(1, 8, dtype=np.float32)
    twice = gw.grad(gw.grad(trace(chunks, x), ["x0"]), ["x0"], output="grad_x0")
    _, first, second = gw.compile(twice, threads=1)(x)
    assert list(twice.outputs) == ["y0", "grad_x0", "grad_x0_1"]
    assert (first.tolist(), second.tolist()) == ([3, 4, 1, 2, 7, 7, 11], [1, 1, 1, 1, 1, 1, 2])


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (ops.relu, [-1, 0, 2], [0, 0, 1]),
        (ops.abs, [-1, 0, 2], [-1, 0, 1]),
        (lambda x: ops.maximum(x, 1), [0, 1, 2], [0, 0.5, 1]),
        (lambda x: ops.reduce(x, "max"), [3, 1, 3], [0.5, 0, 0.5]),
        (lambda x: ops.reduce(x, "prod"), [2, 0, 3], [0, 6, 0]),
        (lambda x: ops.cumulate(x, "prod", 0), [2, 0, 3], [1, 8, 0]),
        (lambda x: ops.pow(x, 0), [0, 2], [0, 0]),
        (lambda x: ops.pow(0, x), [1, 2], [0, 0]),
        (lambda x: ops.pool(x, "max", (2, 2), (2, 2)), [[0, 5], [5, 5]], [[0, 1], [0, 0]]),
        (lambda x: ops.scatter(ops.full([1], 2, x.dtype), [ops.constant([0, 0])], x, "prod"), [0, 3], [6, 0]),
        (lambda x: ops.log_softmax(x), [1e4, -1e4], [-1, 1]),
        (lambda x: x * ops.stop_gradient(x), [2, 3], [2, 3]),
        (lambda x: ops.round_blocks(x, size=16), [2, 3], [1, 1]),
        (lambda x: ops.cast(ops.cast(x, int), x.dtype), [2, 3], [0, 0]),
    ],
)
def test_kinks_ties_and_zeros(function, x, expected):
    assert gradients(function, x) == [expected]


def layer(x):
    bias, weight = ops.missing("bias", TensorType([2])), ops.constant(normal(3, 2), name="weight")
    return x @ weight + bias * ops.missing("scale", TensorType([])), ops.arg_reduce(x, "max", 1)


def test_weights_and_missing_constants_stay_what_they_were():
    x = normal(4, 3)
    derived = gw.grad(trace(layer, x), ["scale", "weight"])
    assert (list(derived.inputs), list(derived.missing), list(derived.weights)) == (
        ["x0"],
        ["bias", "scale"],
        ["weight"],
    )
    *_, by_scale, by_weight = gw.interpret(derived.bind({"bias": [1.0, 2.0], "scale": 5.0}), x)
    assert by_scale == 12
    assert_close(by_weight, x.T @ np.ones((4, 2), np.float32))


def test_vjp_takes_a_cotangent_for_each_float_output():
    x, g = normal(4, 3), normal(4, 2)
    derived = gw.vjp(trace(layer, x).bind({"bias": [1.0, 2.0], "scale": 5.0}))
    assert list(derived.inputs) == ["x0", "cotangent_y0"]
    assert_close(gw.interpret(derived, x, g)[-1], g @ normal(3, 2).T)


def test_a_written_input_is_still_written_and_its_old_value_is_differentiated():
    x = np.array([1, 2], np.float32)
    _, gradient = gw.compile(gw.grad(writing(trace(lambda x: (x * x, x + 5), x), "x0")), threads=1)(x)
    assert (gradient.tolist(), x.tolist()) == ([2, 4], [6, 7])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wrt": ["wieght"]}, r"no input or weight 'wieght'\n.*'weight'"),
        ({"wrt": ["x1"]}, "'x1' is int64.*no gradient"),
        ({"wrt": []}, "nothing to differentiate"),
        ({"output": 1}, "'y1' is int64.*no gradient"),
        ({"output": 2}, "no output 2"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(gw.InputError, match=message):
        gw.grad(trace(lambda x, _: layer(x), normal(4, 3), np.arange(2)), **options)
