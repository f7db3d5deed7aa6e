from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.ir import TensorType, dims
from graphweld.ir.graph import STAND_INS
from graphweld.passes.pipeline import lower
from tests.formats.onnx.peer import model_of, peer, read
from tests.graphs import assert_close, normal, trace

A, B, TABLE = normal(70, 96) / 8, normal(96, 50) / 10, normal(100, 70)
FILTERS, FACTORS = normal(24, 24, 3, 3) / 15, np.abs(normal(24)) + 0.5
ROWS = "m (float[n, 70] x) => (float[n, 50] y) { h = MatMul(x, a) r = Relu(h) y = MatMul(r, b) }"
WORDS = "m (int64[n] ids) => (float[n, 96] y) { e = Gather(table, ids) y = MatMul(e, a) }"
IMAGES = """m (float[1, 24, 8, 8] x) => (float[1, 24, 8, 8] y) {
    c = Conv<pads = [1, 1, 1, 1]>(x, f)  n = BatchNormalization(c, s, s, s, s)  r = Relu(n)
    d = Conv<pads = [1, 1, 1, 1], group = 2>(r, g)  y = Add(d, r) }"""
BRANCH = """m (float[n, 70] x) => (float[n, 96] y) { t = ReduceSum<keepdims = 0>(x) c = Equal(t, t)
    y = If(c) <then_branch = p () => (float[n, 96] u) { u = MatMul(x, a) },
               else_branch = q () => (float[n, 96] v) { w = MatMul(x, a) v = Neg(w) }> }"""
MODELS = {
    "rows": (model_of(ROWS, a=A, b=B), lambda seed: normal(5, 70, seed=seed)),
    "words": (model_of(WORDS, table=TABLE, a=A), lambda seed: np.arange(seed, 100, 7)),
    "branch": (model_of(BRANCH, a=A), lambda seed: normal(5, 70, seed=seed)),
    "images": (
        model_of(IMAGES, f=FILTERS, g=normal(24, 12, 5, 3)[:, :, :3] / 10, s=FACTORS),
        lambda seed: normal(1, 24, 8, 8, seed=seed),
    ),
}


def kernels(graph):
    heavy = (ops.matmul, ops.conv, ops.block_matmul, ops.reduce)
    nodes = (node for node in lower(graph).body.walk() if node.op in heavy)
    return Counter((node.op.name, str(node.attrs.get("accumulator", node.attrs.get("rounds", "")))) for node in nodes)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("dtype", "calibrated"), [("int8", False), ("int8", True), ("int4", False)])
def test_the_written_model_is_close_and_reads_back_into_the_same_kernels(name, dtype, calibrated, tmp_path):
    (model, draw), path = MODELS[name], tmp_path / "small.onnx"
    graph = gw.quantize(read(model), dtype, map(draw, range(1, 20)) if calibrated else None)
    gw.save(graph, path)
    onnx.checker.check_model(path, full_check=True)
    x, session = draw(0), onnxruntime.InferenceSession(path)
    (ours,), (exact,) = gw.compile(graph, threads=1)(x), peer(model)(x)
    assert_close(ours, exact, 0.2 if dtype == "int4" else 0.04)
    assert np.abs(ours - exact).max() > 1e-4
    assert_close(session.run(None, dict.fromkeys(graph.inputs, x))[0], ours, 0.01)
    assert kernels(gw.load(path)) == kernels(graph)
    assert ("matmul", "") not in kernels(graph)


@pytest.mark.parametrize(("dtype", "most"), [("int8", 0.26), ("int4", 0.16)])
def test_the_file_is_as_small_as_its_integers(dtype, most, tmp_path):
    weight = normal(512, 512)
    gw.save(gw.quantize(trace(lambda x: x @ ops.constant(weight), normal(2, 512)), dtype), tmp_path / "small.onnx")
    assert (tmp_path / "small.onnx").stat().st_size < most * weight.nbytes


def test_calibrated_convolutions_multiply_integers_and_lose_their_batch_norm():
    model, draw = MODELS["images"]
    graph = gw.quantize(read(model), samples=[{"x": draw(0)}])
    assert kernels(graph) == {("conv", "int32"): 2}
    assert all(node.op is not ops.batch_norm for node in graph.body.nodes)


def test_rows_of_any_magnitude_keep_their_precision_and_their_nans():
    x = normal(5, 70) * np.float32([[1e-12], [1], [1e12], [0], [1]])
    x[4, 3] = np.nan
    for row, expected in zip(gw.compile(gw.quantize(trace(lambda x: x @ ops.constant(A), x)))(x)[0], x @ A):
        assert_close(row, expected, 0.03)


def test_an_input_with_outliers_gets_no_fixed_scale():
    x = normal(400, 70)
    x[0, 0] = 1000
    graph = gw.quantize(read(model_of(ROWS, a=A, b=B)), samples=[x])
    assert_close(gw.interpret(graph, x[1:])[0], np.maximum(x[1:] @ A, 0) @ B, 0.03)


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_a_float16_linear_layer_keeps_its_types(dtype):
    weight, bias, x = (array.astype(np.float16) for array in (A.T, normal(96), normal(2, 3, 70)))
    type = TensorType((2, dims.symbol("n"), 70), x.dtype)
    graph = gw.quantize(trace(lambda x: ops.linear(x, ops.constant(weight), ops.constant(bias)), type), dtype)
    assert "1 of 1" in graph.notes[-1]
    assert_close(gw.compile(graph)(x)[0], x @ weight.T + bias, 0.1)


def test_a_tolerance_keeps_only_the_layer_that_hurts():
    fragile = normal(96, 96)
    fragile[0] = 1000  # it sets every column's scale, but meets only zeros
    first = A * (np.arange(96) > 0)
    text = "m (float[9, 70] x) => (float[9, 50] y) { h = MatMul(x, a) fragile = MatMul(h, f) y = MatMul(fragile, b) }"
    model, x = model_of(text, a=first, f=fragile, b=B), normal(9, 70)
    graph = gw.quantize(read(model), samples=[x], tolerance=0.05)
    assert graph.notes[-1].endswith("stay in floats: fragile")
    assert_close(gw.interpret(graph, x)[0], x @ first @ fragile @ B, 0.05)


@pytest.mark.parametrize("masked", [-1e4, -np.inf, np.nan])
def test_a_table_with_a_mask_stays_in_floats(masked):
    table = np.where(TABLE > 2, masked, TABLE)
    graph = gw.quantize(trace(lambda ids: ops.take(ops.constant(table), ids, 0), ids := np.arange(100)))
    np.testing.assert_array_equal(gw.interpret(graph, ids)[0], table)


def test_stand_ins_and_provenance_carry_over(tmp_path):
    graph = read(MODELS["rows"][0])
    assert gw.quantize(replace(graph, provenance="files")).may_be_stored
    assert not gw.quantize(graph.bind({"a": A})).may_be_stored
    made_up = gw.quantize(graph.bind({"a": A.view(gw.ir.graph.StandIn)}))
    assert STAND_INS in made_up.notes
    gw.save(made_up, tmp_path / "small.onnx")
    with pytest.warns(gw.StandInWarning):
        gw.load(tmp_path / "small.onnx")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"dtype": "int3"}, "cannot quantize"),
        ({"samples": []}, "no samples"),
        ({"samples": [normal(0, 70)]}, "sample 0 is empty"),
        ({"samples": [normal(1, 70), normal(1, 70) * np.inf]}, "'x' of sample 1 is not finite"),
        ({"samples": [np.full((1, 70), 3e38, np.float32)]}, "not finite"),
        ({"samples": [normal(1, 7)]}, "in sample 0"),
        ({"samples": "samples.npz"}, "the samples are a str"),
        ({"samples": [normal(1, 70)], "tolerance": "0.1"}, "the tolerance is '0.1'"),
        ({"tolerance": 0.1}, "needs samples"),
        ({"samples": [normal(1, 70)], "tolerance": np.nan}, "the tolerance is nan"),
    ],
)
def test_bad_input_is_refused(options, problem):
    with pytest.raises(gw.InputError, match=problem):
        gw.quantize(read(MODELS["rows"][0]), **options)


def test_a_sample_that_gives_the_layers_no_row_is_refused():
    graph = trace(lambda x, m: x @ ops.constant(normal(70, 70)) + m, TensorType((dims.symbol("b"), 70)), normal(70))
    assert "of 1 layers" in gw.quantize(graph, samples=[[normal(2, 70), normal(70)]]).notes[-2]
    with pytest.raises(gw.InputError, match="sample 0 is empty"):
        gw.quantize(graph, samples=[(normal(0, 70), normal(70))])
