"""Sizes that subtract a variable, whose factors or typical values are negative."""

import numpy as np

import graphweld as gw
from graphweld import ops
from graphweld.ir import TensorType, symbol
from graphweld.ir.types import F32
from tests.graphs import assert_close, normal, trace


def test_padding_to_a_multiple():
    batch, length = symbol("batch", 1), symbol("length", 1)

    def padded(x, scale):
        return ops.pad(x * scale, [(0, 0), (0, (4 - length % 4) % 4), (0, 0), (0, 0)])

    model = gw.compile(trace(padded, *(TensorType((batch, length, 4, n), F32) for n in (8, 1))))
    for rows in (1, 8, 9):
        x, scale = normal(2, rows, 4, 8), normal(2, rows, 4, 1)
        assert_close(model(x, scale)[0], np.pad(x * scale, [(0, 0), (0, -rows % 4), (0, 0), (0, 0)]))


def test_an_output_that_shrinks_as_an_input_grows():
    count, x = symbol("count", high=6), normal(6, 6)
    graph = trace(lambda x, _: ops.narrow(x, 0, count, 6 - count) * 2, x, TensorType((count,), F32))
    assert_close(gw.compile(graph)(x, normal(2))[0], x[2:] * 2)
