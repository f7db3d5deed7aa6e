import pytest

from graphweld import ops
from graphweld.ir.types import F16
from graphweld.passes.pipeline import lower
from tests.graphs import normal, trace
from tests.passes.checking import constants, counts, optimized, weight


@pytest.mark.parametrize(
    ("shape", "options", "convs"),
    [
        ((5, 4, 3, 3), {}, 1),
        ((5, 4, 1, 1), {}, 2),
        ((5, 4, 3, 3), {"strides": (2, 2)}, 2),
        ((5, 4, 3, 3), {"pads": ((1, 1), (1, 1))}, 2),
        ((6, 2, 3, 3), {"groups": 2}, 2),
    ],
)
def test_convs_combine_only_with_equal_windows(shape, options, convs):
    def model(x):
        return [ops.relu(ops.conv(x, weight(6, 4, 3, 3)) * 3 + 1), ops.conv(x, weight(*shape), **options)]

    assert counts(optimized(model, normal(1, 4, 7, 7)))["conv"] == convs


def test_grouped_convs_stay_apart():
    graph = optimized(lambda x: [ops.conv(x, weight(4, 2, 3, seed=n), groups=2) for n in (1, 2)], normal(1, 4, 7))
    assert counts(graph) == {"conv": 2}


def test_linear_layers_keep_their_biases_after_the_slices():
    def model(x):
        return [ops.linear(x, weight(n, 3), weight(n) if n > 4 else None) for n in (4, 5, 6)]

    assert counts(optimized(model, normal(2, 7, 3))) == {"linear": 1, "slice": 3, "add": 2}


def test_narrow_weights_combine_narrow():
    def model(x):
        return [ops.linear(x, weight(n, 80, dtype=F16)) for n in (70, 90)]

    graph = lower(trace(model, normal(1, 80, dtype=F16)))
    assert [(array.shape, array.dtype) for array in constants(graph)] == [((80, 160), F16)]


def test_a_weight_that_is_used_elsewhere_is_left_out():
    def model(x, y):
        a, b, c = (weight(3, n) for n in (4, 5, 6))
        return [x @ a, x @ b, x @ c, y @ c]

    assert {array.shape for array in constants(optimized(model, normal(2, 3), normal(1, 3)))} == {(3, 9), (3, 6)}
