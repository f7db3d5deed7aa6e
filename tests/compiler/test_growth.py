"""The compiler's work, counted in Python calls, grows in proportion to the graph."""

import cProfile

import pytest

import graphweld as gw
from benchmarks import growth
from tests.plans import scheduled


def gradient(graph):
    return scheduled(gw.grad(graph, [*graph.inputs, *graph.weights]))


WORK = {
    "layers": lambda length: gradient(growth.layers(length, "batch")).functions(),
    "long skips": lambda length: gradient(growth.long_skips(length, 4)).functions(),
    "stacked": lambda length: gradient(growth.stacked(length, 4)),
    "row writes": lambda length: scheduled(growth.row_writes(length, 4)).functions(),
}


def calls(work, length):
    with cProfile.Profile() as profile:
        work(length)
    return {entry.code: entry.callcount for entry in profile.getstats()}


@pytest.mark.parametrize("name", WORK)
def test_no_function_is_called_a_quadratic_number_of_times(name):
    short, long = calls(WORK[name], 30), calls(WORK[name], 300)
    assert {code: count for code, count in long.items() if count > max(25 * short.get(code, 0), 30_000)} == {}
