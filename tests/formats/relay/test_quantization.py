import numpy as np
import pytest
import torch
import torch.nn.functional as F

import graphweld as gw
from tests.formats.relay.test_operations import run
from tests.passes.checking import assert_narrow

RNG = np.random.default_rng(0)


def int8(*shape):
    return RNG.integers(-128, 128, shape).astype(np.int8)


@pytest.mark.parametrize(("rounding", "expected"), [("UPWARD", [-1, 0, 2, 3, 127]), ("TONEAREST", [-2, -1, 2, 3, 127])])
def test_requantize_rounds_ties_as_told(rounding, expected):
    program = f'qnn.requantize(%a, 0.5f, 2, 1f, 1, rounding="{rounding}", out_dtype="int8")'
    assert run(program, np.int32([-3, -1, 3, 5, 999]))[0].tolist() == expected


def test_requantize_by_channel():
    x, scales = RNG.integers(-9999, 9999, (3, 50)).astype(np.int32), np.float32([1e-3, 0.0371, 3e-7])
    (found,) = run('qnn.requantize(%a, %b, 0, 0.7f, -5, axis=0, out_dtype="int8")', x, scales)
    exact = x * (scales.astype(float) / float(np.float32(0.7)))[:, None]
    np.testing.assert_array_equal(found, np.clip(np.floor(exact + 0.5) - 5, -128, 127))


def test_quantize_and_dequantize():
    program = '%0 = qnn.quantize(%a, 0.5f, 10, out_dtype="uint8");\n(%0, qnn.dequantize(%0, 0.5f, 10))'
    codes, values = run(program, np.float32([-9, -0.25, 0.25, 1.1, 500]))
    assert (codes.tolist(), values.tolist()) == ([0, 9, 11, 12, 255], [-5, -0.5, 0.5, 1, 122.5])


def test_a_convolution_pads_with_the_zero_point():
    x, w, zeros = int8(1, 5, 5, 2), int8(3, 3, 2, 4), np.int32([1, -2, 3, 0])
    layouts = 'data_layout="NHWC", kernel_layout="HWIO", out_dtype="int32"'
    (found,) = run(f"qnn.conv2d(%a, %b, 7, %c, 1f, 1f, padding=[1, 1], {layouts})", x, w, zeros)
    image, kernel = torch.tensor(x - 7.0).permute(0, 3, 1, 2), torch.tensor(w - zeros * 1.0).permute(3, 2, 0, 1)
    np.testing.assert_array_equal(found, F.conv2d(image, kernel, padding=1).permute(0, 2, 3, 1))


def test_products():
    a, b = int8(2, 3, 5), int8(2, 4, 5)
    wanted = (a + 3.0) @ (b - 2.0).swapaxes(1, 2)
    np.testing.assert_array_equal(run('qnn.batch_matmul(%a, %b, -3, 2, 1f, 1f, out_dtype="int32")', a, b)[0], wanted)
    np.testing.assert_array_equal(run("qnn.dense(%a, %b, -3, 2, 1f, 1f, units=4)", a[0], b[0])[0], wanted[0])


@pytest.mark.parametrize(("name", "function"), [("add", np.add), ("subtract", np.subtract), ("mul", np.multiply)])
def test_arithmetic_is_within_a_step_of_the_real_result(name, function):
    a, b = int8(99), int8(99)
    (found,) = run(f"qnn.{name}(%a, %b, 0.02f, 3, 0.03f, -4, 0.05f, 7)", a, b)
    assert found.dtype == np.int8
    assert np.abs(found - np.clip(function((a - 3.0) * 0.02, (b + 4.0) * 0.03) / 0.05 + 7, -128, 127)).max() <= 1


def test_concatenate_brings_parts_to_one_scale():
    program = "qnn.concatenate((%a, %b), (1f, 2f), (0, 1), 1f, 5, axis=0)"
    assert run(program, np.int8([1, 2]), np.int8([3, 100]))[0].tolist() == [6, 7, 9, 127]


def test_fixed_point_multiply():
    program = f"fixed_point_multiply(%a, multiplier={3 << 29}, shift=-1)"  # by 0.375
    assert run(program, np.int32([4, -4, 100]))[0].tolist() == [2, -1, 38]


@pytest.mark.parametrize("weight_zero", [0, 5])
@pytest.mark.parametrize("is_conv", [False, True])
def test_a_compiled_layer_multiplies_bytes_and_requantizes_in_fixed_point(is_conv, weight_zero):
    x, w, bias = int8(1, 6, 6, 64), int8(3, 3, 64, 128), RNG.integers(-9999, 9999, 128).astype(np.int32)
    options = 'padding=[1, 1], data_layout="NHWC", kernel_layout="HWIO"'
    image, kernel = torch.tensor(x - 7.0).permute(0, 3, 1, 2), torch.tensor(w * 1.0 - weight_zero).permute(3, 2, 0, 1)
    sums = F.conv2d(image, kernel, padding=1).permute(0, 2, 3, 1).numpy()
    if not is_conv:
        x, w, options = int8(4, 576), int8(128, 576), "units=128"
        sums = (x - 7.0) @ (w.T * 1.0 - weight_zero)
    text = f"""fn (%x, %w, %b) {{
      %0 = qnn.{"conv2d" if is_conv else "dense"}(%x, %w, 7, {weight_zero}, 1f, 1f, {options}, out_dtype="int32");
      qnn.requantize(add(%0, %b), 3f, 0, 8192f, -5, out_dtype="int8")
    }}"""
    graph = gw.loads(text, shapes={"x": (x.shape, x.dtype)}, weights={"w": w, "b": bias})
    expected = np.clip(np.floor((sums + bias) * 3 / 8192 + 0.5) - 5, -128, 127).astype(np.int8)
    assert_narrow(graph, w.nbytes + bias.nbytes, "integer", [x], [expected], 0)
