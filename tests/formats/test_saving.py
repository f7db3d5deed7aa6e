import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.formats.onnx import writer
from graphweld.formats.writing.files import write_all
from graphweld.ir import TensorType
from tests.formats.writing.peers import run_outside
from tests.graphs import assert_close, normal, trace

X, W = normal(2, 30), normal(30, 40)


def dense():
    return trace(lambda x: ops.tanh(x @ ops.constant(W, name="layer.0.weight")), X)


@pytest.mark.parametrize("dialect", ["torchscript", "fx"])
def test_a_text_takes_the_weights_of_the_graph_that_it_came_from(dialect):
    def function(x):
        ops.constant(7, name="unused")
        return x @ ops.constant(W, name="layer.0.weight") + ops.constant(normal(2, 40))

    graph = trace(function, X)
    again = gw.loads(gw.dumps(graph, dialect), weights=graph.weights)
    assert_close(gw.interpret(again, X)[0], X @ W + normal(2, 40))


@pytest.mark.parametrize("dialect", ["torchscript", "fx"])
def test_given_weights_come_before_those_beside_the_text(dialect, tmp_path):
    gw.save(dense(), tmp_path / "model.txt", dialect)
    graph = gw.load(tmp_path / "model.txt", weights={"layer.0.weight": -W})
    assert_close(gw.interpret(graph, X)[0], np.tanh(X @ -W))


def test_an_earlier_models_weights_do_not_outlive_it(tmp_path):
    gw.save(dense(), tmp_path / "model.fx")
    gw.save(trace(lambda x: x @ ops.missing("layer.0.weight", TensorType(W.shape)), X), tmp_path / "model.fx")
    assert list(gw.load(tmp_path / "model.fx").missing) == ["layer.0.weight"]


def test_large_onnx_weights_are_external(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MOST_EMBEDDED", 100)
    assert_close(*run_outside(dense(), "onnx", [X], tmp_path), np.tanh(X @ W))
    assert (tmp_path / "model.data").read_bytes() == W.tobytes()
    assert (tmp_path / "model").stat().st_size < 500
    assert_close(gw.load(tmp_path / "model").weights["layer.0.weight"], W)


def test_no_file_is_replaced_unless_all_are_written(tmp_path):
    def failing():
        yield b"half"
        raise OSError("disk full")

    first, second = tmp_path / "first", tmp_path / "second"
    second.write_bytes(b"old")
    for files in ({first: failing(), second: b"new"}, {second: b"new", first: failing()}):
        with pytest.raises(gw.InputError, match="disk full"):
            write_all(files)
        assert (list(tmp_path.iterdir()), second.read_bytes()) == ([second], b"old")


@pytest.mark.parametrize(
    ("action", "problem"),
    [
        (lambda: gw.dumps(dense(), "onnx"), "onnx is not text"),
        (lambda: gw.dumps(dense(), "caffe"), "no writer for 'caffe'"),
        (lambda: gw.dumps("model.txt", "fx"), "only a graph"),
        (lambda: gw.save(dense(), "model.txt"), "does not say which dialect"),
        (lambda: gw.save(dense(), None, "fx"), "not the path"),
        (lambda: gw.save(trace(lambda: ops.missing("w", TensorType([2]))), "model.onnx"), "values of w"),
    ],
)
def test_refusals(action, problem, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gw.InputError, match=problem):
        action()
    assert not list(tmp_path.iterdir())
