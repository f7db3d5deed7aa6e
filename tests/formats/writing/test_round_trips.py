"""Each reference dump through every format."""

import pytest

import graphweld as gw
from benchmarks.workloads import WORKLOADS
from graphweld.formats.saving import DIALECTS
from tests.formats.writing import peers
from tests.graphs import assert_close, shared

SLOW = ("lstm_unrolled", "rnnt_decoder", "ssd512")
DUMPS = ["lstm_cell_fused", "adam_step", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in SLOW)]


@pytest.fixture(scope="module", params=DUMPS)
def dump(request):
    workload = WORKLOADS[request.param]
    graph = workload.load(shared("dumps"))
    constants, named = workload.values(graph, 0)
    graph = graph.bind(constants)
    arrays = [named[name] for name in graph.inputs]
    return graph, arrays, results(graph, arrays)


def results(graph, arrays):
    """The outputs, and then the new values of the written inputs."""
    updated = [x.copy() for x in arrays]
    return [*gw.interpret(graph, *updated), *(updated[graph.input_names.index(name)] for name in graph.written)]


@pytest.mark.parametrize(
    "dialect", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name == "mlpackage")) for name in DIALECTS]
)
def test_a_trip_keeps_the_results_and_a_second_changes_nothing(dump, dialect, tmp_path):
    graph, arrays, expected = dump
    if dialect == "mlpackage":
        pytest.importorskip("coremltools")
    once, first = peers.trip(graph, dialect, tmp_path / "first")
    for actual, wanted in zip(results(once, arrays), expected, strict=True):
        assert_close(actual, wanted)
    _, second = peers.trip(once, dialect, tmp_path / "second")
    assert [name for name in first | second if first.get(name) != second.get(name)] == []


@pytest.mark.parametrize("dialect", peers.DIALECTS)
def test_the_framework_gets_the_same_results(dump, dialect, tmp_path):
    graph, arrays, expected = dump
    for actual, wanted in zip(peers.run_outside(graph, dialect, arrays, tmp_path), expected, strict=True):
        assert_close(actual, wanted, 1e-4)
