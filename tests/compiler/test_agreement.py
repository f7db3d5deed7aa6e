"""Compiled code against the interpreter: every operation's samples, and seeded random graphs, on every target."""

import numpy as np
import pytest

import graphweld as gw
from tests.graphs import all_samples, assert_close, sample_graph
from tests.native import RUNNABLE_TARGETS, every_target
from tests.random_graphs import random_graph


def assert_agrees(graph, arrays, tolerance=1e-4, precision="default", **options):
    actual = gw.compile(graph, precision=precision, **options)(*arrays)
    for ours, expected in zip(actual, gw.interpret(graph, *arrays, precision=precision), strict=True):
        assert_close(ours, expected, tolerance)
    return actual


@every_target
@pytest.mark.parametrize(("op", "sample"), all_samples())
def test_samples(op, sample, target):
    assert_agrees(*sample_graph(op, sample), 1e-5, target=target)


@pytest.mark.parametrize(
    "seed", [*range(120), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(120, 3000))]
)
def test_random_graphs(seed):
    assert_agrees(*random_graph(seed), target=RUNNABLE_TARGETS[seed % len(RUNNABLE_TARGETS)])


@pytest.mark.parametrize("seed", range(10))
def test_strict_half_precision(seed):
    assert_agrees(*random_graph(seed, dtype=np.float16), precision="strict")


@pytest.mark.parametrize("seed", range(10))
def test_random_graphs_compile_for_neon(seed):
    from graphweld.compiler.pipeline import show

    assert "run:" in show(random_graph(seed)[0], "asm", target="aarch64")
