import re

import numpy as np
import pytest

from graphweld import ops
from graphweld.errors import InputError
from graphweld.interpreter import interpret
from graphweld.ir import TensorType, symbol, verify
from graphweld.ir.graph import STAND_INS
from graphweld.synthetic import stand_ins
from tests.graphs import trace


@pytest.fixture
def graph():
    def model(x):
        return x * ops.missing("scale", TensorType((2,))) + ops.constant([1, 2], "float32", name="bias")

    return trace(model, TensorType((symbol("n"), 2)))


def test_an_incomplete_graph_names_what_it_lacks(graph):
    assert (graph.missing, list(graph.weights)) == ({"scale": TensorType((2,))}, ["bias"])
    with pytest.raises(InputError, match=r"scale: float32\[2\]"):
        interpret(graph, [[1, 1]])


def test_bind_fills_and_replaces_constants_in_a_new_graph(graph):
    bound = graph.bind({"scale": np.array([3.0, 4.0]), "bias": [10, 20]})
    assert interpret(bound, [[1, 2]])[0].tolist() == [[13, 28]]
    assert graph.weights["bias"].tolist() == [1, 2] and not bound.missing


def test_binding_an_input_fixes_its_sizes_in_nested_regions_too():
    def model(x, y):
        return ops.scan(lambda _, h, rows: ([h[0] + y], []), x.shape[0], [x])[0]

    type = TensorType((symbol("n"),))
    bound = trace(model, type, type).bind({"x0": [1, 2, 3]})
    verify(bound)
    assert bound.inputs == {"x1": TensorType((3,))}
    assert interpret(bound, [1, 1, 2])[0].tolist() == [4, 5, 9]


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        ({"scael": [1, 2]}, r"no constant or input 'scael'[\s\S]*'scale'"),
        ({"scale": [1, 2, 3]}, r"'scale' is float32\[2\]"),
        ({"scale": [[1, 2]]}, r"'scale' is float32\[2\]"),
        ({"scale": ["a", "b"]}, "array of numbers"),
    ],
)
def test_bind_refuses_what_does_not_fit(graph, values, problem):
    with pytest.raises(InputError, match=problem):
        graph.bind(values)


@pytest.mark.parametrize("value", [0.5, 300])
def test_bind_never_changes_an_integer(value):
    with pytest.raises(InputError, match="is int8"):
        trace(lambda x: x, TensorType((), "int8")).bind({"x0": value})


@pytest.mark.parametrize(
    ("dtype", "value"), [("float16", 1e5), ("float16", -70000), ("float32", 1e39), ("bfloat16", 1e39)]
)
def test_bind_never_overflows_a_float(dtype, value):
    graph = trace(lambda x: x, TensorType((2,), dtype))
    with pytest.raises(InputError, match=re.escape(f"cannot hold the value {value}")):
        graph.bind({"x0": [1, value]})
    assert graph.bind({"x0": [-np.inf, 0.5]}).weights["x0"].tolist() == [-np.inf, 0.5]


def test_changing_an_array_after_binding_it_changes_no_graph(graph, tmp_path):
    scale, bias = np.array([3, 4], np.float32), np.memmap(tmp_path / "bias", np.float32, "w+", shape=2)
    bound = graph.bind({"scale": scale, "bias": bias})
    scale[:], bias[:] = 9, 9
    assert interpret(bound, [[1, 2]])[0].tolist() == [[3, 8]]


def test_the_note_of_stand_ins_lasts_until_real_weights_replace_them(graph):
    made_up = graph.bind(stand_ins(graph) | {"bias": [0, 0]})
    assert made_up.notes == made_up.bind({"bias": [1, 1]}).notes == (STAND_INS,)
    assert made_up.bind({"scale": [1, 1]}).notes == ()
