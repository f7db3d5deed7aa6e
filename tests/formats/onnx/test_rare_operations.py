"""Standard operators whose node cases show only a few of their forms."""

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import graphweld as gw
from graphweld.formats.onnx.operations.gguf import _FORMATS
from tests.formats.onnx.peer import assert_agrees, assert_node_agrees, model_of, node_of, peer, read
from tests.formats.onnx.test_operations import real, whole


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(
    ("shape", "shortest", "longest", "skip"), [((3, 40), 1, 3, 2), ((30,), 2, 2, 0), ((2, 2), 2, 3, 1)]
)
def test_tf_idf(mode, shape, shortest, longest, skip):
    pool = {"pool_int64s": [2, 0, 7, 1, 1, 0, 2, 1, 2, 0, 1, 2, 1, 1, 0], "ngram_counts": [0, 3, 9]}
    lengths = {"min_gram_length": shortest, "max_gram_length": longest, "max_skip_count": skip}
    columns = {"ngram_indexes": [3, 1, 0, 2, 7, 6, 4, 5], "weights": real(8).tolist()}
    assert_node_agrees(
        "TfIdfVectorizer", [whole(*shape, high=4, dtype=np.int32)], mode=mode, **pool, **lengths, **columns
    )


@pytest.mark.parametrize("format", _FORMATS)
def test_gguf_blocks(format):
    numbers, size, _ = _FORMATS[format]
    blocks = whole(4 * size) & 0xFB  # so that no scale is infinite
    model, arrays = node_of("DequantizePacked", [blocks], opset=29, format=format, shape=[2, 2 * numbers])
    (expected,) = ReferenceEvaluator(model).run(None, {"x0": blocks})
    np.testing.assert_array_equal(gw.interpret(read(model), *arrays)[0], expected)


@pytest.mark.parametrize("type", ["int4", "uint4", "float8_e4m3fn", "float8_e5m2"])
def test_activations_in_a_narrow_type(type):
    text = """g (float[4, 50] x) => (float[50, 4] y) {
        q = QuantizeLinear<axis = 0>(x, scale, zero)  t = Transpose(q)  y = DequantizeLinear(t, scale, zero) }"""
    zero = np.array([0, 1, 2, 3] if "int" in type else [0] * 4, getattr(ml_dtypes, type))
    model = model_of(text, 21, scale=np.float32([1e-5, 0.07, 0.3, 900]), zero=zero)
    ours, theirs = gw.compile(read(model), threads=1)(x := real(4, 50)), peer(model)(x)
    np.testing.assert_array_equal(ours[0], theirs[0])


def test_a_narrow_zero_point_of_the_wrong_type_is_refused():
    weights = {"x": np.ones(4, ml_dtypes.int4), "scale": np.float32(1), "zero": np.int8(1)}
    with pytest.raises(gw.GraphError, match="the zero point is int8, but its quantised tensor is int4"):
        read(model_of("g () => (float[4] y) { y = DequantizeLinear(x, scale, zero) }", 21, **weights))


def test_the_scan_of_opset_8():
    text = """g (int64[3] lengths, float[3, 2] first, float[3, 4, 2] a, float[3, 4, 2] b) => (last, rows) {
        last, rows = Scan<num_scan_inputs = 2, directions = [0, 1], body = step (float[2] s, float[2] x, float[2] y)
            => (float[2] next, float[2] row) { row = Mul(s, y)  next = Add(row, x) }>(lengths, first, a, b) }"""
    assert_agrees(model_of(text, 8), [np.int64([4, 1, 3]), real(3, 2), real(3, 4, 2), real(3, 4, 2)])
