"""Quantised weights stay integers from a reader to a writer, and their names keep working."""

import numpy as np
import onnx
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.ir import TensorType
from graphweld.ir.types import F16, F32, I8, I32, U8
from graphweld.passes.mixed_precision import to_half
from graphweld.passes.pipeline import lower
from tests.formats.onnx.peer import model_of, node_of, peer, read
from tests.graphs import assert_close, normal, trace

RNG = np.random.default_rng(0)
K, N = 128, 96
X, SCALES = normal(3, K), RNG.uniform(0.01, 0.02, (K // 32, N)).astype(F32)
NIBBLES = RNG.integers(-8, 8, (K, N), I8)


def int4_model():
    nodes = "w = DequantizeLinear<axis=0, block_size=32>(q, s) y = MatMul(x, w)"
    model = model_of(f"g (float[3, {K}] x) => (float[3, {N}] y) {{ {nodes} }}", 21, s=SCALES)
    model.graph.initializer.append(
        onnx.helper.make_tensor("q", onnx.TensorProto.INT4, [K, N], NIBBLES.ravel().tolist())
    )
    return model, [X]


def packed_model(bits):
    weight = RNG.integers(0, 256, (N, K // 32, 4 * bits), U8)
    return node_of("com.microsoft.MatMulNBits", [X, [weight], [SCALES.T.ravel()]], K=K, N=N, bits=bits, block_size=32)


def integer_model():
    x, zeros = RNG.integers(0, 256, (3, K), U8), RNG.integers(-3, 3, N, I8)
    return node_of("MatMulInteger", [x, [NIBBLES], [np.array(9, U8)], [zeros]])


def constant_bytes(graph):
    return sum(node.attrs["value"].nbytes for node in graph.body.nodes if node.op is ops.constant)


def stored(graph, folder):
    gw.compile(graph, threads=1).save(folder / "model.gwm")
    return gw.load(folder / "model.gwm")


@pytest.mark.parametrize(
    ("source", "bits"), [(int4_model(), 4), (packed_model(2), 2), (packed_model(4), 4), (integer_model(), 8)]
)
def test_weights_stay_narrow(source, bits, tmp_path):
    model, arrays = source
    graph, (expected,) = read(model), peer(model)(*arrays)
    for form in (graph, gw.optimize(graph), stored(graph, tmp_path)):
        assert constant_bytes(form) < K * N * bits // 8 + SCALES.nbytes + 100
        assert_close(gw.interpret(form, *arrays)[0], expected)
    assert_close(gw.compile(graph, threads=1)(*arrays)[0], expected)
    gw.save(graph, tmp_path / "again.onnx")
    assert_close(peer(tmp_path / "again.onnx")(*arrays)[0], expected)


def test_a_packed_initializer_is_listed_and_replaced_by_its_integers(tmp_path):
    graph = read(int4_model()[0])
    paths = [tmp_path / "again.onnx", tmp_path / "again.fx"]
    for path in paths:
        gw.save(graph, path)
    for form in (graph, gw.optimize(graph), stored(graph, tmp_path), *map(gw.load, paths)):
        assert_close(form.weights["q"], NIBBLES)
        assert_close(gw.interpret(form.bind({"q": -NIBBLES}), X)[0], X @ (-NIBBLES * SCALES.repeat(32, 0)))


BLOCKWISE = """func main<ios18>(tensor<fp16, [1, 2]> x) {
    tensor<fp16, [2, 4]> w = constexpr_blockwise_shift_scale(
        data = tensor<int8, [2, 4]>([[1, 2, 3, 4], [5, 6, 7, -8]]), scale = tensor<fp16, [2, 2]>([[1, 2], [3, 4]]));
    tensor<fp16, [1, 4]> y = matmul(x = x, y = w);
} -> (y);"""


def test_a_core_ml_weight_keeps_the_name_of_its_result():
    graph, x = gw.loads(BLOCKWISE), np.ones((1, 2), F16)
    assert graph.weights["w"].tolist() == [[1, 2, 6, 8], [15, 18, 28, -32]]
    assert any(node.op is ops.dequantize for node in gw.optimize(graph).body.nodes)
    for replaced in (graph.bind({"w": np.ones((2, 4))}), gw.loads(BLOCKWISE, weights={"w": np.ones((2, 4))})):
        assert gw.interpret(replaced, x)[0].tolist() == [[2] * 4]
    assert gw.interpret(gw.grad(graph, wrt="w"), x)[-1].tolist() == [[1] * 4] * 2
    assert "constexpr_blockwise_shift_scale" in gw.dumps(graph, "mil")


def test_lowering_expands_a_weight_once_and_to_its_own_type():
    def layer(x):
        return x @ ops.dequantize(ops.constant(NIBBLES), ops.constant(np.ones((K, N), F16)), dtype=F16)

    lowered = lower(trace(layer, X.astype(F16)))
    assert [node.output.type for node in lowered.body.nodes if node.op is ops.constant] == [TensorType((K, N), F16)]


@pytest.mark.parametrize(
    ("dialect", "ties_away", "operators"),
    [
        ("onnx", False, [b"QuantizeLinear", b"DequantizeLinear"]),
        ("mil", False, [b"= quantize(", b"= dequantize("]),
        ("relay", True, [b"qnn.quantize(", b"qnn.dequantize("]),
    ],
)
def test_a_dialect_gets_its_own_operators(dialect, ties_away, operators, tmp_path):
    def pair(x):
        scale, zero = ops.constant([0.5, 0.25], F32, name="scale"), ops.constant([3, -4], I8)
        integers = ops.quantize(x, scale, zero, dtype=I8, axis=0, ties_away=ties_away)
        return ops.dequantize(integers, scale, zero, dtype=F32, axis=0)

    x, paths = np.float32([[1.25, -0.25, 99], [0.375, 0.1, -99]]), [tmp_path / folder / "model" for folder in "ab"]
    expected = np.float32([[1.5, -0.5, 62] if ties_away else [1, 0, 62], [0.5, 0, -31]])
    gw.save(trace(pair, x), paths[0], dialect)
    gw.save(again := gw.load(paths[0]), paths[1], dialect)
    assert all(operator in paths[0].read_bytes() for operator in operators)
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert_close(gw.interpret(again, x)[0], expected)
    if dialect == "onnx":
        assert_close(peer(paths[0])(x)[0], expected)
    if dialect == "mil":  # coremltools checks each operation's operands
        writer_tests = pytest.importorskip("tests.formats.mil.test_writer")
        writer_tests.check(trace(pair, x), [x], tmp_path)
        writer_tests.check(gw.loads(BLOCKWISE), [np.ones((1, 2), F16)], tmp_path / "blockwise")


@pytest.mark.parametrize(("shape", "attributes"), [((5,), {"axis": 1}), ((K, 3), {"axis": 1, "block_size": 16})])
def test_a_scale_that_does_not_fit_is_refused(shape, attributes):
    with pytest.raises(gw.Error, match="does not fit") as caught:
        read(node_of("DequantizeLinear", [NIBBLES, np.ones(shape, F32)], opset=21, **attributes)[0])
    assert caught.value.where.name == "y0"


def test_integer_products_are_exact_in_their_accumulator():
    a, b = np.full((2, 999), 255, U8), np.full((999, 3), -128, I8)
    graph = trace(lambda a, b: ops.matmul(a, b, accumulator=I32), a, b)
    assert [node.op for node in gw.optimize(graph).body.nodes] == [ops.matmul]
    assert_close(gw.compile(graph, threads=1)(a, b)[0], np.full((2, 3), 255 * -128 * 999, I32))


def test_integer_sums_are_scaled_in_float32_under_mixed_precision():
    a, b = np.full((2, 999), 255, U8), np.full((999, 3), -128, I8)
    graph = trace(lambda a, b: ops.cast(ops.matmul(a, b, accumulator=I32), F32) * 2.0**-12, a, b)
    assert_close(gw.interpret(to_half(graph), a, b)[0], np.full((2, 3), 255 * -128 * 999 / 4096, F32))
