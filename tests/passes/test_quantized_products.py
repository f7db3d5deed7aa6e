"""Quantised weights stay narrow in every place that holds them. The formats' folders test each source's forms."""

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.cli.main import main
from graphweld.compiler.cache import await_writers
from graphweld.ir.types import F32, I8, U8
from graphweld.passes.pipeline import optimize
from tests.graphs import assert_close, normal, trace
from tests.passes.checking import assert_narrow

SIDE = 512
RNG = np.random.default_rng(0)
BYTES = RNG.integers(0, 256, (SIDE, SIDE), np.uint8)
SCALES = RNG.uniform(1e-4, 2e-4, (SIDE // 32, SIDE)).astype(np.float32)
ZEROS = RNG.integers(100, 156, SIDE, np.uint8)


def on_bytes(x):
    step = ops.scalar(1 / 32, F32)
    rounded = ops.dequantize(ops.quantize(x, step, dtype=I8), step, dtype=F32)
    return by_bytes(rounded)


def by_bytes(x):
    return x @ ops.dequantize(*map(ops.constant, (BYTES, SCALES[0], ZEROS)), dtype=F32, axis=1)


def by_blocks(x):
    codes = ops.unpack(ops.constant(BYTES[:, : SIDE // 2].copy()), bits=4, shape=(SIDE, SIDE))
    return x @ ops.dequantize(codes, ops.constant(SCALES), ops.scalar(8, U8), dtype=F32, blocks=(32, 1))


def exact_by_bytes(x):
    return x @ ((BYTES - ZEROS.astype(float)) * SCALES[0])


def exact_by_blocks(x):
    fields = np.stack([BYTES[:, : SIDE // 2] & 15, BYTES[:, : SIDE // 2] >> 4], -1).reshape(SIDE, SIDE)
    return x @ ((fields - 8.0) * SCALES.repeat(32, 0))


# By kind of product: the layer, the same in NumPy, and the bytes of its weights.
LAYERS = {
    "integer": (on_bytes, lambda x: exact_by_bytes(np.round(x * 32).clip(-128, 127) / 32), SIDE * (SIDE + 5)),
    "bytes": (by_bytes, exact_by_bytes, SIDE * (SIDE + 5)),
    "blocks": (by_blocks, exact_by_blocks, SIDE * SIDE // 2 + SCALES.nbytes),
}
each_layer = pytest.mark.parametrize("kind", LAYERS)


@each_layer
def test_a_loop_that_was_optimised_first(kind):
    layer, exact, stored = LAYERS[kind]
    x = normal(3, 2, SIDE)
    graph = trace(lambda x: ops.scan(lambda _, h, rows: ([], [layer(rows[0])]), 3, [], [x])[-1], x)
    assert_narrow(optimize(graph), stored, kind, [x], [exact(x).astype(np.float32)])


@each_layer
def test_a_stream_steps_and_scans(kind):
    layer, exact, stored = LAYERS[kind]
    frames = normal(5, 1, SIDE)
    graph = trace(lambda x, h: (layer(x) + layer(h), x * 2), frames[0], frames[0])
    model = gw.compile(graph, threads=1)
    expected = (exact(frames) + exact(np.concatenate([0 * frames[:1], frames[:-1] * 2]))).astype(np.float32)
    stream = model.stream({list(graph.inputs)[1]: list(graph.outputs)[1]})
    assert_close(stream.step(frames[0])[0], expected[0], 1e-4)
    assert_close(stream.scan(frames[1:])[0], expected[1:], 1e-4)
    for program in (stream._programs.step(()), stream._programs.scan((), (), (next(iter(graph.inputs)),))):
        assert program.stats.weight_bytes / stored <= 1.15


@each_layer
def test_files_hold_the_weights_narrow(kind, tmp_path, monkeypatch):
    layer, exact, stored = LAYERS[kind]
    x, cache = normal(3, SIDE), tmp_path / "cache"
    monkeypatch.setenv("GRAPHWELD_CACHE", str(cache))
    gw.compile(trace(layer, x), threads=1).save(path := tmp_path / "m.gwm")
    loaded = gw.load_model(path)
    assert_close(loaded(x)[0], exact(x).astype(np.float32), 1e-4)
    assert_narrow(gw.load(path), stored, kind, [x], loaded(x))
    monkeypatch.setattr("sys.argv", ["graphweld", "build", str(path), "--c", str(tmp_path), "--name", "m"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert max(loaded.stats.weight_bytes, (tmp_path / "m.o").stat().st_size) <= 1.15 * stored
    await_writers()
    assert max(file.stat().st_size for file in cache.rglob("*")) <= 1.15 * stored + 16_000  # and its code
    assert path.stat().st_size <= 1.15 * stored + 16_000


def test_a_palette_with_a_scale_for_each_channel_stays_packed():
    packed = np.random.default_rng(0).integers(256, size=(192, 128), dtype=np.uint8)
    palette, scale, x = normal(1, 1, 16), normal(192, 1), normal(3, 256)

    def layer(x):
        entries = ops.depalettize(ops.unpack(ops.constant(packed), bits=4, shape=(192, 256)), ops.constant(palette))
        return ops.linear(x, ops.dequantize(entries, ops.constant(scale), dtype=x.dtype, blocks=(1, 256)))

    weight = palette.ravel()[np.stack([packed & 15, packed >> 4], -1).reshape(192, 256)] * scale
    assert_narrow(trace(layer, x), packed.nbytes + scale.nbytes, "blocks", [x], [x @ weight.T])
