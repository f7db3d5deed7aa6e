"""Values at which implementations tend to differ, with answers from arithmetic."""

import numpy as np
import pytest

from graphweld import ops
from graphweld.errors import RunError
from graphweld.interpreter import interpret
from graphweld.ir import TensorType, symbol
from graphweld.ir.types import F32, I8, I32
from tests.graphs import trace

nan, inf = np.nan, np.inf


def floats(*values):
    return np.array(values, F32)


@pytest.mark.parametrize(
    ("function", "arrays", "expected"),
    [
        (lambda a, b: ops.maximum(a, b) + 1, [floats(nan, 1, 3), floats(2, nan, 5)], [nan, nan, 6]),
        (ops.tanh, [floats(0.5, 45, 100, -100)], [0.462117, 1, 1, -1]),
        (ops.sigmoid, [floats(-200, 200, -inf, nan)], [0, 1, 0, nan]),
        (ops.mean, [np.broadcast_to(np.float32(0.1), 2**22)], 0.1),
        (lambda x: ops.layer_norm(x, axes=(0,)), [floats(30000, 30001, 30002)], [-1.224736, 0, 1.224736]),
        (ops.softmax, [floats(1000, 1000, -inf)], [0.5, 0.5, 0]),
        (ops.round, [floats(0.5, 1.5, -2.5)], [0, 2, -2]),
        (lambda x: ops.cast(x, I32), [floats(nan, 3e9, -inf, -1.9)], [0, 2**31 - 1, -(2**31), -1]),
        (lambda x: ops.cast(x, I8), [floats(200, -1.9)], [-56, -1]),
        (ops.div, [np.array([7, -7, 7]), np.array([2, 2, -2])], [3, -3, -3]),
        (ops.rem, [np.array([7, -7, 7]), np.array([2, 2, -2])], [1, -1, 1]),
        (ops.pow, [np.array([2, -1, 1, 0]), np.array([-1, -3, -2, 0])], [0, -1, 1, 1]),
        (lambda x: ops.arg_reduce(x, "min", 0), [floats(1, nan, 0, nan)], 1),
        (lambda x: ops.top_k(x, 4)[1], [floats(1, inf, 1, nan, 0)], [3, 1, 0, 2]),
        (lambda x: ops.reduce(x, "max"), [floats()], -inf),
        (lambda x: ops.pool(x, "max", (2,), (2,), ((1, 1),)), [floats(-1, -2)], [-1, -2]),
    ],
)
def test_edge(function, arrays, expected):
    np.testing.assert_allclose(interpret(trace(function, *arrays), *arrays)[0], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda k: k / (k - 3), "division by zero"),
        (lambda k: ops.rem(k, 0), "division by zero"),
        (lambda k: ops.gather(ops.iota(3), [k]), "3 on an axis of size 3"),
        (lambda k: ops.scatter(ops.iota(3), [-k], k), "-3 on an axis of size 3"),
    ],
)
def test_failures(function, problem):
    with pytest.raises(RunError, match=problem):
        interpret(trace(function, np.asarray(3)), 3)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slice_range_is_pythons(step):
    bounds = [(a, b) for a in (None, -9, -2, 0, 3, 9) for b in (None, -9, -2, 0, 3, 9)]
    for type in (floats(*range(5)), TensorType((symbol("n"),))):
        graph = trace(lambda x: [ops.slice_range(x, 0, a, b, step) for a, b in bounds], type)
        for size in range(6) if not isinstance(type, np.ndarray) else [5]:
            x = list(range(size))
            assert [y.tolist() for y in interpret(graph, x)] == [x[a:b:step] for a, b in bounds]
