"""Every operation's samples, seeded random graphs and special values, against the interpreter."""

import itertools

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.ir.types import DTYPES, FLOATS, extremes
from graphweld.ops.elementwise import ARITHMETIC
from tests.backends.cuda.running import assert_agrees
from tests.graphs import all_samples, sample_graph, trace
from tests.random_graphs import random_graph


@pytest.mark.parametrize(("op", "sample"), all_samples())
def test_samples(op, sample):
    graph, arrays = sample_graph(op, sample)
    assert_agrees(graph, arrays)


@pytest.mark.parametrize("seed", [*range(90), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(90, 900))])
def test_random_graphs(seed):
    graph, arrays = random_graph(seed)
    assert_agrees(graph, arrays, tolerance=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_strict_half_precision(seed):
    graph, arrays = random_graph(seed, dtype=np.float16)
    assert_agrees(graph, arrays, precision="strict")


def special(dtype):
    if dtype in FLOATS:
        values = [0.0, -0.0, 1, -1, 0.5, 1.5, -2.5, 3, 1e-40, 88.5, -104, 300, 3e9, -1e19, np.inf, -np.inf, np.nan]
    else:
        values = [0, 1, 2, 3, 7, 8, 31, 64, -1, -2, *extremes(dtype)]
    with np.errstate(all="ignore"):
        return np.array([np.asarray(value).astype(dtype) for value in values], dtype)


def every_arithmetic(dtype):
    """One graph, since a GPU would spend its time compiling many."""
    a, b = (x.ravel() for x in np.meshgrid(special(dtype), special(dtype)))
    divisor = b if dtype in FLOATS else np.where(b == 0, np.ones_like(b), b)

    def function(a, b, divisor):
        chosen = (op for op in ARITHMETIC if dtype in op.dtypes)
        return [op(*(a, divisor if op in (ops.div, ops.rem) else b)[: op.arity]) for op in chosen]

    return trace(function, a, b, divisor), [a, b, divisor]


def every_cast(dtype):
    return trace(lambda x: [ops.cast(x, other) for other in sorted(DTYPES, key=str)], special(dtype)), [special(dtype)]


@pytest.mark.parametrize(("make", "dtype"), itertools.product([every_arithmetic, every_cast], sorted(DTYPES, key=str)))
def test_special_values(make, dtype):
    graph, arrays = make(dtype)
    for ours, expected in zip(gw.compile(graph, target="cuda")(*arrays), gw.interpret(graph, *arrays), strict=True):
        if expected.dtype in FLOATS:
            tolerance = 1e-2 if expected.itemsize == 2 else 1e-6
            np.testing.assert_allclose(ours.astype(float), expected.astype(float), rtol=tolerance, atol=1e-44)
        else:
            np.testing.assert_array_equal(ours, expected)
