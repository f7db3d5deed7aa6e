"""The five reference dumps against their PyTorch equivalents."""

import re

import pytest

import graphweld as gw
from benchmarks.detection import detection_error
from benchmarks.workloads import WORKLOADS
from graphweld.synthetic import random_inputs
from tests.backends.cuda.running import HAS_GPU, assert_agrees
from tests.backends.cuda.test_kernels import compiled
from tests.graphs import assert_close, shared
from tests.models.test_reference_dumps import prepared

SMALL = ["lstm_unrolled", "lstm_cell_fused", "adam_step", "rnnt_decoder"]


@pytest.mark.parametrize("name", SMALL)
def test_small_dumps(name):
    graph, constants, inputs = prepared(name)
    expected, _ = WORKLOADS[name].answers(constants, inputs)
    for actual, wanted in zip(gw.compile(graph, target="cuda")(inputs), expected, strict=True):
        assert_close(actual, wanted)


def small_ssd():
    """The dump's text, with an eighth of the image's side and of the channels."""
    grids = [(32, 4), (16, 6), (8, 6), (4, 6), (2, 4), (1, 4)]  # cells a side, and anchors a cell

    def side(cells):
        return max(cells // 8, 1)

    def channels(count):
        return count if count % 64 else count // 8

    anchors = {cells**2 * each: side(cells) ** 2 * each for cells, each in grids}
    anchors |= {sum(anchors): sum(anchors.values()), 20 * sum(anchors): 20 * sum(anchors.values())}
    flat = {old * width: new * width for old, new in anchors.items() for width in (4, 21)}

    def shrunk(match):
        match shape := [int(size) for size in re.findall(r"\d+", match[0])]:
            case [1, count]:
                shape = [1, flat[count]]
            case [1, count, width]:
                shape = [1, anchors.get(count, count), width]
            case [1, count, height, width] if height == width:
                shape = [1, channels(count), side(height), side(width)]
            case [1, *lead, height, width, last]:
                shape = [1, *lead, side(height), side(width), last]
            case _:
                shape = map(channels, shape)
        return f"Tensor[{tuple(shape)}"

    text = re.sub(r"Tensor\[\([\d, ]*\)", shrunk, shared("dumps/ssd512.txt").read_text(encoding="utf-8"))
    return re.sub(r"(?:(?<=channels=)|(?<=begin=\[0, )|(?<=end=\[None, ))\d+", lambda n: str(channels(int(n[0]))), text)


def test_small_ssd():
    graph = gw.loads(small_ssd())
    graph = graph.bind(gw.stand_ins(graph))
    inputs = list(random_inputs(graph).values())
    assert (gw.interpret(graph, *inputs)[0] >= 0).sum() >= 10
    assert_agrees(graph, inputs, tolerance=1e-4)


@pytest.mark.parametrize("name", [pytest.param("ssd512", marks=() if HAS_GPU else pytest.mark.exhaustive)])
def test_ssd(name):
    """At the dump's own sizes, for which the interpreter needs a quarter of an hour."""
    graph, constants, inputs = prepared(name)
    _, rows = WORKLOADS[name].answers(constants, inputs)
    assert detection_error(gw.compile(graph, target="cuda")(inputs), rows) < 1e-4


@pytest.mark.parametrize("name", [*SMALL, pytest.param("ssd512", marks=pytest.mark.exhaustive)])
def test_dumps_compile(name):
    assert ".entry" in compiled(prepared(name)[0], 90)
