"""Sizes from scales, and the pixels that a resize picks, against the frameworks that define them."""

import io
import math

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.formats.common import scaled_size
from graphweld.ir import TensorType, symbol
from graphweld.ir.types import F32, F64
from tests.formats.onnx.peer import assert_agrees, model_of, peer, read
from tests.formats.writing.peers import DIALECTS, run_outside
from tests.graphs import assert_close, normal, trace

torch = pytest.importorskip("torch")
interpolate = torch.nn.functional.interpolate

N = symbol("n")


def ramp(*shape):
    return np.arange(math.prod(shape), dtype=np.float32).reshape(shape)


def exported(function, *shape):
    """The graph of a function whose input may have any width."""
    module = type("Function", (torch.nn.Module,), {"forward": lambda _, x: function(x)})()
    variable = ({len(shape) - 1: torch.export.Dim.AUTO},)
    torch.export.save(torch.export.export(module, (torch.ones(shape),), dynamic_shapes=variable), file := io.BytesIO())
    return gw.loads(file.getvalue())


@pytest.mark.parametrize("dtype", [F32, F64])
def test_a_variable_size_is_scaled_as_floats_scale_it(dtype):
    scales = [float(dtype.type(x)) for x in (*np.arange(1, 40) / 20, 1 / 3, 1 / 49, 1 / 300, 10 / 3, 2**0.5, 7)]
    graph = trace(lambda x: [ops.scalar(scaled_size(N, s, dtype), "int64") for s in scales], TensorType((N, 0)))
    model = gw.compile(graph)
    for n in (*range(1000), *range(15_000, 2_000_000, 2450)):
        assert [*model(np.empty((n, 0), F32))] == [int(dtype.type(n) * dtype.type(scale)) for scale in scales], n


@pytest.mark.parametrize(
    ("scale", "width", "expected"), [(1.1, 16_000, 17_600), (0.6, 720, 432), (1 / 300, 900, 3), (0.7, 90, 62)]
)
def test_an_exported_resize_of_any_width(scale, width, expected, tmp_path):
    graph, x = exported(lambda x: interpolate(x, scale_factor=scale), 1, 1, 1200), ramp(1, 1, width)
    theirs = interpolate(torch.tensor(x), scale_factor=scale).numpy()
    assert theirs.shape == (1, 1, expected)
    np.testing.assert_array_equal(gw.compile(graph)(x)[0], theirs)
    for dialect in DIALECTS:
        np.testing.assert_array_equal(run_outside(graph, dialect, [x], tmp_path)[0], theirs)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear"])
@pytest.mark.parametrize("options", [{"scale_factor": 1.004}, {"scale_factor": 2.05}, {"size": 41}, {"size": 141}])
def test_pytorch_picks_the_same_pixels(mode, options):
    graph = exported(lambda x: interpolate(x, mode=mode, **options), 1, 1, 2, 50)
    for width in (2, 6, 10, 14, 19, 126, 127, 200):
        x = normal(1, 1, 2, width)
        assert_close(gw.interpret(graph, x)[0], interpolate(torch.tensor(x), mode=mode, **options).numpy(), 1e-4)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.float32])
def test_a_range_of_fractions_has_the_length_of_pytorchs(dtype):
    def function(x):
        return torch.arange(0.5, x.shape[-1], 1.5, dtype=dtype)

    graph = exported(function, 50)
    for x in (ramp(5), ramp(91)):
        np.testing.assert_array_equal(gw.interpret(graph, x)[0], function(x).numpy())


@pytest.mark.parametrize("width", ["w", None])
@pytest.mark.parametrize(("scale", "extent", "count"), [(0.2, 30, 6), (1.3, 90, 116), (0.7, 10, 7), (10 / 3, 3, 10)])
def test_onnx_scales_are_float32(scale, extent, count, width):
    resize = 'Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, "", s)'
    text = f"g (float[1, 1, {width or extent}] x) => (float[] y) {{ y = {resize} }}"
    graph = assert_agrees(model_of(text, s=np.float32([1, 1, scale])), [ramp(1, 1, extent)])
    (narrow,), (wide,) = (gw.interpret(graph, ramp(1, 1, extent), precision=p) for p in ("default", "float64"))
    assert narrow.shape == (1, 1, count)
    np.testing.assert_array_equal(wide, narrow)


def test_a_loop_stacks_rows_of_a_scaled_size():
    body = 'step (float[1, w] row) => (float[] scaled) { scaled = Resize(row, "", s) }'
    text = f"g (float[n, 1, w] x) => (float[] y) {{ y = Scan<num_scan_inputs = 1, body = {body}>(x) }}"
    assert_agrees(model_of(text, s=np.float32([1, 0.7])), [normal(3, 1, 10)], [normal(2, 1, 33)])


@pytest.mark.parametrize("transform", ["asymmetric", "align_corners", "half_pixel", "half_pixel_symmetric"])
@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_onnx_runtime_picks_the_same_pixels(transform, rounding):
    resize = f'Resize<coordinate_transformation_mode = "{transform}", nearest_mode = "{rounding}">'
    text = f"""g (float[w] x, int64[1] size) => (float[] y, float[] z, float[] same) {{
        y = {resize}(x, "", "", size)  z = {resize}(x, "", s)  same = {resize}(x, "", near_one) }}"""
    model = model_of(text, 19, s=np.float32([0.3]), near_one=np.float32([1.04]))
    graph, theirs = read(model), peer(model)
    for width, size in [(14, 46), (26, 22), (20, 6), (30, 82), (6, 1), (111, 45)]:
        for ours, expected in zip(gw.interpret(graph, ramp(width), [size]), theirs(ramp(width), np.array([size]))):
            np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize(("scale", "extent", "count"), [(1.3, 90, 116), (0.7, 10, 7), (10 / 3, 3, 10)])
@pytest.mark.parametrize("width", ["?", None])
def test_core_ml_scales_are_float32(scale, extent, count, width):
    """The counts are those that coremltools infers."""
    text = f"""program(1.0) {{ func main<ios16>(tensor<fp32, [1, 1, 1, {width or extent}]> x) {{
        tensor<fp32, []> s = const()[name = tensor<string, []>("s"), val = tensor<fp32, []>({scale.hex()})];
        tensor<fp32, [1, 1, 1, ?]> y = upsample_nearest_neighbor(scale_factor_width = s, x = x);
    }} -> (y); }}"""
    assert gw.interpret(gw.loads(text), ramp(1, 1, 1, extent))[0].shape == (1, 1, 1, count)


def test_a_fraction_of_a_size_is_written_to_core_ml_within_32_bits(tmp_path):
    graph = trace(lambda x: ops.scalar(N * 441 // 160, "int32"), TensorType((N,)))
    gw.save(graph, tmp_path / "model.mil", "mil")
    # With the size as data, the program's own int32 arithmetic runs.
    text = (tmp_path / "model.mil").read_text().replace("shape(x = x", "identity(x = x")
    text = text.replace("tensor<fp32, [?]>", "tensor<int32, [1]>")
    assert gw.interpret(gw.loads(text), np.int32([9_600_007]))[0] == 9_600_007 * 441 // 160


@pytest.mark.parametrize(
    "operation",
    [
        "MaxPool<kernel_shape = [3], strides = [4], dilations = [2]>",
        "AveragePool<kernel_shape = [5], strides = [4]>",
        "AveragePool<kernel_shape = [7], strides = [4], pads = [1, 1]>",
        "LpPool<kernel_shape = [5], strides = [4]>",
    ],
)
def test_a_pool_over_less_than_its_window_is_never_silently_empty(operation):
    def model(width):
        return model_of(f"g (float[1, 2, {width}] x) => (float[] y) {{ y = {operation}(x) }}")

    for width in (2, 4):
        assert_agrees(model(width), [normal(1, 2, width)])
        graph = read(model("w"))
        with pytest.raises(gw.InputError, match="smaller than the window"):
            gw.interpret(graph.with_body(graph.body), normal(1, 2, width))  # which cannot be read again for this size
