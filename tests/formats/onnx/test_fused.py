"""ONNX Runtime's fused and quantised operators, against its kernels."""

import numpy as np
import pytest

import graphweld as gw
from tests.formats.onnx.peer import assert_node_agrees, node_of, read
from tests.formats.onnx.test_operations import quantised, real, scale, whole


def stepped(size, zero, *shape):
    return [*([whole(*shape)] if shape else []), np.array(size, np.float32), np.array(zero, np.uint8)]


@pytest.mark.parametrize(("operation", "size"), [("QLinearAdd", 1), ("QLinearMul", 8)])
def test_ties_are_rounded_after_the_zero_point_is_added(operation, size):
    inputs = [*stepped(0.25, 3, 9, 40), *stepped(0.5, 100, 40), *stepped(size, 7)]
    assert_node_agrees(f"com.microsoft.{operation}", inputs)


def test_an_embedding_defaults_to_the_first_segment_and_counts_only_ones():
    ids, mask = whole(2, 3, high=5, dtype=np.int32), np.int32([[1, 2, 0], [1, 1, 1]])
    inputs = [ids, None, real(5, 8), real(6, 8), real(2, 8), real(8), real(8), mask]
    assert_node_agrees("com.microsoft.EmbedLayerNormalization", inputs, 3)


@pytest.mark.parametrize("operation", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_every_output_of_a_skip_norm(operation):
    assert_node_agrees(f"com.microsoft.{operation}", [real(2, 3, 8), real(3, 8), real(8), real(8)], 4, epsilon=0.1)


PACKED = {"K": 32, "N": 5, "block_size": 16, "bits": 2}


@pytest.mark.parametrize(
    ("operation", "inputs", "options", "problem"),
    [
        ("FusedMatMul", [real(3, 3), real(3)], {"transA": 1}, "transA with a vector"),
        ("QGemm", [*quantised(3, 5), *quantised(5, 4), None, scale()], {}, "y_zero_point"),
        ("MatMulIntegerToFloat", [whole(3, 5), whole(5, 4), scale(3, 1), scale(4), None, None, real(4)], {}, "a bias"),
        ("MatMulNBits", [real(3, 32), whole(5, 2, 4), scale(10), None, np.zeros(32, np.int32)], PACKED, "g_idx"),
    ],
)
def test_what_would_differ_is_refused(operation, inputs, options, problem):
    with pytest.raises(gw.Error, match=problem):
        read(node_of(f"com.microsoft.{operation}", inputs, **options)[0])
