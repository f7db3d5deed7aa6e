import numpy as np
import pytest

from graphweld import ops
from graphweld.interpreter import interpret
from graphweld.passes.pipeline import lower
from tests.graphs import normal, trace
from tests.passes.checking import counts, optimized, weight


@pytest.mark.parametrize(
    ("pads", "fill", "stays"),
    [
        ([(0, 0), (0, 0), (1, 2), (0, 3)], 0, False),
        ([(0, 0), (0, 0), (1, 2), (0, 3)], 1, True),
        ([(0, 0), (1, 0), (1, 1), (1, 1)], 0, True),
    ],
)
def test_only_spatial_zeros_enter_a_conv(pads, fill, stays):
    def model(x):
        padded = ops.pad(x, pads, fill)
        return ops.conv(padded, weight(4, padded.shape[1], 3, 3), (2, 1), ((1, 0), (1, 1)))

    assert ("pad" in counts(optimized(model, normal(1, 2, 5, 6)))) == stays


def test_zeros_never_enter_a_max_pool():
    x = np.array([[-1, -2], [-3, -4]], np.float32)
    graph = lower(trace(lambda x: ops.pool(ops.pad(x, [(1, 1)] * 2), "max", (2, 2), (2, 2)), x))
    assert interpret(graph, x)[0].tolist() == [[0, 0], [0, 0]]
