"""Standard operators whose node cases show only a few of their forms."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import graphweld as gw
from graphweld.formats.onnx.operations.gguf import _FORMATS
from tests.formats.onnx.peer import assert_node_agrees, node_of, read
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
