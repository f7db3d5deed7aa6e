"""A written model fails where its source does, and loses neither digits nor a NaN."""

import numpy as np
import pytest

from graphweld import ops
from tests.formats.writing.peers import DIALECTS, is_settled, run_outside
from tests.graphs import trace


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_check_is_kept(dialect, tmp_path):
    def root(x):
        ops.check(x >= 0, "x is negative")
        return ops.sqrt(x)

    x = np.float32([4, 9])
    assert run_outside(trace(root, x), dialect, [x], tmp_path)[0].tolist() == [2, 3]
    with pytest.raises(Exception, match=r"out of (data )?bounds"):
        run_outside(trace(root, x), dialect, [-x], tmp_path)


@pytest.mark.parametrize("kind", ["max", "min"])
def test_onnx_runtime_finds_nan(kind, tmp_path):
    x = np.float32([[1, np.nan, 3, 0], [np.inf, -np.inf, np.nan, np.nan], [1, 2, -3, 0]])
    graph = trace(lambda x: (ops.reduce(x, kind, 1), ops.arg_reduce(x, kind, 1)), x)
    values, places = run_outside(graph, "onnx", [x], tmp_path)
    np.testing.assert_array_equal(values, getattr(np, kind)(x, 1))
    np.testing.assert_array_equal(places, getattr(np, f"arg{kind}")(x, 1))
    assert is_settled(graph, "onnx", tmp_path)


def test_onnx_runtime_keeps_all_64_bits(tmp_path):
    bases, exponents = np.array([3, -7, 94906267, -1, 0, 5]), np.array([39, 21, 2, 1001, 64, -2])
    graph = trace(lambda a, b: (ops.pow(a, b), ops.reduce(ops.pow(a, b), "sum")), bases, exponents)
    powers, total = run_outside(graph, "onnx", [bases, exponents], tmp_path)
    expected = [3**39, (-7) ** 21, 94906267**2, -1, 0, 0]
    assert (powers.tolist(), total) == (expected, sum(expected))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_float16_average_does_not_overflow_inside(dialect, tmp_path):
    x = np.full((1, 1, 16, 16), 1000, np.float16)
    graph = trace(lambda x: ops.pool(x, "sum", (16, 16)) / 256, x)
    assert run_outside(graph, dialect, [x], tmp_path)[0].item() == 1000
    assert is_settled(graph, dialect, tmp_path)
