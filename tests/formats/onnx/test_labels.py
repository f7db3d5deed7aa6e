"""The name of a size is only a label."""

import numpy as np
import onnx
import pytest

import graphweld as gw
from graphweld.ir import symbol
from tests.formats.onnx.peer import assert_agrees, model_of, peer, read
from tests.graphs import assert_close, normal

SHARED = """g (float[n, 4] x, float[n, 4] y) => (float[] joined, float[] scores) {
    joined = Concat<axis = 0>(x, y)
    keys = Transpose(y)
    scores = MatMul(x, keys)
}"""


def test_sizes_with_one_label_may_differ():
    model = model_of(SHARED)
    calls = [[normal(m, 4), normal(n, 4)] for m, n in [(3, 3), (2, 5), (7, 0)]]
    graph = assert_agrees(model, *calls)
    assert graph.inputs["x"].shape == graph.inputs["y"].shape == (symbol("n"), 4)
    assert_close(gw.interpret(graph, *calls[1])[1], peer(model)(*calls[1])[1], 1e-5)


def test_they_broadcast_and_are_refused_as_in_onnx_runtime():
    model = model_of(
        "g (float[n, 4] x, float[n, 4] y) => (float[] z) { p = MatMul(x, w) z = Add(p, y) }", w=normal(4, 4)
    )
    graph, calls = read(model), [[normal(1, 4), normal(3, 4)], [normal(3, 4), normal(1, 4)]]
    for call in calls:
        assert_close(gw.interpret(graph, *call)[0], peer(model)(*call)[0], 1e-5)
    with pytest.raises(gw.InputError, match="n = 2"):
        gw.interpret(graph, normal(2, 4), normal(3, 4))


def test_a_variable_axis_is_squeezed_only_when_it_is_one():
    model = model_of("g (float[m, n] x) => (float[] y) { y = Squeeze(x) }")
    assert_agrees(model, [normal(2, 3)], [normal(1, 3)])


def test_names_that_the_user_gives_are_promises():
    graph = read(model_of(SHARED), shapes={"x": ("k", 4), "y": ("k", 4)})
    with pytest.raises(gw.InputError, match="k = 2"):
        gw.interpret(graph, normal(2, 4), normal(3, 4))


def test_a_file_that_has_changed_is_not_read_for_other_sizes(tmp_path):
    onnx.save(model_of(SHARED), path := tmp_path / "m.onnx")
    graph, x, y = gw.load(path), normal(2, 4), normal(3, 4)
    np.testing.assert_array_equal(gw.interpret(graph, x, y)[0], np.concatenate([x, y]))
    onnx.save(model_of(SHARED.replace("(x, y)", "(y, x)")), path)
    with pytest.raises(gw.InputError, match="changed or gone"):
        gw.interpret(graph, x, y)


def test_a_computed_zero_in_a_reshape_is_the_operands_size():
    text = """<ir_version: 9, opset_import: ["" : 17]>
    m (float[a, b] x, float[c, d] like) => (float[?, ?] y) { shape = Shape(like) y = Reshape(x, shape) }"""
    model = gw.compile(gw.loads(onnx.parser.parse_model(text).SerializeToString()))
    for x, like, expected in [((2, 3), (3, 2), (3, 2)), ((3, 0), (0, 0), (3, 0)), ((3, 2), (0, 2), (3, 2))]:
        assert model(np.zeros(x, np.float32), np.zeros(like, np.float32))[0].shape == expected
