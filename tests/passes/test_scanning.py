import itertools

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.passes.pipeline import lower
from graphweld.passes.scanning import over_frames
from graphweld.passes.streaming import with_state
from tests.graphs import all_samples, assert_close, normal, sample_graph, trace
from tests.random_graphs import random_graph

PRIMITIVE_SAMPLES = [case for case in all_samples() if not isinstance(case.values[0], ops.Composite)]


@pytest.mark.parametrize(("op", "sample"), PRIMITIVE_SAMPLES)
def test_a_batch_is_its_frames_stacked(op, sample):
    graph, first = sample_graph(op, sample)
    second = sample_graph(op, sample, seed=1)[1]
    for varying in list(itertools.product([False, True], repeat=len(first)))[1:8]:
        frames = [first, [b if varies else a for a, b, varies in zip(first, second, varying)]]
        stacks = [np.stack([a, b]) if varies else a for a, b, varies in zip(*frames, varying)]
        expected = zip(*(gw.interpret(graph, *frame) for frame in frames))
        sequences = [name for name, varies in zip(graph.input_names, varying) if varies]
        for actual, rows in zip(gw.interpret(over_frames(graph, sequences), *stacks), expected, strict=True):
            assert_close(actual, np.stack(rows))


def test_only_the_recurrence_stays_in_the_inner_loop():
    def frame(x, h):
        features = ops.reshape(ops.conv(x, ops.constant(normal(4, 2, 3))), (1, 12))
        h = ops.tanh(features @ ops.constant(normal(12, 6)) + h @ ops.constant(normal(6, 6)))
        return ops.softmax(h @ ops.constant(normal(6, 9)), axis=-1), h

    graph = over_frames(lower(with_state(trace(frame, normal(1, 2, 5), normal(1, 6)), {"x1": "y1"})), ["x0"])
    _, inner = (node.attrs["body"] for node in graph.body.walk() if node.op is ops.scan)
    assert [node.op for node in inner.nodes] == [ops.matmul, ops.add, ops.tanh]


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(3, 60))])
def test_random_graphs_compile_over_frames(seed, monkeypatch):
    monkeypatch.setattr("graphweld.passes.scanning._MOST_FRAMES", 2)
    graph, (first, *others) = random_graph(seed, dtype=np.dtype(np.float32))
    frames = [first, np.flip(first), first]
    try:
        model = gw.compile(over_frames(lower(graph), graph.input_names[:1]), 1)
    except gw.UnsupportedError as error:
        pytest.skip(error.problem)
    expected = zip(*(gw.interpret(graph, frame, *others) for frame in frames))
    for actual, rows in zip(model(np.stack(frames), *others), expected, strict=True):
        assert_close(actual, np.stack(rows), 1e-3)
