import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.errors import Origin
from graphweld.ir import current, verify
from graphweld.ir.types import F16, F32, I32
from graphweld.passes.mixed_precision import read_keep_list, to_half
from tests.graphs import all_samples, normal, sample_graph, shared, trace, writing

X, W = normal(2, 8), normal(8, 8) / 3


def half(graph, keep=()):
    converted = to_half(graph, keep)
    verify(converted)
    assert converted.inputs == graph.inputs
    return converted


def dtypes(graph, op):
    return [node.outputs[0].dtype for node in graph.body.walk() if node.op is op]


def test_an_input_is_cast_once_and_weights_are_stored_in_half():
    def model(x):
        return ops.tanh(ops.linear(ops.narrow(x, 0, 0, 1), ops.constant(W, name="w")) + ops.narrow(x, 0, 1, 1))

    graph = half(trace(model, X))
    assert dtypes(graph, ops.cast) == [F16] == [graph.weights["w"].dtype] == [graph.outputs["y0"].dtype]
    np.testing.assert_allclose(gw.interpret(graph, X)[0], np.tanh(X[:1] @ W.T + X[1:]), atol=3e-3)


def test_joined_inputs_are_cast_together():
    assert dtypes(half(trace(lambda *xs: ops.exp(ops.concat(xs, 0)), X, X, X)), ops.cast) == [F16]


@pytest.mark.parametrize("name", ["matmul", "aten::mm", "product"])
def test_nothing_is_rounded_on_its_way_to_a_kept_operation(name):
    def model(x):
        rows, columns = ops.reshape(x, (2, 1, 8)), ops.swap_axes(ops.constant(W, name="w"))
        with current().at(Origin(operation="aten::mm", name="product")):
            y = rows @ columns
        return y, ops.tanh(y), ops.exp(rows)

    graph = half(trace(model, X), [name])
    assert [type.dtype for type in graph.outputs.values()] == [F32, F16, F16]
    np.testing.assert_allclose(gw.interpret(graph, X)[0][:, 0], X @ W.T, atol=1e-6)


@pytest.mark.parametrize(
    ("keep", "casts", "tolerance"), [([], 1, 1e-2), (["matmul", "tanh"], 0, 1e-6), (["scan"], 0, 1e-6)]
)
def test_loops(keep, casts, tolerance):
    def model(x):
        w = ops.constant(W, name="w")
        return ops.scan(lambda _, h, rows: ([ops.tanh(h[0] @ w)], []), 2, [x])[0]

    graph = half(trace(model, X), keep)
    assert len(dtypes(graph, ops.cast)) == casts
    np.testing.assert_allclose(gw.interpret(graph, X)[0], np.tanh(np.tanh(X @ W) @ W), atol=tolerance)


def test_branches_and_open_loops():
    def model(x):
        (y,) = ops.branch(ops.reduce(x * x, "sum") > 0, lambda: [x + 1], lambda: [x])
        return ops.while_loop(lambda step, h: (step < 1, [h[0] * 2], []), ops.constant(True), [y])[0]

    graph = half(trace(model, X))
    assert dtypes(graph, ops.cast) == [F16] == dtypes(graph, ops.add)
    np.testing.assert_allclose(gw.interpret(graph, X)[0], (X + 1) * 4, atol=2e-2)


def test_a_written_input_stays_float32():
    x = X.copy()
    gw.interpret(half(writing(trace(lambda x: [-x, x * 2], X), "x0")), x)
    np.testing.assert_array_equal(x, (X.astype(F16) * 2).astype(F32))


def test_existing_casts_merge():
    graph = half(trace(lambda n, h: ops.cast(n, F32) * ops.cast(h, F32), X.astype(I32), X.astype(F16)))
    assert dtypes(graph, ops.cast) == [F16]


def test_constants_out_of_range_keep_their_operations_and_masks_saturate():
    graph = half(trace(lambda x: [x * 1e6, x * 1e-9, ops.select(x < 0, x, np.finfo(F32).min)], X))
    large, small, masked = gw.interpret(graph, X)
    np.testing.assert_allclose([large, small], [X * 1e6, X * 1e-9], rtol=1e-6)
    assert masked.min() == -65504
    assert "stay float32: mul" in graph.notes[-1]


def test_a_graph_in_mixed_precision_is_left_alone():
    graph = gw.load(shared("dumps/rnnt_decoder.txt"))
    again = half(graph)
    assert (again.missing, again.outputs, dtypes(again, ops.cast)) == (
        graph.missing,
        graph.outputs,
        dtypes(graph, ops.cast),
    )


@pytest.mark.parametrize(("op", "sample"), all_samples())
def test_every_operation_converts(op, sample):
    graph, _ = sample_graph(op, sample)
    assert [type.shape for type in half(graph).outputs.values()] == [type.shape for type in graph.outputs.values()]


def test_unknown_names_are_refused():
    with pytest.raises(gw.Error, match=r"(?s)'tanhh'.*\['tanh'\]"):
        to_half(trace(ops.tanh, X), ["tanhh"])


def test_keep_list(tmp_path):
    (tmp_path / "keep.txt").write_bytes(b"\xef\xbb\xbf# overflows\r\n softmax \r\n\r\nlayer 1\r\n")
    assert read_keep_list(tmp_path / "keep.txt") == ["softmax", "layer 1"]
    with pytest.raises(gw.Error, match="cannot read the list"):
        read_keep_list(tmp_path / "absent")
