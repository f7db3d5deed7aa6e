"""Each weight is kept once: in a file, in a model's programs, and while it is compiled."""

import json
import subprocess
import sys

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.formats.gwm.archive import Archive
from graphweld.formats.gwm.recipes import restored
from graphweld.ir import TensorType, symbol
from graphweld.ir.types import F16, F32, I8, U8
from tests.graphs import assert_close, normal, trace
from tests.native import every_integer_target

RNG = np.random.default_rng(0)
X, IMAGE = normal(7, 512), normal(1, 130, 6, 6)


def named(array, name="w"):
    return ops.constant(array, name=name)


def codes(*shape, dtype=I8):
    limits = np.iinfo(dtype)
    return np.clip(RNG.normal(128 * (dtype == U8), 25, shape), limits.min, limits.max).astype(dtype)


def rounded(x):
    scale, zero_point = ops.scalar(0.02, F32), ops.scalar(128, U8)
    return ops.dequantize(ops.quantize(x, scale, zero_point, dtype=U8), scale, zero_point, dtype=F32)


def on_bytes(x, dtype, zero_point):
    parameters = named(codes(1024, 1003, dtype=dtype)), named(normal(1003) ** 2, "s"), ops.constant(zero_point, dtype)
    return rounded(ops.concat([x, x], 1)) @ ops.dequantize(*parameters, dtype=F32, axis=1)


def on_nibbles(x, signed):
    nibbles = ops.unpack(named(codes(512 * 1000, dtype=U8)), bits=4, shape=(2000, 512), signed=signed)
    return ops.linear(x, ops.dequantize(nibbles, named(normal(2000, 16), "s"), dtype=F32, blocks=(1, 32)))


def normalized(x):
    statistics = (named(1 + normal(140) ** 2, name) for name in "abcd")
    return ops.batch_norm(ops.conv(x, named(normal(140, 130, 3, 3)), strides=(2, 2)), *statistics, axis=1, epsilon=1e-5)


LAYERS = {
    "odd columns": (lambda x: x @ named(normal(512, 301)), X),
    "stored transposed": (lambda x: x @ named(normal(301, 512).T), X),
    "joined": (lambda x: [ops.linear(x, named(normal(100 + at, 512), f"w{at}")) for at in range(3)], X),
    "tied": (lambda ids: (lambda w: ops.linear(ops.take(w, ids, 0), w))(named(normal(600, 512))), np.arange(5)),
    "float16": (lambda x: x @ named(normal(512, 600).astype(F16)), X.astype(F16)),
    "batch norm": (normalized, IMAGE),
    "int8": (lambda x: on_bytes(x, I8, np.zeros(1003)), X),
    "uint8 with zero points": (lambda x: on_bytes(x, U8, RNG.integers(100, 150, 1003)), X),
    "uint4": (lambda x: on_nibbles(x, False), X),
    "int4": (lambda x: on_nibbles(x, True), X),
}


@every_integer_target
@pytest.mark.parametrize("name", LAYERS)
def test_a_file_is_the_size_of_its_weights_and_gives_them_back(name, target, tmp_path):
    graph = trace(*LAYERS[name])
    gw.compile(graph, target=target).save(tmp_path / "m.gwm")
    assert (tmp_path / "m.gwm").stat().st_size <= 1.15 * sum(weight.nbytes for weight in graph.weights.values())
    weights = gw.load(tmp_path / "m.gwm").weights
    assert {name: x.tobytes() for name, x in weights.items()} == {
        name: x.tobytes() for name, x in graph.weights.items()
    }


@pytest.mark.parametrize(
    "change",
    [{"from": [2**40, 4]}, {"to": [0, 2**62]}, {"to": [0, -4]}, {"block": 0}, {"shape": [2**40]}, {"bytes": "O"}],
)
def test_a_recipe_cannot_reach_outside_its_blocks(change):
    copy = {"block": -1, "shape": [5], "bytes": 4, "from": [0, 4], "to": [0, 4]}

    def follow(copy):
        recipe = {"blocks": [{"length": 20, "copies": [copy]}], "parts": [{"block": 0, "corrections": 0}]}
        sections = {"recipe": json.dumps(recipe).encode(), "constants": b"", "weights": bytes(range(20))}
        return restored({name: np.frombuffer(data, U8) for name, data in sections.items()}, may_use_disk=False)

    assert follow(copy)[:20].tolist() == list(range(20))
    with pytest.raises(gw.ReadError, match="recipe for the constants is malformed"):
        follow(copy | change)


def test_the_format_is_version_2(tmp_path):
    gw.compile(trace(*LAYERS["odd columns"])).save(tmp_path / "m.gwm")
    assert (tmp_path / "m.gwm").read_bytes()[:8] == b"\x89GWM\2\0\0\0"
    assert Archive.read(np.fromfile(tmp_path / "m.gwm", U8)).sections["constants"].size == 0


def test_a_streams_programs_borrow_the_models_weights():
    u, w = normal(1024, 1024) / 32, normal(1024, 1024, seed=1) / 32
    w.flat[:: w.size // 61 + 1] = u.flat[:: u.size // 61 + 1]  # so that a glance cannot tell them apart
    rows = TensorType((symbol("n"), 1024))
    model = gw.compile(trace(lambda x, h: 2 * [ops.tanh(x @ named(u, "u") + h @ named(w))], rows, rows))
    stream, frames, h = model.stream({"x1": "y1"}), normal(4, 1, 1024), np.zeros((1, 1024), F32)
    expected = [h := np.tanh(frame @ u + h @ w) for frame in frames]
    assert_close(stream.step(frames[0])[0], expected[0])
    assert_close(stream.scan(frames[1:])[0], np.stack(expected[1:]))
    programs, sizes = stream._programs, (("n", 1),)
    assert programs.step(sizes).stats.weight_bytes + programs.scan(sizes, (), ("x0",)).stats.weight_bytes < 10_000


PEAK = """
import re, numpy as np, graphweld as gw
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
gw.compile(gw.load("small.onnx"))
before, graph = peak(), gw.load("large.onnx")
assert np.isfinite(gw.compile(graph)(np.ones((1, 1024), np.float32))[0]).all()
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_compiling_takes_little_more_memory_than_the_weights(tmp_path):
    def layers(x, count):
        for at in range(count):  # each pair is joined into one product
            x = ops.tanh(x @ named(weight + at / 1e4, f"a{at}")) * ops.tanh(x @ named(weight - at / 1e4, f"b{at}"))
        return x

    weight = normal(1024, 1024)
    for name, count in (("small", 1), ("large", 25)):
        gw.save(trace(lambda x, count=count: layers(x, count), normal(1, 1024)), tmp_path / f"{name}.onnx")
    assert int(subprocess.check_output([sys.executable, "-c", PEAK], cwd=tmp_path)) < 1.25 * 50 * weight.nbytes
