from dataclasses import replace

import numpy as np
import pytest

from graphweld import ops
from graphweld.errors import InputError
from graphweld.interpreter import interpret
from graphweld.ir import TensorType
from graphweld.ir.types import F16, NARROW_FLOATS
from graphweld.passes.pipeline import lower, optimize
from tests.graphs import all_samples, assert_close, normal, sample_graph, trace
from tests.passes.checking import assert_equivalent, constants, counts, weight
from tests.random_graphs import random_graph

MAY_BE_NARROW = (ops.constant, ops.cast, ops.bitcast, ops.reshape, ops.transpose, ops.broadcast, ops.slice)


def assert_lowered(graph):
    for node in graph.body.walk():
        assert node.op is ops.block_matmul or not isinstance(node.op, ops.Composite)
        if any(value.dtype in NARROW_FLOATS for value in (*node.inputs, *node.outputs)):
            assert node.op in (*MAY_BE_NARROW, ops.gather, ops.concat, ops.pad)


def check_random_graph(seed, **options):
    graph, arrays = random_graph(seed, **options)
    precision = ("default", "strict")[seed % 2]
    before = [array.copy() for array in constants(graph)]
    assert_lowered(lowered := lower(graph, precision))
    for rewritten in (lowered, optimize(graph)):
        assert_equivalent(rewritten, graph, arrays, precision, 1e-4)
    assert all(map(np.array_equal, constants(graph), before))


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs(seed):
    check_random_graph(seed, **[{}, {"dtype": F16}, {"control": True}][seed % 3])


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(60, 1500))
def test_many_random_graphs(seed):
    check_random_graph(seed)


@pytest.mark.parametrize(("op", "sample"), all_samples())
def test_every_operation_lowers_with_constant_operands(op, sample):
    graph, arrays = sample_graph(op, sample)
    graph = graph.bind(dict(zip(graph.input_names[1:], arrays[1:])))
    assert_lowered(lowered := lower(graph))
    assert_equivalent(lowered, graph, arrays[:1])


@pytest.mark.parametrize(("precision", "expected"), [("default", [2050, 30000]), ("strict", [2048, np.inf])])
def test_the_precision_decides_where_to_round(precision, expected):
    def model(a, b):
        return [ops.scan(lambda _, h, rows: ([h[0] + 1], []), 2, [a])[0][0], b * 2 / 4]

    graph = lower(trace(model, np.float16(0), np.float16(0)), precision)
    assert list(interpret(graph, np.float16(2048), np.float16(60000))) == expected


def test_a_composite_rounds_once_when_strict():
    x = np.full(4, 60000, F16)
    assert interpret(lower(trace(lambda x: ops.mean(x), x), "strict"), x) == (60000,)


def test_an_unknown_precision_is_refused():
    with pytest.raises(InputError, match="default, strict"):
        lower(trace(lambda x: x, normal(1)), "fast")


def test_missing_constants_stay_bindable():
    def model(x):
        ops.missing("unused", TensorType((2,)))
        a, b = (ops.missing(name, TensorType((3, 3))) for name in "ab")
        return ops.scan(lambda _, h, rows: ([h[0] @ (a + b) * 1], []), 1, [x])[0]

    graph = optimize(trace(model, normal(2, 3)))
    assert list(graph.missing) == ["unused", "a", "b"]
    a, b, x = normal(3, 3), normal(3, 3, seed=1), normal(2, 3)
    assert_close(interpret(graph.bind({"unused": normal(2), "a": a, "b": b}), x)[0], x @ (a + b))


def test_written_inputs_and_notes_stay():
    graph = trace(lambda x: [x * 1, x + 1], normal(3, dtype=F16))
    graph = replace(graph, output_names=("y",), written=("x0",), notes=("assumed",))
    for rewritten in (optimize(graph), lower(graph)):
        x = np.zeros(3, F16)
        assert interpret(rewritten, x)[0].tolist() == [0, 0, 0]
        assert (x.tolist(), rewritten.notes) == ([1, 1, 1], ("assumed",))


def test_a_weight_keeps_its_name_only_if_no_use_of_it_was_folded():
    def model(x):
        kept, twin, half = (weight(3, 3, seed=name == "half", name=name) for name in ("kept", "twin", "half"))
        return ops.softmax(ops.linear(x, kept)) * twin + half * x + ops.exp(half)

    graph = optimize(trace(model, normal(3, 3)))
    assert list(graph.weights) == ["kept", "twin"]
    assert {"softmax", "linear"} <= counts(graph).keys()
