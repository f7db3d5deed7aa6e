import pytest

import graphweld as gw
from graphweld import ops
from tests.graphs import assert_close, normal, trace


@pytest.mark.parametrize("kind", ["sum", "max"])
def test_a_vast_window_costs_only_what_it_covers(kind):
    x, size = normal(2, 3, 7, 5), 10**6
    graph = trace(lambda x: ops.pool(x, kind, (size, size), (size, size), ((0, size - 7), (1, size - 6))), x)
    assert_close(gw.interpret(graph, x)[0], getattr(x, kind)((2, 3), keepdims=True))
