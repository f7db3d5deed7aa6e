"""Storing graphs, and reading those that no encoder wrote."""

import json
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.compiler import snapshots
from graphweld.formats.gwm.archive import Archive
from graphweld.formats.gwm.decoding import decode
from graphweld.formats.gwm.operations import OPERATIONS
from graphweld.ir import TensorType, symbol
from tests.graphs import all_samples, assert_close, normal, sample_graph, trace
from tests.random_graphs import random_graph

HERE = Path(__file__).parent


class Stored(NamedTuple):
    graph: np.ndarray
    constants: np.ndarray

    def decode(self):
        return decode(self.graph.tobytes(), self.constants)


def stored(graph):
    sections = snapshots.Pending(graph, "default", np.zeros(0, np.uint8))()
    return Stored(sections["graph"], sections["constants"])


def assert_survives(graph, arrays):
    twin = stored(graph).decode()
    assert (twin.inputs, twin.outputs, twin.written) == (graph.inputs, graph.outputs, graph.written)
    for ours, theirs in zip(gw.interpret(twin, *arrays), gw.interpret(graph, *arrays), strict=True):
        if graph.body.nodes and all(node.is_repeatable for node in graph.body.nodes):
            assert_close(ours, theirs, tolerance=0)


def document(name):
    sections = Archive.read(np.fromfile(HERE / name, np.uint8)).sections
    return json.loads(sections["graph"].tobytes()), sections["constants"]


@pytest.mark.parametrize(("op", "sample"), all_samples())
def test_every_sample_survives(op, sample):
    assert_survives(*sample_graph(op, sample))


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_survive(seed):
    assert_survives(*random_graph(seed))


def test_repeats_and_shared_memory_are_stored_once():
    weight, row = normal(32, 16), normal(16)
    arrays = [weight, weight[:], np.broadcast_to(row, (10**9, 16)), weight.T[::-1]]
    kept = stored(trace(lambda: [ops.constant(array, name=str(at)) for at, array in enumerate(arrays)]))
    assert kept.constants.size == 2 * weight.nbytes + row.nbytes
    for ours, theirs in zip(kept.decode().weights.values(), arrays, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_array_equal(ours[-32:], theirs[-32:])


def test_a_composite_that_the_format_lacks_is_decomposed(monkeypatch):
    monkeypatch.delitem(OPERATIONS, "softmax")
    x = normal(3, 5)
    (result,) = gw.interpret(stored(trace(ops.softmax, x)).decode(), x)
    assert_close(result, np.exp(x) / np.exp(x).sum(axis=1, keepdims=True))


def test_a_composite_that_the_format_lacks_is_still_one_operation_to_strict_precision():
    x, weight = normal(1, 4, 9).astype(np.float16), normal(4, 3, 3).astype(np.float16)
    window = {"strides": (2,), "starts": (0,), "extents": (19,), "dilations": (1,)}
    graph = trace(lambda x, weight: ops.group_norm(ops.conv_transpose(x, weight, **window), groups=3), x, weight)
    twin = gw.compile(graph, precision="strict")._artifact.graph()
    ours, theirs = (gw.interpret(g, x, weight, precision="strict")[0] for g in (twin, graph))
    np.testing.assert_array_equal(ours, theirs)


def test_a_stored_group_norm_gains_no_rounding():
    x = normal(2, 6, 50).astype(np.float16)
    graph = trace(lambda x: ops.group_norm(x, groups=3) * 3 - 1, x)
    groups = x.astype(np.float64).reshape(2, 3, -1)
    exact = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5) * 3 - 1
    (result,) = gw.compile(stored(graph).decode())(x)
    np.testing.assert_allclose(result, exact.reshape(x.shape), rtol=2**-11, atol=1e-6)


def test_an_operation_of_a_later_release_is_named():
    graph, constants = document("version1.gwm")
    graph["body"]["nodes"][-1]["op"] = "teleport"
    with pytest.raises(gw.UnsupportedError, match="'teleport'\nUpgrade"):
        decode(json.dumps(graph).encode(), constants)


@pytest.mark.parametrize(
    ("op", "attrs", "problem"),
    [
        ("constant", {"value": {"dtype": "float32", "shape": [10**6], "offset": 0}}, "outside the constants"),
        ("constant", {"value": {"dtype": "object", "shape": [], "offset": 0}}, "'object' is missing or unknown"),
        ("constant", {"value": {"dtype": "bool", "shape": [64], "offset": 0}}, "other than 0 and 1"),
        ("slice", {"starts": [99]}, "does not fit"),
        ("pad", {"pads": [[-1, 0], [0, 0]]}, "negative pad"),
        ("conv", {"strides": [-1, 1]}, "must be positive"),
        ("pool", {"dilations": []}, "needs a stride, a dilation"),
        ("reduce", {"axes": [0, 7]}, "7 is out of range"),
        ("reduce", {"kind": "os.system"}, "is not one of"),
        ("iota", {"size": "unheard"}, "'unheard' is missing or unknown"),
        ("iota", {"size": ["*", *[2**60] * 9]}, "too large"),
        ("iota", {"size": 2**62}, "larger than any memory"),
        ("while_loop", {"symbol": "n0"}, "defined twice"),
        ("relu", {"extra": 1}, "takes the operands"),
    ],
)
def test_a_graph_that_could_misbehave_is_refused(op, attrs, problem):
    graph, constants = document("operations1.gwm")
    next(node for node in graph["body"]["nodes"] if node["op"] == op)["attrs"] |= attrs
    with pytest.raises(gw.ReadError, match=problem):
        decode(json.dumps(graph).encode(), constants)


def test_checks_of_sizes_are_put_back_if_they_were_left_out():
    kept = stored(trace(lambda x: ops.narrow(x, 0, 0, 5), TensorType((symbol("n"),))))
    graph = json.loads(kept.graph.tobytes())
    assert graph["body"]["nodes"].pop(0)["op"] == "require"
    with pytest.raises(gw.InputError, match="does not fit"):
        gw.compile(decode(json.dumps(graph).encode(), kept.constants))(normal(3))


@pytest.mark.parametrize("text", [b"", b"[]", b"\xff", b"[" * 10**5, b'{"origins": 1}'], ids=len)
def test_text_that_is_no_graph_is_refused(text):
    with pytest.raises(gw.ReadError, match="malformed"):
        decode(text, np.zeros(0, np.uint8))


def places(data):
    for key, item in data.items() if isinstance(data, dict) else enumerate(data):
        yield data, key
        if isinstance(item, dict | list):
            yield from places(item)


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 3000), marks=pytest.mark.exhaustive)], ids=len)
def test_a_changed_graph_runs_or_gives_an_error(seeds):
    samples = [case.values for case in all_samples()]
    refused = 0
    for seed in seeds:
        rng = random.Random(seed)
        graph, arrays = sample_graph(*rng.choice(samples)) if seed % 4 else random_graph(seed % 40)
        kept = stored(graph)
        changed = json.loads(kept.graph.tobytes())
        holder, key = rng.choice(list(places(changed["body"])))
        holder[key] = rng.choice([-1, 0, 1, 2, 3, 2**62, None, True, 0.5, "n", "bool", [], [0], [[0, 0]], {}])
        try:
            gw.compile(decode(json.dumps(changed).encode(), kept.constants), threads=1)(*arrays)
        except gw.Error:
            refused += 1
    assert len(seeds) / 2 < refused < len(seeds)


def test_load_takes_its_usual_options():
    path, x = HERE / "version1.gwm", np.float32([[1, 2, 3]])
    assert gw.load(path).inputs["x"] == TensorType((symbol("batch"), 3))
    assert gw.loads(path.read_bytes(), shapes={"x": (4, 3)}).outputs["sums"] == TensorType((4, 2))
    graph = gw.load(path, weights={"x": x, "bias": [5, 5], "total": [0, 0]}, outputs=["sums"])
    assert [result.tolist() for result in gw.interpret(graph)] == [[[4, 8.5]]]
    for options in ({"shapes": {"x": (4, 5)}}, {"shapes": {"y": (1,)}}, {"outputs": ["y"]}, {"function": "f"}):
        with pytest.raises(gw.InputError):
            gw.load(path, **options)
