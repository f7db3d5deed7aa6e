"""ONNX Runtime's tools quantise the models, and faults are planted in their scales and zero points."""

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.explain.checking import check
from graphweld.explain.diffing import Feed
from graphweld.explain.frameworks import diff_against
from graphweld.explain.quantization import unrounded
from graphweld.interpreter import Interpreter
from graphweld.ir.types import F32, U8
from tests.explain.planted import graphweld, plant, report, written
from tests.graphs import trace

quantization = pytest.importorskip("onnxruntime.quantization")

NETWORK = """(float[16,64] x) => (float[16,64] y) {
    p = MatMul(x, u) q = Add(p, b) r = Relu(q) s = MatMul(r, v) t = Tanh(s) y = MatMul(t, w) }"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def quantized(form):
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    u, v, w, b = np.random.default_rng(0).standard_normal((4, 64, 64), np.float32) / 8
    source, samples = written("float.onnx", NETWORK, u=u, v=v, w=w, b=b[0]), iter([{"x": 8 * b[:16]}])

    class Calibration(quantization.CalibrationDataReader):
        def get_next(self):
            return next(samples, None)

    options = {"per_channel": True, "reduce_range": True}
    if form == "dynamic":
        quantization.quantize_dynamic(source, "q.onnx", **options)
    elif form == "blocks":
        quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True, accuracy_level=4)
        quantizer.process()
        quantizer.model.save_model_to_file("q.onnx")
    else:
        options |= {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(source, "q.onnx", Calibration(), **options)
    return "q.onnx"


@pytest.mark.parametrize("form", ["dynamic", "blocks", "QDQ", "QOperator"])
def test_quantisation_is_no_fault(form):
    file = quantized(form)
    assert report("diff", "float.onnx", file, "--random", status=1)["cause"] == "quantization"
    assert "the cause is quantisation" in graphweld("diff", file, "float.onnx", "--random", status=1).stdout
    assert report("diff", file, "--against", "onnxruntime", "--random")["ok"]
    assert report("run", file, "--check", "--random")["check"]["ok"]


@pytest.mark.parametrize("form", ["dynamic", "blocks", "QDQ"])
def test_without_its_rounding_a_quantised_model_is_the_float_one(form):
    rounded, exact = gw.load(quantized(form)), gw.load("float.onnx")
    x = np.random.default_rng(1).normal(1, 3, (16, 64)).astype(F32)  # beyond the calibrated range
    np.testing.assert_allclose(*gw.interpret(unrounded(rounded, exact), x), *gw.interpret(exact, x), atol=1e-4)


@pytest.mark.parametrize(
    ("form", "kind", "index", "operand", "change"),
    [
        ("dynamic", "MatMulInteger", 1, 3, lambda zero: zero + 3),
        ("dynamic", "Mul", 1, 1, lambda scale: scale * 1.2),
        ("blocks", "MatMulNBits", 1, 2, lambda scale: scale * 1.2),
        ("QDQ", "DequantizeLinear", 1, 1, lambda scale: scale * 1.2),
        ("QDQ", "QuantizeLinear", 1, 1, lambda scale: scale * 1.2),
        ("QDQ", "QuantizeLinear", 1, 2, lambda zero: zero + 9),
    ],
)
def test_a_wrong_scale_or_zero_point_is_a_fault(form, kind, index, operand, change):
    plant(quantized(form), "wrong.onnx", kind, index, operand, change)
    found = report("diff", "float.onnx", "wrong.onnx", "--random", status=1)
    assert found["cause"] == "fault" and found["divergence"]


def half_up(x, scale, zero_point):
    return np.floor(x / scale + 0.5) + zero_point


RULES = {
    "tie": (half_up, True),
    "scale": (lambda x, scale, zero_point: half_up(x, scale * 1.01, zero_point), False),
    "zero point": (lambda x, scale, zero_point: half_up(x, scale, zero_point + 1), False),
    "truncation": (lambda x, scale, zero_point: np.floor(x / scale) + zero_point, False),
}
X = np.arange(400, dtype=np.float32) / 8  # every fourth is a tie


@pytest.mark.parametrize(("rule", "ok"), RULES.values(), ids=RULES)
def test_check_allows_only_ties_to_round_the_other_way(rule, ok):
    def network(x):
        parameters = ops.scalar(0.5, F32), ops.scalar(3, U8)
        return ops.sin(ops.dequantize(ops.quantize(x, *parameters, dtype=U8), *parameters, dtype=F32))

    class Altered(Interpreter):
        def run_node(self, node, operands):
            return [rule(*operands).astype(U8)] if node.op is ops.quantize else super().run_node(node, operands)

    def compile(graph):
        return lambda inputs: Altered("default").run(graph.body, list(inputs.values()))

    graph = trace(network, X)
    verdict = check(graph, {"x0": X}, compile(graph)({"x0": X}), compile)
    assert (verdict.ok, len(verdict.near_ties)) == (ok, ok)


@pytest.mark.parametrize(("rule", "ok"), RULES.values(), ids=RULES)
def test_a_peer_may_round_only_ties_the_other_way(rule, ok):
    text = "(float[400] x) => (float[400] y) { q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) y = Sin(d) }"
    graph = gw.load(written("m.onnx", text, s=np.float32(0.5), z=np.uint8(3)))
    codes = rule(X, 0.5, 3).astype(U8)
    real = (codes - np.float32(3)) / 2
    tensors = {"q": codes, "d": real, "y": np.sin(real)}
    result = diff_against(graph, lambda *_: ([tensors["y"]], tensors), Feed(lambda step: {"x": X}), None)
    assert (result.ok, result.cause) == (ok, "quantization" if ok else "fault")
    assert ok or result.divergence.a[0].name == "q"


def test_our_own_scale_for_each_row_is_no_fault():
    weights = np.random.default_rng(0).standard_normal((128, 96), np.float32)
    source = written("float.onnx", "(float[4,128] x) => (float[4,96] y) { y = MatMul(x, w) }", w=weights)
    gw.save(gw.quantize(gw.load(source)), "q.onnx")
    assert report("diff", "float.onnx", "q.onnx", "--random", status=1)["cause"] == "quantization"
