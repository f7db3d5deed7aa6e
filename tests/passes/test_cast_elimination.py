import itertools

import numpy as np
import pytest

from graphweld import ops
from graphweld.interpreter import interpret
from graphweld.ir.types import DTYPES, F16, F32, F64, FLOATS, I32, extremes
from graphweld.passes.pipeline import lower, optimize
from tests.graphs import normal, trace
from tests.passes.checking import counts, optimized

ALL = sorted(DTYPES, key=str)


@pytest.mark.parametrize("transform", [optimize, lower])
def test_a_round_trip_through_float16_still_rounds(transform):
    x = np.array([1e-9, 2049, 70000], F32)
    graph = transform(trace(lambda x: ops.cast(ops.cast(x, F16), F32), x))
    assert interpret(graph, x)[0].tolist() == [0, 2048, np.inf]


def test_exact_round_trips_go():
    assert counts(optimized(lambda x: ops.cast(ops.cast(x, F32), F16), normal(3, dtype=F16))) == {}
    assert counts(optimized(lambda x: ops.cast(ops.cast(x, F64), I32), np.arange(3, dtype=I32))) == {}
    assert counts(optimized(lambda x: ops.bitcast(ops.bitcast(x, I32), F32), normal(3))) == {}


def test_an_explicit_cast_still_rounds_16_bit_arithmetic():
    graph = optimize(trace(lambda x: ops.cast(ops.cast(x * 2, F32), F16) / 4, np.float16(0)))
    assert interpret(graph, np.float16(60000)) == (np.inf,)


@pytest.mark.parametrize("source", ALL, ids=str)
def test_every_pair_of_casts_keeps_its_values(source):
    values = [0, 1, 100, 257, 2049, 2**24 + 1, 2**53 + 1, -1, -129, *extremes(source)]
    values += [0.3, 1e-9, 1 + 2**-9, 70000.5, np.nan] if source in FLOATS else []
    with np.errstate(all="ignore"):
        x = np.array([np.array(value).astype(source) for value in values], source)
    pairs = list(itertools.product(ALL, ALL))
    graph = trace(lambda x: [ops.cast(ops.cast(x, middle), target) for middle, target in pairs], x)
    for rewritten in (optimize(graph), lower(graph)):
        for pair, actual, expected in zip(pairs, interpret(rewritten, x), interpret(graph, x)):
            wide = F64 if actual.dtype in FLOATS else actual.dtype
            np.testing.assert_array_equal(actual.astype(wide), expected.astype(wide), err_msg=str(pair))
