import math

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.ir import TensorType, symbol
from graphweld.ir.types import BF16, BOOL, F16, F32, I16, I32, I64, U8
from graphweld.synthetic import random_inputs
from tests.graphs import trace


def absent(name, *shape, dtype=F32):
    return ops.missing(name, TensorType(shape, dtype))


def run(graph, seed=0):
    graph = graph.bind(gw.stand_ins(graph, seed))
    return gw.interpret(graph, random_inputs(graph, seed))


def rms(array):
    return math.sqrt(np.mean(np.square(array, dtype=np.float64)))


@pytest.mark.parametrize("residual", [False, True])
def test_deep_networks_neither_explode_nor_vanish(residual):
    def network(x):
        for at in range(40):
            y = ops.conv(x, absent(f"w{at}", 64, 64, 3, 3), pads=((1, 1), (1, 1)))
            y = y * absent(f"scale{at}", 64, 1, 1) + absent(f"bias{at}", 64, 1, 1)
            x = ops.relu(x + y if residual else y)
        return ops.conv(x, absent("head", 64, 64, 1, 1))

    (result,) = run(trace(network, TensorType((1, 64, 16, 16))))
    assert 0.1 < rms(result) < 10


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
def test_weights_are_scaled_by_fan_in_through_views_and_composites(dtype):
    graph = trace(
        lambda x: ops.linear(x, ops.cast(absent("w", 300, 400, dtype=dtype), F32), absent("b", 300)),
        TensorType((8, 400)),
    )
    values = gw.stand_ins(graph)
    assert values["w"].dtype == dtype
    assert rms(values["w"].astype(F32)) == pytest.approx(1 / 20, rel=0.1)
    assert 0 < np.abs(values["b"]).max() <= 0.1
    assert np.linalg.matrix_rank(values["w"].astype(np.float64)) == 300


def test_no_stand_in_is_denormal():
    weight = gw.stand_ins(trace(lambda x: x @ absent("w", 4096, 64, dtype=F16), TensorType((1, 4096), F16)))["w"]
    assert np.abs(weight[weight != 0]).min() >= np.finfo(F16).tiny


def test_weights_that_are_inputs_are_scaled_inside_a_loop():
    def recurrence(xs, h, w):
        return ops.scan(lambda _, state, row: ([ops.tanh(state[0] @ w + row[0])], []), 5, [h], [xs])[0]

    inputs = random_inputs(trace(recurrence, TensorType((5, 4, 100)), TensorType((4, 100)), TensorType((100, 100))))
    assert [rms(array) for array in inputs.values()] == pytest.approx([1, 1, 0.1], rel=0.15)


def test_what_reaches_a_root_a_logarithm_or_a_divisor_is_positive():
    def network(x, y):
        normalised = ops.batch_norm(x, absent("g", 9), absent("b", 9), absent("mean", 9), absent("variance", 9))
        return normalised, ops.log(y * absent("k")), x / ops.sqrt(1 - absent("beta")), ops.sqrt(0.1 * x * x)

    graph = trace(network, TensorType((4, 9)), TensorType((50,)))
    assert all(np.isfinite(result).all() for result in run(graph))
    assert gw.stand_ins(graph)["variance"].min() > 0
    assert random_inputs(graph)["x0"].min() < 0  # a square asks nothing of its operand


def test_filters_between_a_power_spectrum_and_a_logarithm_are_positive():
    def features(x):
        real, imaginary = x @ absent("cos", 32, 17), x @ absent("sin", 32, 17)
        return ops.log((real * real + imaginary * imaginary) @ absent("filters", 17, 8))

    graph = trace(features, TensorType((5, 32)))
    assert np.isfinite(run(graph)[0]).all()
    assert gw.stand_ins(graph)["cos"].min() < 0


@pytest.mark.parametrize(
    ("dtype", "index", "limit"),
    [
        (I64, lambda i: i, 50),
        (I32, lambda i: ops.cast(ops.wrap_index(ops.cast(ops.cast(i, I16), I32), 50), I16), 50),
        (I64, lambda i: i + 10, 40),
        (I64, lambda i: i * 7 + 1, 7),
        (F32, lambda i: ops.cast(i, I32), 50),
    ],
)
def test_indices_cover_the_range_that_they_may_take(dtype, index, limit):
    graph = trace(lambda i: ops.take(absent("table", 3, 50), index(i), 1), TensorType((2000,), dtype))
    assert set(random_inputs(graph)["x0"].tolist()) == set(range(limit))


@pytest.mark.parametrize("dtype", [BOOL, I64])
def test_no_row_of_a_mask_is_uniform(dtype):
    graph = trace(lambda x, m: ops.select(ops.cast(m, BOOL), x, 0.0), TensorType((200, 2)), TensorType((200, 2), dtype))
    np.testing.assert_array_equal(random_inputs(graph)["x1"].sum(axis=1), 1)


def test_variable_sizes_are_given_or_chosen_to_fit():
    graph = trace(
        lambda x: ops.conv(x, absent("w", 2, 3, 20)), TensorType((symbol("batch", 1, 3), 3, symbol("length")))
    )
    assert random_inputs(graph, sizes={"batch": 3, "length": 21})["x0"].shape == (3, 3, 21)
    assert run(graph)[0].size


def test_the_seed_decides_the_values():
    graph = trace(lambda x: x + absent("b", 9), TensorType((9,)))
    np.testing.assert_array_equal(gw.stand_ins(graph, 1)["b"], gw.stand_ins(graph, 1)["b"])
    assert not np.array_equal(gw.stand_ins(graph, 1)["b"], gw.stand_ins(graph, 2)["b"])
    with pytest.raises(gw.InputError, match="seed"):
        gw.stand_ins(graph, -1)


def test_a_size_is_found_that_must_be_a_multiple():
    def frames(x):
        ops.require(-(x.shape[0] % 300), "whole frames")
        ops.require(x.shape[0] - 1, "a frame")
        return x

    (x,) = random_inputs(trace(frames, TensorType([symbol("n")]))).values()
    assert x.size and x.size % 300 == 0


SWITCHES = {
    "complement": lambda m: (1 - m) * -1e4,
    "minus one": lambda m: (m - 1) * 3e4,
    "padding": lambda m: m * -1e4,
    "filled": lambda m: ops.select(ops.cast(1 - m, BOOL), -math.inf, 1 - m),
}


@pytest.mark.parametrize("switch", SWITCHES.values(), ids=list(SWITCHES))
@pytest.mark.parametrize("dtype", [F16, I32, U8])
def test_a_mask_is_found_by_its_use_whatever_its_type(switch, dtype):
    def attend(scores, mask):
        mask = ops.cast(mask, F16)
        return ops.softmax(scores + switch(mask), axis=-1) / ops.reduce(mask, "sum", -1, keepdims=True)

    graph = trace(attend, TensorType((4, 16), F16), TensorType((4, 16), dtype))
    inputs = random_inputs(graph)
    assert set(inputs["x1"].flat) == {0, 1}
    assert np.isfinite(gw.interpret(graph, inputs, precision="strict")[0]).all()


def test_audio_that_is_scaled_up_or_guarded_is_no_mask():
    graph = trace(lambda x: ops.select(ops.equal(x, 0), 1.0, x * 32768), TensorType((50,)))
    assert len(set(random_inputs(graph)["x0"])) == 50


COMPRESSED = {
    "palette": lambda at: ops.take(absent(f"lut{at}", 16), absent(f"indices{at}", 256, 256, dtype=I32), 0),
    "quantised": lambda at: (
        (ops.cast(absent(f"q{at}", 256, 256, dtype=U8), F32) - ops.cast(absent(f"zero{at}", 256, dtype=U8), F32))
        * absent(f"scale{at}", 256)
    ),
}


@pytest.mark.parametrize("weight", COMPRESSED.values(), ids=list(COMPRESSED))
def test_compressed_weights_are_scaled_as_dense_ones_are(weight):
    def network(x):
        for at in range(8):
            x = ops.relu(x @ weight(at))
        return x

    assert 0.2 < rms(run(trace(network, TensorType((4, 256))))[0]) < 5
