"""Control flow, variable sizes, writes, gradients and awkward names, through each writer."""

import dataclasses

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.formats import common
from graphweld.ir import TensorType, symbol
from graphweld.passes.mixed_precision import to_half
from graphweld.training.building import Group, step_graph
from tests.formats.writing.peers import DIALECTS, is_settled, run_outside, trip
from tests.graphs import assert_close, normal, trace, writing

N, M = symbol("n"), symbol("m")


def branch(x):
    return ops.branch(ops.reduce(x, "sum") > 0, lambda: [ops.tanh(x), x], lambda: [x * 2, -x])


def scan(x, reverse=False):
    def step(at, carried, rows):
        state = ops.tanh(carried[0] + rows[0]) + ops.cast(at, x.dtype)
        return [state], [state * 2]

    final, stacks = ops.scan(step, x.shape[0], [ops.full(x.shape[1:], 0.5, x.dtype)], [x], reverse)
    return *final, *stacks


def captured(x):
    rates = ops.constant([0.1, 0.2, 0.3], x.dtype)
    (total,), _ = ops.scan(lambda _, h, rows: ([h[0] * ops.exp(rates) + rows[0]], []), 5, [rates * 2], [x])
    return ops.branch(ops.reduce(x, "sum") > 0, lambda: [total * ops.sqrt(rates)], lambda: [total + rates])


def doubling(x):
    def step(_, carried):
        return ops.reduce(ops.abs(carried[0]), "sum") < 100, [carried[0] * 2], [carried[0] + x]

    final, stacks = ops.while_loop(step, ops.constant(True), [x])
    return *final, ops.reshape(stacks[0], [-1])


def positives(x):
    places, count = ops.compact(x > 0)
    return ops.gather(x, [ops.narrow(places, 0, 0, ops.define_size(count, x.shape[0]))])


def sizes(x):
    rows, columns = x.shape
    half = ops.slice_range(ops.flip(x, 1), 0, 1, None, 2)
    return ops.reshape(x, [rows * columns]) / (rows + 1), ops.pad(half, [(columns, 1), (0, 0)]), ops.iota(rows // 2)


def network(x):
    weight, scale = ops.constant(normal(4, 3, 3, 3), name="conv.0.weight"), ops.constant(normal(5, 4), name="head")
    features = ops.pool(ops.relu(ops.conv(x, weight, pads=[(1, 1)] * 2)), "max", (2, 2), (2, 2))
    return ops.log_softmax(ops.linear(ops.mean(features, axes=(2, 3)), scale))


def masked(x):
    table = ops.constant(normal(40, 3))
    return ops.softmax(ops.select(x > 1, -np.inf, x)), x @ ops.swap_axes(table), ops.constant([np.nan, np.inf, 1e-7])


PROGRAMS = {
    "branch taken": (branch, (4,), np.abs(normal(4))),
    "branch not taken": (branch, (N,), -np.abs(normal(4))),
    "scan": (scan, (5, 3), normal(5, 3)),
    "reverse scan": (lambda x: scan(x, reverse=True), (4, N), normal(4, 3)),
    "variable scan": (scan, (N, 3), normal(5, 3)),
    "captured constants": (captured, (5, 3), normal(5, 3)),
    "while": (doubling, (3,), normal(3)),
    "size from data": (positives, (9,), normal(9)),
    "sizes": (sizes, (N, M), normal(7, 3)),
    "even size": (lambda x: ops.reshape(x, (N, 2)), (2 * N,), normal(6)),
    "network": (network, (N, 3, 6, 6), normal(2, 3, 6, 6)),
    "constants": (masked, (2, 3), normal(2, 3)),
    "repeated outputs": (lambda x: [x, y := -x, y], (3,), normal(3)),
}
REFUSED = {("variable scan", "fx"): "scan", ("while", "fx"): "while_loop"}
# Their readers restate a size that comes from data, or that is declared as an expression.
RESTATED = ("while", "size from data", "even size")


def check(graph, dialect, arrays, folder):
    """The framework and our own reader both get the interpreter's results."""
    updated = [x.copy() for x in arrays]
    expected = [*gw.interpret(graph, *updated), *(updated[graph.input_names.index(name)] for name in graph.written)]
    for actual, wanted in zip(run_outside(graph, dialect, arrays, folder), expected, strict=True):
        assert_close(actual, wanted, 1e-4)
    once, _ = trip(graph, dialect, folder / "first")
    for actual, wanted in zip(gw.interpret(once, *(x.copy() for x in arrays)), expected):
        assert_close(actual, wanted, 1e-4)
    return once


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name, dialect, tmp_path):
    function, shape, x = PROGRAMS[name]
    graph = trace(function, TensorType(shape))
    if operation := REFUSED.get((name, dialect)):
        with pytest.raises(gw.UnsupportedError, match=f"{dialect} cannot express {operation}"):
            gw.save(graph, tmp_path / "model", dialect)
        assert not list(tmp_path.iterdir())
    else:
        once = check(graph, dialect, [x], tmp_path)
        assert (list(once.inputs), list(once.outputs)) == (list(graph.inputs), list(graph.outputs))
        assert graph.weights.keys() <= once.weights.keys()
        assert name in RESTATED or is_settled(graph, dialect, tmp_path)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_scalar_or_integer_weight_stays_a_weight(dialect, tmp_path):
    def function(x):
        return x * ops.exp(ops.constant(0.5, x.dtype, name="scale")) + ops.cast(ops.constant([1, 2], name="n"), x.dtype)

    graph = trace(function, normal(2))
    assert check(graph, dialect, [normal(2)], tmp_path).weights.keys() == {"scale", "n"}
    assert is_settled(graph, dialect, tmp_path)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_layer_norm_in_half_gains_no_casts(dialect, tmp_path):
    def function(x):
        return ops.layer_norm(x, *(ops.constant(normal(8), name=name) for name in "ab"), axes=(-1,))

    assert is_settled(to_half(trace(function, normal(2, 8))), dialect, tmp_path)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_inputs_that_swap_are_read_before_either_is_written(dialect, tmp_path):
    graph = writing(trace(lambda a, b: [ops.flip(a, 0), a, b, a], normal(3), normal(3)), "x0", "x1")
    check(graph, dialect, [normal(3), normal(3, seed=1)], tmp_path)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("name", ["network", "scan", "branch taken"])
def test_gradients(name, dialect, tmp_path):
    function, shape, x = PROGRAMS[name]
    graph = trace(function, TensorType(shape))
    check(gw.grad(graph, ["x0", *graph.weights]), dialect, [x], tmp_path)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_training_step(dialect, tmp_path):
    def loss(x, weight):
        return ops.mean(ops.softmax(ops.gelu(x @ weight)) * x)

    graph = step_graph(trace(loss, normal(5, 3), normal(3, 3)), [Group(gw.AdamW(), ["x1"])])
    rng = np.random.default_rng(0)
    arrays = [np.asarray(rng.uniform(0.1, 0.9, type.shape), type.dtype) for type in graph.inputs.values()]
    assert "x1" in graph.written
    check(graph, dialect, arrays, tmp_path)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_random_bits_are_fresh_and_uniform(dialect, tmp_path):
    graph = trace(lambda: common.uniform([4000], np.dtype("float32")))
    (drawn,) = run_outside(graph, dialect, [], tmp_path)
    assert np.histogram(drawn, 4, (0, 1))[0].min() > 800
    assert not np.array_equal(drawn, *gw.interpret(trip(graph, dialect, tmp_path / "trip")[0]))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_no_weight_takes_a_name_that_is_in_use(dialect, tmp_path):
    names = ["__metadata__", "__class__", "forward", "a.b", "a"]
    graph = trace(lambda x: [x * ops.constant(normal(2, seed=at), name=n) for at, n in enumerate(names)], normal(2))
    assert len(check(graph, dialect, [normal(2)], tmp_path).weights) == len(names)


NAMES = ['a"b', "a'b", "line\nbreak", "größe", "if", "", "0.weight", "v0", "x): import os #", "a_b", "7", "self"]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_any_text_is_safe_as_a_name(dialect, tmp_path):
    def function(*xs):
        return [x + ops.constant(normal(2, seed=at), name=f"{NAMES[at]}.") for at, x in enumerate(xs)]

    arrays = [normal(2, seed=at) for at in range(len(NAMES))]
    graph = trace(function, *(TensorType([symbol('size "\n')]) for _ in arrays))
    graph = dataclasses.replace(graph, input_names=tuple(NAMES), output_names=tuple(reversed(NAMES)))
    once = check(graph, dialect, arrays, tmp_path)
    assert {"v0", "a_b"} <= once.inputs.keys()
    assert dialect != "onnx" or set(NAMES) - {""} <= once.inputs.keys()
