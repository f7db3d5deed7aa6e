import numpy as np
import pytest

from graphweld import ops
from graphweld.interpreter import interpret
from graphweld.passes.pipeline import optimize
from tests.graphs import trace
from tests.passes.checking import counts, optimized

EDGES = np.array([0.0, -0.0, 1.5, -3, 1e-45, 1e-38, 3e38, np.inf, -np.inf, np.nan], np.float32)


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: 1 * x * 1 / 1, {}),
        (lambda x: -0.0 + x + -0.0 - 0, {}),
        (lambda x: x + 0, {"add": 1}),
        (lambda x: 0 - x, {"sub": 1}),
        (lambda x: 1 / x, {"div": 1}),
        (lambda x: x * 0, {"mul": 1}),
        (lambda x: x - x, {"sub": 1}),
        (lambda x: x / -8, {"mul": 1}),
        (lambda x: x / 3, {"div": 1}),
        (lambda x: x / 2.0**-140, {"div": 1}),
        (lambda x: x / 0, {"div": 1}),
        (lambda x: ops.neg(-x), {}),
        (lambda x: ops.pow(x, 1), {}),
        (lambda x: ops.pow(x, 2), {"mul": 1}),
        (lambda x: ops.pow(x, 3), {"mul": 2}),
        (lambda x: ops.pow(x, 0.5), {"pow": 1}),
        (lambda x: ops.pow(2, x), {"pow": 1}),
        (lambda x: ops.select(ops.constant(False), ops.exp(x), x), {}),
        (lambda x: ops.select(ops.constant(EDGES > 0), 1, x), {"select": 1}),
        (lambda x: ops.select(x > 0, x, x), {}),
        (lambda x: ops.bit_not(~(x > 0)) & True | False, {"less": 1}),
    ],
)
def test_float_identities_hold_at_the_edges(function, left):
    graph = trace(function, EDGES)
    assert counts(optimize(graph)) == left
    np.testing.assert_array_equal(interpret(optimize(graph), EDGES), interpret(graph, EDGES))


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: x * 0, {}),
        (lambda x: x / 2, {"div": 1}),
        (lambda x: x & 1, {"bit_and": 1}),
        (lambda x: ops.pow(x, -1), {"pow": 1}),
    ],
)
def test_integer_identities(function, left):
    assert counts(optimized(function, np.arange(-3, 4))) == left
