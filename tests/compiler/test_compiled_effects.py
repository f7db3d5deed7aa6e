"""Calls that fail, and calls that write to their inputs."""

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.ir import TensorType, symbol
from tests.fences import assert_results, compiled, fenced
from tests.graphs import normal, trace, writing
from tests.native import every_target

INDEXED = {
    "gather": (lambda x, at: ops.take(x, at, 0), lambda x, at: x[at]),
    "gather in a sum": (lambda x, at: ops.reduce(ops.take(x, at, 0), "sum", 0), lambda x, at: x[at].sum(0, float)),
    "scatter": (
        lambda x, at: ops.scatter(x, [at], ops.scalar(1, x.dtype), "sum"),
        lambda x, at: x + np.bincount(at, minlength=len(x))[:, None],
    ),
    "gather in a loop": (
        lambda x, at: ops.scan(lambda _, __, row: ([], [ops.take(x, row[0], 0)]), at.shape[0], [], [at])[1],
        lambda x, at: x[at],
    ),
}


@every_target
@pytest.mark.parametrize("name", INDEXED)
def test_an_index_out_of_range_is_an_error_and_the_next_call_works(name, target):
    (function, reference), x, good = INDEXED[name], normal(50, 19), np.arange(5003) % 50
    model = compiled(function, x, good, target=target)
    for place, index in [(0, 50), (5002, -51), (2500, 2**32), (17, -(2**63))]:
        bad = good.copy()
        bad[place] = index
        with pytest.raises(gw.RunError, match="out of range"):
            model(x, bad)
    assert_results(model(x, good), reference(x, good))


@pytest.mark.parametrize("name", ["gather", "scatter"])
def test_every_index_misses_an_empty_axis(name):
    model = compiled(INDEXED[name][0], TensorType((symbol("n"), 3)), np.array([0]))
    with pytest.raises(gw.Error, match="out of range"):
        model(normal(0, 3), [0])


@every_target
def test_integer_division_fails_for_zero_alone(target):
    a, b = np.array([7, -7, -(2**63)] * 7), np.array([2, 2, -1] * 7)
    model = compiled(ops.div, a, b, target=target)
    assert_results(model(a, b), [3, -3, -(2**63)] * 7)
    b[-1] = 0
    with pytest.raises(gw.RunError, match="division by zero"):
        model(a, b)


def test_nothing_divided_by_zero_is_no_error():
    model = compiled(ops.div, TensorType((symbol("n"),), np.int64), np.array(0))
    assert_results(model(np.zeros(0, np.int64), 0), [])


@pytest.mark.parametrize(("bound", "counts"), [(9, [-1, 10]), (None, [-1, 2**61, 2**63 - 1])])
def test_a_size_from_data_that_cannot_be_is_an_error(bound, counts):
    model = compiled(lambda count: ops.iota(ops.define_size(count, bound)), np.array(0))
    for count in counts:
        with pytest.raises(gw.Error):
            model(count)
    assert_results(model(9), np.arange(9))


UPDATES = {
    "pointwise": (lambda a, b: (a + b, a * b), lambda a, b: (a + b, a * b)),
    "swap": (lambda a, b: (b, a), lambda a, b: (b, a)),
    "transposed": (lambda a, b: (ops.swap_axes(a) + 1, ops.swap_axes(b) + a), lambda a, b: (a.T + 1, b.T + a)),
    "flipped": (lambda a, b: (ops.flip(a, 0), b - ops.flip(a, 1)), lambda a, b: (a[::-1], b - a[:, ::-1])),
    "first row": (lambda a, b: (a - ops.narrow(a, 0, 0, 1), b), lambda a, b: (a - a[:1], b)),
    "products": (lambda a, b: (a + a @ b, b - b @ b), lambda a, b: (a + a @ b, b - b @ b)),
    "epilogue": (lambda a, b: (a + b @ b, b), lambda a, b: (a + b @ b, b)),
}


@pytest.mark.parametrize("name", UPDATES)
def test_written_inputs_are_computed_from_the_old_values(name):
    function, reference = UPDATES[name]
    a, b = fenced(normal(203, 203)), fenced(normal(203, 203, seed=1))
    old = a.astype(float), b.astype(float)
    graph = writing(trace(lambda a, b: (a, *function(a, b)), a, b), "x0", "x1")
    assert_results([*gw.compile(graph)(a, b), a, b], old[0], *reference(*old))


def test_a_call_that_fails_late_writes_nothing():
    def function(x, at):
        new = x + 1
        return ops.take(new, at, 0), new

    x = np.zeros(100, np.float32)
    model = gw.compile(writing(trace(function, x, np.array(0)), "x0"))
    with pytest.raises(gw.RunError, match="out of range"):
        model(x, np.array(100))
    assert not x.any()


def test_a_call_that_starts_again_with_more_room_writes_once():
    def function(x, count):
        return ops.iota(ops.define_size(count)), x + 1

    x, count = np.zeros(100, np.float32), np.array(100_000)
    assert_results([*gw.compile(writing(trace(function, x, count), "x0"))(x, count), x], np.arange(count), np.ones(100))


@pytest.mark.parametrize("update", [lambda x, y: x + y, lambda x, y: x + 1])
def test_a_chain_that_fails_leaves_the_input_alone(update):
    x, table, rows, weight = normal(4096, 64), normal(9, 64), np.arange(4096) % 9, normal(64, 64) / 8
    rows[-1] = 99

    def layers(x, table, rows):
        y = ops.tanh(x @ ops.constant(weight) + ops.take(table, rows, 0)) @ ops.constant(weight)
        return y, update(x, y)

    with pytest.raises(gw.RunError, match="out of range"):
        gw.compile(writing(trace(layers, x, table, rows), "x0"))(x, table, rows)
    np.testing.assert_array_equal(x, normal(4096, 64))
