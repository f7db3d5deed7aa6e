"""Products of integers, which must be exact for any bytes, and products of weights in blocks. Against NumPy."""

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.backends.cpu.microkernels.outliers import split_outliers
from graphweld.compiler.pipeline import show
from graphweld.ir import TensorType, symbol
from graphweld.ops.quantization import centered
from tests.backends.cpu.kernels.test_gemm import convolve
from tests.fences import assert_results, compiled
from tests.graphs import normal, trace
from tests.native import every_integer_target

SPREADS = [3, 12, 18, 24, 300]  # from weights that no sum can saturate to those that nearly all would


def weights_of(spread, *shape):
    return np.clip(np.round(normal(*shape, seed=spread) * spread), -128, 127).astype(np.int8)


def bytes_of(dtype, *shape):
    """Mostly the extremes."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.clip(normal(*shape, seed=1) * 300 + high, low, high).astype(dtype)


@every_integer_target
@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 1031, 75), (29, 256, 131), (7, 9000, 19), (200, 24, 8)])
def test_matmul(rows, depth, columns, spread, target):
    dtype = np.int8 if rows == 7 else np.uint8
    a, b, zero_point = bytes_of(dtype, rows, depth), weights_of(spread, depth, columns), dtype(77)
    b[5:9, 2], b[-4:, -1] = 127, -128

    def function(a, zero_point):
        return ops.matmul(centered(a, zero_point, 0), ops.constant(b), "int32")

    assert "int8 panels" in show(trace(function, a, zero_point), "fused", target=target)
    (actual,) = compiled(function, a, zero_point, target=target)(a, zero_point)
    np.testing.assert_array_equal(actual, (a.astype(int) - 77) @ b)


@pytest.mark.parametrize("spread", [12, 300])
def test_matmul_of_variable_rows_with_a_zero_point_each(spread):
    b, rows = weights_of(spread, 3, 128, 40), symbol("rows")
    types = TensorType((3, 128, rows), "uint8"), TensorType((rows,), "uint8")
    model = compiled(lambda a, z: ops.matmul(centered(ops.swap_axes(a), z, 1), ops.constant(b), "int32"), *types)
    for count in (0, 1, 5, 64):
        a, z = bytes_of(np.uint8, 3, 128, count), np.arange(count, dtype=np.uint8)
        np.testing.assert_array_equal(model(a, z)[0], (a.swapaxes(1, 2).astype(int) - z[:, None]) @ b)


@pytest.mark.parametrize("depth", [40, 300, 40000])
def test_matmul_of_two_inputs(depth):
    a, b = np.full((3, depth), 255, np.uint8), np.full((depth, 5), -128, np.int8)
    np.testing.assert_array_equal(compiled(lambda a, b: ops.matmul(a, b, "int32"), a, b)(a, b)[0], a.astype(int) @ b)


CONVOLUTIONS = {  # image, outputs, window, stride, pad, dilation, groups
    "stem": ((2, 3, 31, 27), 35, 7, 2, 3, 1, 1),
    "pointwise": ((1, 130, 13, 9), 70, 1, 1, 0, 1, 1),
    "three by three": ((2, 64, 15, 11), 48, 3, 1, 1, 1, 1),
    "dilated": ((1, 24, 15, 15), 33, 3, 1, 0, 2, 1),
    "grouped": ((2, 48, 9, 9), 30, 3, 1, 1, 1, 3),
    "odd groups": ((1, 15, 9, 9), 30, 3, 1, 1, 1, 3),
    "depthwise": ((1, 67, 13, 13), 67, 5, 2, 2, 1, 67),
    "groups of 4": ((1, 20, 11, 12), 20, 3, 1, 1, 1, 5),
}


@every_integer_target
@pytest.mark.parametrize(("spread", "zero_point"), [(13, 0), (18, 131), (300, 5)])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name, spread, zero_point, target):
    image, outputs, window, stride, pad, dilation, groups = CONVOLUTIONS[name]
    x, w = bytes_of(np.uint8, *image), weights_of(spread, outputs, image[1] // groups, window, window)

    def function(x):
        x = centered(x, ops.scalar(zero_point, "uint8"), 1) if zero_point else x
        return ops.conv(x, ops.constant(w), [stride] * 2, [(pad, pad)] * 2, [dilation] * 2, groups, "int32")

    expected = convolve(x.astype(int) - zero_point, w, stride, pad, dilation, groups)
    np.testing.assert_array_equal(compiled(function, x, target=target)(x)[0], expected)


@pytest.mark.parametrize("steps", [1, 2, 4])
def test_no_lane_can_overflow_once_the_outliers_are_out(steps):
    weights = weights_of(40, 2, 3, 32, 21)
    rest, table = split_outliers(weights, steps, 16)
    lanes = rest.astype(int).reshape(-1, steps, 2, 2, 21)
    assert 255 * np.maximum(lanes, 0).sum((1, 3)).max() < 2**15 >= -255 * np.minimum(lanes, 0).sum((1, 3)).min()
    whole = rest.reshape(2, 96, 21).copy()
    for panel in range(4):
        for depth, column, weight in table[table[panel] : table[panel + 1]].reshape(-1, 3):
            whole[panel // 2, depth, panel % 2 * 16 + column] += weight
    np.testing.assert_array_equal(whole.reshape(weights.shape), weights)


@every_integer_target
@pytest.mark.parametrize(
    ("dtype", "zero_point"), [(np.uint8, 0), (np.uint8, 3), (np.uint8, 254), (np.int8, -7), (np.int16, 1000)]
)
def test_quantizing_any_float_and_reading_it_back(dtype, zero_point, target):
    special = [np.nan, np.inf, -np.inf, 1e20, -1e20, -0.2, 0.49999997, 32766.5, -33000]
    x = np.array([*special, *np.arange(-300, 300, 0.5)], np.float32)

    def function(x):
        parameters = ops.scalar(1, "float32"), ops.scalar(zero_point, dtype)
        codes = ops.quantize(x, *parameters, dtype=np.dtype(dtype))
        return codes, ops.cast(codes, "float32"), ops.dequantize(codes, *parameters, dtype=np.dtype("float32"))

    expected = np.nan_to_num(np.clip(np.round(x) + zero_point, np.iinfo(dtype).min, np.iinfo(dtype).max)).astype(int)
    wanted = expected.astype(dtype), expected.astype(np.float32), (expected - zero_point).astype(np.float32)
    assert [y.tobytes() for y in compiled(function, x, target=target)(x)] == [y.tobytes() for y in wanted]


@pytest.mark.parametrize("activation", [None, "relu", "clamp"])
def test_a_residual_sum_is_requantized_without_dividing(activation):
    a, b = np.indices((256, 256), np.uint8)

    def function(a, b):
        def parameters(scale, zero_point):
            return ops.scalar(scale, "float32"), ops.scalar(zero_point, "uint8")

        a = ops.dequantize(a, *parameters(0.0371, 101), dtype=np.dtype("float32"))
        total = a + ops.dequantize(b, *parameters(0.0213, 7), dtype=np.dtype("float32"))
        limits = (ops.scalar(limit, "float32") for limit in (0, 6))
        total = {None: total, "relu": ops.relu(total), "clamp": ops.clamp(total, *limits)}[activation]
        return ops.quantize(total, *parameters(0.0437, 33), dtype=np.dtype("uint8"))

    bounds = {None: (-np.inf, np.inf), "relu": (0, np.inf), "clamp": (0, 6)}[activation]
    exact = np.clip(np.clip((a - 101.0) * 0.0371 + (b - 7.0) * 0.0213, *bounds) / 0.0437 + 33, 0, 255)
    assert "div:" not in show(trace(function, a, b), "fused")
    assert np.abs(compiled(function, a, b)(a, b)[0] - exact).max() <= 0.5001


def rounded(x, size):
    blocks = x.reshape(len(x), -1, size)
    top = abs(blocks).max(-1, keepdims=True)
    return (np.round(blocks * (np.float32(127) / top)) * (top / np.float32(127))).reshape(x.shape)


@every_integer_target
@pytest.mark.parametrize(
    ("rows", "bits", "size", "rounds", "is_symmetric"),
    [
        (1, 4, 32, True, True),
        (101, 4, 32, True, False),
        (7, 4, 128, True, False),
        (13, 2, 16, True, True),
        (1, 4, 32, False, False),
        (101, 8, 64, False, True),
        (5, 2, 16, False, False),
    ],
)
def test_weights_in_blocks(rows, bits, size, rounds, is_symmetric, target):
    random, depth, columns = np.random.default_rng(0), 640, 75
    x, codes = normal(rows, depth), random.integers(2**bits, size=(depth, columns), dtype=np.uint8)
    x[0, :size], codes[:size, 0] = 1, 2**bits - 1
    scale = (normal(depth // size, columns) / 50).astype(np.float16 if bits == 2 else np.float32)
    zero = np.uint8(2 ** (bits - 1)) if is_symmetric else random.integers(2**bits, size=scale.shape, dtype=np.uint8)

    def function(x):
        return ops.tanh(ops.block_matmul(x, *map(ops.constant, (codes, scale, zero)), bits=bits, rounds=rounds))

    weight = (codes.reshape(-1, size, columns) - np.broadcast_to(zero, scale.shape)[:, None].astype(float)) * scale[
        :, None
    ]
    expected = np.tanh((rounded(x, size) if rounds else x) @ weight.reshape(codes.shape))
    assert f"{bits}-bit blocks" in show(trace(function, x), "fused", target=target)
    assert_results(compiled(function, x, target=target)(x), expected, tolerance=1e-4)


def test_rounded_rows_that_vary_in_number_or_are_not_finite():
    codes, scale = (np.arange(64 * 20).reshape(64, 20) % 13).astype(np.uint8), np.full((2, 20), 0.25, np.float32)
    constants = codes, scale, np.uint8(8)
    type = TensorType((symbol("rows"), 64))
    model = gw.compile(trace(lambda x: ops.block_matmul(x, *map(ops.constant, constants), bits=4, rounds=True), type))
    for rows in (3, 4, 70):
        x = normal(rows, 64)
        expected = rounded(x, 32) @ ((codes - 8.0) / 4)
        x[0], x[1, 5], x[2, 40] = 0, np.nan, np.inf
        expected[0], expected[1:3] = 0, np.nan
        assert_results(model(x), expected)
