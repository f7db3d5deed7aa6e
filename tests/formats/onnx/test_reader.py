import numpy as np
import onnx
import pytest

import graphweld as gw
from graphweld import onnx_backend
from graphweld.ir import symbol
from tests.formats.onnx.peer import assert_agrees, model_of, node_of, read
from tests.graphs import normal

HEADS = """g (float[batch, length, 6] x) => (float[] y, int64[] steps) {
    shape = Shape(x)
    one = Constant<value_int = 1>()
    zero = Constant<value_int = 0>()
    length = Gather(shape, one)
    steps = Range(zero, length, one)
    lead = Shape<end = 2>(x)
    tail = Constant<value_ints = [2, -1]>()
    target = Concat<axis = 0>(lead, tail)
    heads = Reshape(x, target)
    keep = Constant<value_ints = [-1, -1, -1, -1]>()
    sizes = Shape(heads)
    is_kept = Equal(sizes, keep)
    wanted = Where(is_kept, keep, sizes)
    wide = Expand(bias, wanted)
    y = Add(heads, wide)
}"""


def test_arithmetic_on_shapes_is_done_while_reading():
    graph = assert_agrees(model_of(HEADS, bias=normal(3)), [normal(2, 5, 6)], [normal(1, 33, 6)])
    assert graph.outputs["y"].shape == (symbol("batch"), symbol("length"), 2, 3)
    assert graph.outputs["steps"].shape == (symbol("length"),)
    assert not any(node.has_effect for node in graph.body.walk())


def test_options_fix_sizes_replace_weights_and_choose_outputs():
    x, bias = normal(1, 2, 6), np.float32([1, 2, 3])
    graph = read(model_of(HEADS, bias=normal(3)), shapes={"x": x.shape}, weights={"bias": bias}, outputs=["y", "lead"])
    y, lead = gw.interpret(graph, x)
    np.testing.assert_array_equal(y, x.reshape(1, 2, 2, 3) + bias)
    assert lead.tolist() == [1, 2]


def test_a_replaced_initializer_decides_shapes():
    model = model_of("g (float[6] x) => (float[] y) { y = Reshape(x, s) }", s=[2, 3])
    assert read(model, weights={"s": np.array([3, 2])}).outputs["y"].shape == (3, 2)


def test_sizes_may_come_from_data():
    model = model_of("""g (float[12] x, int64[2] s, int64[1] a, int64[1] b) => (float[] y, float[] z, float[] top) {
        y = Reshape(x, s)
        z = Slice(x, a, b)
        top, places = TopK(x, a)
    }""")
    calls = [([3, -1], [2], [-3]), ([2, 6], [5], [99]), ([0, 1], [4], [1])]
    assert_agrees(model, *([normal(12), *map(np.array, call)] for call in calls))


def test_an_attribute_that_comes_from_data_names_the_input_to_fix():
    model = model_of("g (float[2, 3] x, int64[1] axes) => (float[] y) { y = ReduceSum(x, axes) }")
    with pytest.raises(gw.UnsupportedError, match=r"(?s)y = ReduceSum.*Fix the value of axes"):
        read(model)
    assert read(model, weights={"axes": [1]}).outputs["y"].shape == (2, 1)


def test_functions_take_attributes_and_call_each_other():
    model = model_of("""g (float[n] x) => (float[n] y) { a = own.Twice<slope = 0.5>(x) y = own.Leak(a) }
        <domain: "own", opset_import: ["" : 18]> Leak <slope: float = 0.25> (x) => (y) {
            y = LeakyRelu<alpha: float = @slope>(x) }
        <domain: "own", opset_import: ["own" : 1]> Twice <slope> (x) => (y) {
            a = own.Leak<slope: float = @slope>(x) y = own.Leak<slope: float = @slope>(a) }""")
    assert gw.interpret(read(model), np.float32([-16, 3]))[0].tolist() == [-1, 3]


def test_a_function_that_calls_itself_is_refused():
    model = model_of("""g (float[2] x) => (float[2] y) { y = own.F(x) }
        <domain: "own", opset_import: ["own" : 1]> F (x) => (y) { y = own.F(x) }""")
    with pytest.raises(gw.ReadError, match="nests too deeply"):
        read(model)


def test_unknown_operations_are_listed_together():
    with pytest.raises(gw.UnsupportedError, match=r"own\.A \(node a\), Bogus \(node y\)"):
        read(model_of("g (float[2] x) => (float[2] y) { a = own.A(x) y = Bogus(a) }"))


def test_softmax_before_opset_13_covers_all_later_axes():
    assert_agrees(*node_of("Softmax", [normal(2, 3, 4)], opset=11))


def test_four_bit_weights_are_dequantised_but_arithmetic_on_them_is_refused():
    model = model_of("g (float[3] x) => (float[3] y) { w = DequantizeLinear(q, s) y = Mul(x, w) }", 21, s=np.float32(2))
    model.graph.initializer.append(onnx.helper.make_tensor("q", onnx.TensorProto.INT4, [3], [-8, 7, 1]))
    assert gw.interpret(read(model), np.ones(3, np.float32))[0].tolist() == [-16, 14, 2]
    model.graph.node[0].CopyFrom(onnx.helper.make_node("QuantizeLinear", ["x", "s", "q"], ["w"]))
    with pytest.raises(gw.UnsupportedError, match="Mul on 2- or 4-bit"):
        read(model)


def test_an_input_with_a_sparse_initializer_is_a_weight():
    model = model_of("g (float[3] x, float[3] w) => (float[3] y) { y = Add(x, w) }")
    parts = onnx.numpy_helper.from_array(np.float32([5]), "w"), onnx.numpy_helper.from_array(np.int64([1]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [3]))
    x, w = np.float32([1, 2, 3]), np.float32([10, 20, 30])
    graph = assert_agrees(model, [x])
    with pytest.raises(gw.InputError, match="w"):
        gw.interpret(graph, {"x": x, "w": w})
    assert gw.interpret(read(model, weights={"w": w}), x)[0].tolist() == [11, 22, 33]
    assert onnx_backend.run_model(model, [x])[0].tolist() == [1, 7, 3]
    assert onnx_backend.run_model(model, {"x": x, "w": w})[0].tolist() == [11, 22, 33]


def test_the_later_of_two_initializers_counts():
    model = model_of("g (float[3] x) => (float[3] y) { y = Add(x, w) }", w=normal(3))
    model.graph.initializer.append(onnx.numpy_helper.from_array(-normal(3), "w"))
    assert_agrees(model, [normal(3)])
