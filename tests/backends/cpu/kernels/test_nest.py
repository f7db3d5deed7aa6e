"""Loop nests that store a short axis between the lanes, against NumPy."""

import numpy as np
import pytest

from graphweld import ops
from graphweld.compiler.pipeline import show
from graphweld.ir import TensorType, symbol
from tests.fences import compiled
from tests.graphs import normal, trace
from tests.native import every_target


@every_target
@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
@pytest.mark.parametrize("channels", [2, 3, 4])
def test_planes_become_pixels(channels, dtype, target):
    def function(x):
        pixels = ops.transpose(ops.pad(ops.cast(ops.abs(x) * 9, dtype), [(0, 1), (0, 0), (2, 1)]), (1, 2, 0))
        return pixels, pixels > 4

    type = TensorType((channels - 1, 5, symbol("width")))
    assert "interleaving" in show(trace(function, type), "fused", target=target)
    model = compiled(function, type, target=target)
    for width in (0, 1, 13, 29, 4000):
        x = normal(channels - 1, 5, width)
        expected = np.pad((abs(x) * 9).astype(dtype), [(0, 1), (0, 0), (2, 1)]).transpose(1, 2, 0)
        for actual, wanted in zip(model(x), (expected, expected > 4), strict=True):
            np.testing.assert_array_equal(actual, wanted)
