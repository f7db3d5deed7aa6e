import functools
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphweld as gw
from graphweld import onnx_backend
from graphweld.formats.onnx.functions import walk
from tests.formats.onnx.peer import model_of

TYPES = {"BOOL", "FLOAT16", "FLOAT", "DOUBLE"} | {f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)}


@functools.cache
def node_cases():
    """ONNX's cases that use standard operators, no randomness and tensors of ordinary types."""
    from onnx.backend.test.loader import load_model_tests

    def counts(case):
        graph = case.model.graph
        types = {onnx.TensorProto.DataType.Name(it.type.tensor_type.elem_type) for it in (*graph.input, *graph.output)}
        is_random = re.search(r"bernoulli|training_dropout(?!_zero)", case.name)
        return types <= TYPES and not is_random and not any(node.domain for node in walk(graph.node))

    with warnings.catch_warnings(action="ignore"):
        return [case for case in load_model_tests(kind="node") if counts(case)]


def outcome(case):
    """Either "passed", "refused", "wrong", or "close" if it is within two roundings of the largest expected value."""
    result, prepared = "passed", onnx_backend.prepare(case.model, threads=1)
    for arrays in case.data_sets:
        inputs, outputs = (
            [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in side]
            for side in arrays
        )
        try:
            found = prepared.run(inputs)
        except gw.UnsupportedError:
            return "refused"
        for actual, expected in zip(found, outputs, strict=True):
            if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
                return "wrong"
            if not np.allclose(actual, expected, case.rtol, case.atol, equal_nan=True):
                if not np.abs(actual - expected).max() <= 2e-7 * np.abs(expected).max():
                    return "wrong"
                result = "close"
    return result


def test_a_sample_of_the_node_cases():
    outcomes = {case.name: outcome(case) for case in node_cases()[::5]}
    assert [name for name, result in outcomes.items() if result == "wrong"] == []
    assert list(outcomes.values()).count("passed") >= 0.9 * len(outcomes)


@pytest.mark.exhaustive
def test_every_node_case_and_the_published_count():
    outcomes = {case.name: outcome(case) for case in node_cases()}
    assert [name for name, result in outcomes.items() if result == "wrong"] == []
    passed = list(outcomes.values()).count("passed")
    assert passed >= 0.9 * len(outcomes)
    page = (Path(__file__).parent.parent / "docs" / "onnx.md").read_text()
    if f"onnx {onnx.__version__}" in page:
        assert f"{passed:,} of the {len(outcomes):,}" in page


def test_only_inputs_that_decide_a_shape_are_fixed():
    prepared = onnx_backend.prepare(
        model_of("g (float[6] x, int64[2] shape, float gain) => (float[] y) { a = Reshape(x, shape) y = Mul(a, gain) }")
    )
    x = np.arange(6, dtype=np.float32)
    for shape, gain in (([2, 3], 2), ([2, 3], 3), ([6, 1], 4)):
        np.testing.assert_array_equal(
            prepared.run([x, np.array(shape), np.float32(gain)])["y"], x.reshape(shape) * gain
        )
    assert prepared.fixed == {"shape"}


def test_run_node():
    (y,) = onnx_backend.run_node(onnx.helper.make_node("Sub", ["a", "b"], ["y"]), [np.int32([5, 1]), np.int32([2])])
    assert y.tolist() == [3, -1]


def test_bad_calls_are_refused():
    model = model_of("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    with pytest.raises(gw.UnsupportedError, match="CUDA"):
        onnx_backend.prepare(model, "CUDA")
    with pytest.raises(gw.InputError, match="takes x"):
        onnx_backend.prepare(model).run([])
