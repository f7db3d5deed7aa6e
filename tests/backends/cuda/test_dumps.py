"""The five reference dumps against their PyTorch equivalents."""

import pytest

import graphweld as gw
from benchmarks.detection import detection_error
from benchmarks.workloads import WORKLOADS
from tests.backends.cuda.running import HAS_GPU
from tests.backends.cuda.test_kernels import compiled
from tests.graphs import assert_close
from tests.models.test_reference_dumps import prepared

SMALL = ["lstm_unrolled", "lstm_cell_fused", "adam_step", "rnnt_decoder"]


@pytest.mark.parametrize("name", SMALL)
def test_small_dumps(name):
    graph, constants, inputs = prepared(name)
    expected, _ = WORKLOADS[name].answers(constants, inputs)
    for actual, wanted in zip(gw.compile(graph, target="cuda")(inputs), expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("name", [pytest.param("ssd512", marks=() if HAS_GPU else pytest.mark.exhaustive)])
def test_ssd(name):
    """The dump fixes its sizes, and the interpreter needs more than 20 minutes for them."""
    graph, constants, inputs = prepared(name)
    _, rows = WORKLOADS[name].answers(constants, inputs)
    assert detection_error(gw.compile(graph, target="cuda")(inputs), rows) < 1e-4


@pytest.mark.parametrize("name", [*SMALL, pytest.param("ssd512", marks=pytest.mark.exhaustive)])
def test_dumps_compile(name):
    assert ".entry" in compiled(prepared(name)[0], 90)
