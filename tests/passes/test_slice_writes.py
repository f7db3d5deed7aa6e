import numpy as np
import pytest

from graphweld import ops
from graphweld.interpreter import interpret
from tests.graphs import normal
from tests.passes.checking import counts, optimized


def with_column(x, at, column):
    before, _, after = ops.split(x, 1, [at, 1, x.shape[1] - at - 1])
    return ops.concat([piece for piece in (before, column, after) if piece.shape[1]], 1)


@pytest.mark.parametrize(("places", "scatters"), [((0, 5), 0), ((0, 7, 3, 3, 1, 6), 6)])
def test_only_a_long_chain_becomes_scatters(places, scatters):
    def function(x):
        for at in places:
            x = with_column(x, at, -ops.narrow(x, 1, (at - 1) % 8, 1))
        return x

    x = normal(3, 8)
    graph, expected = optimized(function, x), x.copy()
    for at in places:
        expected[:, at] = -expected[:, at - 1]
    assert counts(graph).get("scatter", 0) == scatters
    np.testing.assert_array_equal(interpret(graph, x)[0], expected)


def test_a_shift_is_no_write():
    def function(x):
        for _ in range(6):
            x = ops.concat([ops.narrow(x, 0, 1, 7), -ops.narrow(x, 0, 0, 1)], 0)
        return x

    assert "scatter" not in counts(optimized(function, normal(8, 3)))
