"""Quantised operators that are read and written again, against ONNX Runtime and exact sums."""

import numpy as np
import onnx
import onnxruntime
import pytest

import graphweld as gw
from tests.formats.onnx.peer import model_of, node_of, peer, read
from tests.graphs import assert_close, normal


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.asarray(np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape), dtype)


def rewritten(model, folder):
    gw.save(read(model), path := folder / "again.onnx")
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    return onnx.load(path).graph, lambda *xs: session.run(None, {it.name: x for it, x in zip(session.get_inputs(), xs)})


@pytest.mark.parametrize("given", [np.uint8, np.int8])
@pytest.mark.parametrize(("stored", "shrink"), [(np.uint8, 1), (np.int8, 1), (np.int8, 2)])
@pytest.mark.parametrize("columns", [None, (), (40,)])
def test_integer_products_stay_exact(given, stored, shrink, columns, tmp_path):
    x, weight = integers(given, 5, 128), integers(stored, 128, 40) // shrink
    zeros = (given(0), stored(0)) if columns is None else (given(3), integers(stored, *columns))
    model, _ = node_of("MatMulInteger", [x, [weight], *([zero] for zero in zeros if columns is not None)])
    graph, run = rewritten(model, tmp_path)
    assert columns or "MatMulInteger" in {node.op_type for node in graph.node}
    assert_close(run(x)[0], (x.astype(np.int32) - zeros[0]) @ (weight.astype(np.int32) - zeros[1]))


def test_an_integer_convolution_stays_one(tmp_path):
    x, weight = integers(np.uint8, 1, 8, 6, 6), integers(np.uint8, 4, 4, 3, 3)
    model, _ = node_of("ConvInteger", [x, [weight], [np.uint8(7)], [np.uint8(99)]], pads=[1, 0, 1, 2], group=2)
    graph, run = rewritten(model, tmp_path)
    assert "ConvInteger" in {node.op_type for node in graph.node}
    assert_close(run(x)[0], peer(model)(x)[0])


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_blocks_stay_packed_and_keep_their_accuracy_level(level, has_zeros, tmp_path):
    x, zeros = normal(3, 80), [[integers(np.uint8, 70, 2)]] * has_zeros
    inputs = [x, [integers(np.uint8, 70, 3, 16)], [normal(70, 3)], *zeros]
    model, _ = node_of("com.microsoft.MatMulNBits", inputs, K=80, N=70, bits=4, block_size=32, accuracy_level=level)
    graph, run = rewritten(model, tmp_path)
    (node,) = graph.node
    assert node.op_type == "MatMulNBits" and onnx.helper.get_node_attr_value(node, "accuracy_level") == level
    assert_close(run(x)[0], peer(model)(x)[0])


@pytest.mark.parametrize("code", [onnx.TensorProto.INT4, onnx.TensorProto.UINT4])
def test_four_bits_are_written_as_four_bits(code, tmp_path):
    narrow = onnx.helper.tensor_dtype_to_np_dtype(code)
    weight, zero = (integers(np.uint8, *shape).astype(narrow) for shape in [(95, 71), (3, 71)])
    text = (
        "m (float[95, 71] x) => (float[95, 71] y) {d = DequantizeLinear<axis=0, block_size=32>(w, s, z) y = Add(x, d)}"
    )
    model, x = model_of(text, opset=21, w=weight, s=normal(3, 71), z=zero), normal(95, 71)
    graph, run = rewritten(model, tmp_path)
    assert {it.name: (it.data_type, len(it.raw_data)) for it in graph.initializer}["w"] == (code, (95 * 71 + 1) // 2)
    assert_close(run(x)[0], peer(model)(x)[0])
