import numpy as np
import pytest

from graphweld import ops
from graphweld.errors import GraphError, InputError, Origin, UnsupportedError
from graphweld.interpreter import interpret
from graphweld.ir import Builder, TensorType, current, symbol
from tests.graphs import normal, trace

n, m = symbol("n"), symbol("m")


def test_broadcasting_and_numbers_become_explicit():
    graph = trace(lambda a, b: a * b + 1, TensorType((2, 1), "float16"), TensorType((3,), "float16"))
    assert [node.op.name for node in graph.body.nodes] == ["broadcast"] * 2 + ["mul", "constant", "broadcast", "add"]
    assert graph.outputs == {"y0": TensorType((2, 3), "float16")}


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda x: x + ops.swap_axes(x), "do not broadcast"),
        (lambda x: x @ x, "cannot multiply"),
        (lambda x: x + ops.cast(x, "int32"), "one dtype"),
        (lambda x: ops.reshape(x, (4, 2)), "cannot reshape"),
        (lambda x: ops.narrow(x, 1, 2, 2), "does not fit"),
        (lambda x: ops.reduce(x, "sum", 2), "out of range"),
        (lambda x: ops.cast(x, "int32") * 0.5, "not a value of int32"),
    ],
)
def test_a_misfit_is_refused_with_its_place(function, problem):
    def model(x):
        with current().at(Origin("model.txt", 7)):
            return function(x)

    with pytest.raises(GraphError, match=rf"model\.txt:7: .*{problem}"):
        trace(model, normal(2, 3))


def test_an_unknown_element_type_is_refused():
    with pytest.raises(UnsupportedError, match="complex64"):
        TensorType((2,), "complex64")


def test_an_undecided_fit_is_checked_on_each_run():
    graph = trace(lambda a, b: [a + b, a - b], TensorType((n,)), TensorType((m,)))
    conditions = [node.attrs["condition"] for node in graph.body.nodes if node.op is ops.require]
    assert (conditions.count(n - m), conditions.count(m - n)) == (1, 1)
    assert interpret(graph, [1, 2], [3, 5])[0].tolist() == [4, 7]
    with pytest.raises(InputError, match="n = 2, m = 3"):
        interpret(graph, normal(2), normal(3))


def test_a_nested_builder_captures_each_outer_value_once():
    with Builder() as outer:
        x = outer.parameter(TensorType((2,)))
        with Builder(outer) as inner:
            region = inner.finish([x * x, x])
    assert list(inner.captured) == [x] and region.params == (region.results[1],)


def test_a_value_of_another_graph_is_refused():
    stranger = trace(lambda x: x, normal(2)).body.params[0]
    with pytest.raises(GraphError, match="outside the region"):
        trace(lambda x: x + stranger, normal(2))


def test_new_symbols_avoid_those_of_the_inputs():
    graph = trace(lambda x, k: ops.iota(ops.define_size(k)), TensorType((symbol("n0"),)), np.asarray(1))
    assert graph.outputs["y0"].shape == (symbol("n1"),)
