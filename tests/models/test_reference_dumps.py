"""The five reference dumps, interpreted and compiled, against their PyTorch equivalents."""

import numpy as np
import pytest

import graphweld as gw
from benchmarks.detection import detection_error
from benchmarks.workloads import WORKLOADS
from graphweld.synthetic import random_inputs
from tests.graphs import assert_close, shared

ENGINES = {
    "interpreted": lambda graph: lambda *arrays: gw.interpret(graph, *arrays),
    "compiled": lambda g: gw.compile(g),
}
SCORES, CORNERS = "629", ["816", "837", "840", "843"]  # the SSD's names for them


@pytest.fixture(params=ENGINES)
def engine(request):
    return ENGINES[request.param]


def prepared(name, seed=0):
    workload = WORKLOADS[name]
    graph = workload.load(shared("dumps"))
    constants, inputs = workload.values(graph, seed)
    return graph.bind(constants), constants, inputs


@pytest.mark.parametrize("name", ["lstm_unrolled", "lstm_cell_fused"])
def test_lstms(name, engine):
    graph, constants, inputs = prepared(name)
    expected, _ = WORKLOADS[name].answers(constants, inputs)
    for actual, wanted in zip(engine(graph)(inputs), expected, strict=True):
        assert_close(actual, wanted)


def test_adam_step_returns_the_new_parameters_and_updates_them_in_place(engine):
    graph, constants, inputs = prepared("adam_step")
    expected, _ = WORKLOADS["adam_step"].answers(constants, inputs)
    outputs = engine(graph)(inputs)
    for actual, wanted in zip([*outputs, inputs["params_1"], inputs["params_2"]], 2 * expected, strict=True):
        assert_close(actual, wanted)


def test_decoder_with_tokens_that_wrap(engine):
    graph, constants, inputs = prepared("rnnt_decoder")
    model = engine(graph)
    for token in (0, 4321, 8192, -1, -8193, 2**16 + 7, 2**16 - 2):
        inputs["token"][...] = token
        expected, _ = WORKLOADS["rnnt_decoder"].answers(constants, inputs)
        for actual, wanted in zip(model(inputs), expected, strict=True):
            assert actual.dtype == np.float16
            # Rounding may fall on either side, which is one step of fp16.
            np.testing.assert_allclose(actual.astype(float), wanted.astype(float), rtol=2**-10, atol=1e-5)
    for token in (8193, -20000):
        inputs["token"][...] = token
        with pytest.raises(gw.RunError, match="out of range"):
            model(inputs)


@pytest.fixture(scope="module")
def ssd():
    graph, constants, inputs = prepared("ssd512")
    return graph, constants, inputs, *WORKLOADS["ssd512"].answers(constants, inputs)


def test_ssd_scores_and_boxes(ssd, engine):
    _, constants, inputs, (scores, boxes), _ = ssd
    graph = WORKLOADS["ssd512"].load(shared("dumps"), weights=constants, outputs=[SCORES, *CORNERS])
    actual, *corners = engine(graph)(inputs)
    assert_close(actual, scores, 1e-4)
    assert_close(np.concatenate(corners, -1), boxes, 1e-5)


def test_ssd_detections(ssd, engine):
    graph, _, inputs, (scores, _), (rows,) = ssd
    best_candidates = np.sort(scores[..., 1:], axis=None)[::-1][:100]
    assert np.isin(best_candidates, rows[:, 1]).sum() < 90, "the anchors should cause suppression"
    assert (rows[:, 0] >= 0).sum() > 20
    assert detection_error(engine(graph)(inputs), [rows]) < 1e-4


def test_stand_ins_give_the_ssd_telling_scores():
    graph = gw.load(shared("dumps/ssd512.txt"), outputs=[SCORES, "508", "output_0"])
    graph = graph.bind(gw.stand_ins(graph))
    scores, features, classes = gw.compile(graph)(random_inputs(graph))
    assert scores.min() > 1e-8 and scores.max() < 0.99
    assert scores.std(axis=1).min() > 1e-3
    assert 0.1 < features.std() < 10
    assert (classes >= 0).sum() >= 10
