"""What ONNX's own node cases leave out, against ONNX Runtime."""

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from tests.formats.onnx.peer import assert_agrees, model_of, node_of, peer, read
from tests.graphs import assert_close, normal

rng = np.random.default_rng(0)


def real(*shape):
    return rng.uniform(-1, 1, shape).astype(np.float32)


def whole(*shape, high=256, dtype=np.uint8):
    return rng.integers(0, high, shape).astype(dtype)


def scale(*shape):
    return rng.uniform(0.02, 0.04, shape).astype(np.float32)


def recurrent(gates, states=1):
    lengths, initial = np.int32([5, 2, 0]), [real(2, 3, 4) for _ in range(states)]
    return [real(5, 3, 6), [real(2, gates * 4, 6)], [real(2, gates * 4, 4)], [real(2, gates * 8)], lengths, *initial]


def quantised(*shape):
    return [whole(*shape), scale(), whole()]


BOTH = {"direction": "bidirectional", "hidden_size": 4}
MASK = np.int32([[1, 1, 1], [1, 1, 0]])
ANGLES = [real(9, 8), real(9, 8)]

CASES = [
    ("LSTM", [*recurrent(4, 2), [real(2, 12)]], 3, BOTH),
    ("LSTM", recurrent(4, 2), 3, BOTH | {"clip": 0.6, "input_forget": 1}),
    ("GRU", recurrent(3), 2, BOTH),
    ("GRU", recurrent(3), 2, BOTH | {"linear_before_reset": 1, "clip": 0.8}),
    ("RNN", recurrent(1), 2, BOTH | {"activations": ["Relu", "Tanh"]}),
    ("Slice", [real(5), *([np.array([n])] for n in (-9, -99, 0, -1))], 1, {}),
    ("Resize", [real(1, 2, 5, 6), [np.float32([1, 1, 2, 1.5])]], 1, {"opset": 10, "mode": "linear"}),
    ("Upsample", [real(1, 2, 5, 6), [np.float32([1, 1, 2, 3])]], 1, {"opset": 9}),
    ("Pad", [real(2, 3)], 1, {"opset": 10, "pads": [0, 1, 2, 0], "value": 1.5}),
    ("Clip", [real(9)], 1, {"opset": 10, "min": -0.5, "max": 0.25}),
    ("Split", [real(2, 5)], 2, {"opset": 11, "axis": 1, "split": [2, 3]}),
    ("ConvTranspose", [real(1, 4, 3, 5), real(4, 3, 3, 2)], 1, {"group": 2, "strides": [2, 3], "pads": [1, 0, 0, 1]}),
    ("MaxPool", [real(2, 3, 5, 4)], 2, {"kernel_shape": [2, 3], "strides": [2, 1], "storage_order": 1}),
    ("Det", [real(2, 5, 5)], 1, {}),
    ("MatMulInteger", [whole(3, 5), whole(5, 4), whole(), whole(4)], 1, {}),
    ("com.microsoft.BiasGelu", [real(2, 5), real(5)], 1, {}),
    ("com.microsoft.FastGelu", [real(2, 5), real(5)], 1, {}),
    ("com.microsoft.QuickGelu", [real(2, 5)], 1, {}),
    ("com.microsoft.FusedMatMul", [real(2, 3, 5), real(2, 4, 5)], 1, {"alpha": 0.5, "transB": 1}),
    ("com.microsoft.SkipLayerNormalization", [real(2, 3, 8), real(2, 3, 8), real(8), real(8), real(8)], {0, 3}, {}),
    ("com.microsoft.SkipSimplifiedLayerNormalization", [real(2, 3, 8), real(2, 3, 8), real(8)], {0, 3}, {}),
    (
        "com.microsoft.EmbedLayerNormalization",
        [whole(2, 3, high=9, dtype=np.int32), MASK, real(9, 8), real(5, 8), real(2, 8), real(8), real(8), MASK],
        2,
        {},
    ),
    ("com.microsoft.DynamicQuantizeMatMul", [real(3, 5), whole(5, 4), scale(4), whole(4), real(4)], 1, {}),
    ("com.microsoft.MatMulNBits", [real(3, 40), [whole(5, 3, 8)], [scale(15)]], 1, {"K": 40, "N": 5, "block_size": 16}),
    (
        "com.microsoft.MatMulNBits",
        [real(3, 48), [whole(5, 3, 8)], [scale(15)], [whole(10)]],
        1,
        {"K": 48, "N": 5, "block_size": 16},
    ),
    ("com.microsoft.QLinearAdd", [*quantised(3, 5), *quantised(5), scale(), whole()], 1, {}),
    ("com.microsoft.QLinearMul", [*quantised(3, 5), *quantised(5), scale(), whole()], 1, {}),
    ("com.microsoft.QLinearSigmoid", [*quantised(3, 5), scale(), whole()], 1, {}),
    ("com.microsoft.QLinearLeakyRelu", [*quantised(3, 5), scale(), whole()], 1, {"alpha": 0.3}),
    ("com.microsoft.QLinearWhere", [real(3, 1) > 0, *quantised(3, 5), *quantised(5), scale(), whole()], 1, {}),
    ("com.microsoft.QLinearAveragePool", [*quantised(1, 3, 5, 4), scale(), whole()], 1, {"kernel_shape": [3, 3]}),
    (
        "com.microsoft.QLinearAveragePool",
        [*quantised(1, 6, 5, 4), scale(), whole()],
        1,
        {"kernel_shape": [3, 3], "channels_last": 1, "pads": [1, 1, 1, 1], "strides": [2, 1]},
    ),
    ("com.microsoft.QLinearGlobalAveragePool", [*quantised(1, 3, 5, 4), scale(), whole()], 1, {}),
    ("com.microsoft.QLinearConcat", [scale(), whole(), *quantised(2, 3), *quantised(2, 4)], 1, {"axis": 1}),
    ("com.microsoft.QGemm", [*quantised(3, 5), *quantised(4, 5), whole(4, dtype=np.int32)], 1, {"transB": 1}),
    ("com.microsoft.Attention", [real(2, 3, 8), real(8, 24), real(24), np.int32([3, 1])], 1, {"num_heads": 2}),
    (
        "com.microsoft.Attention",
        [real(2, 3, 8), real(8, 24), real(24), None, real(2, 2, 2, 5, 4)],
        2,
        {"num_heads": 2, "unidirectional": 1},
    ),
    (
        "com.microsoft.MultiHeadAttention",
        [real(2, 4, 8), real(2, 3, 8), real(2, 3, 8), real(24), MASK, real(1, 2, 4, 3)],
        1,
        {"num_heads": 2},
    ),
    ("com.microsoft.RotaryEmbedding", [real(2, 3, 32), whole(2, 3, high=9, dtype=np.int64), *ANGLES], 1, {}),
    ("com.microsoft.RotaryEmbedding", [real(2, 2, 3, 16), np.array([4]), *ANGLES], 1, {"interleaved": 1}),
    (
        "com.microsoft.GroupQueryAttention",
        [
            *(real(1, 3, width) for width in (64, 32, 32)),
            *(real(1, 2, 4, 16) for _ in range(2)),
            *(np.array(count, np.int32) for count in ([6], 7)),
            *ANGLES,
        ],
        3,
        {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": 3},
    ),
]


@pytest.mark.parametrize(("operation", "inputs", "outputs", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_operation(operation, inputs, outputs, attributes):
    assert_agrees(*node_of(operation, inputs, outputs, **attributes), tolerance=1e-4)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resizing_keeps_sizes_variable(mode):
    text = f'g (float[n, 2, h, w] x) => (float[] y) {{ y = Resize<mode = "{mode}">(x, "", s) }}'
    assert_agrees(model_of(text, s=np.float32([1, 1, 2, 0.5])), [normal(1, 2, 5, 8)], [normal(2, 2, 3, 11)])


def test_random_numbers_have_the_right_moments_and_are_fresh():
    graph = read(model_of("g () => (float[] y) { y = RandomNormal<shape = [20000], mean = 3.0, scale = 2.0>() }"))
    (first,), (second,) = gw.interpret(graph), gw.interpret(graph)
    np.testing.assert_allclose([first.mean(), first.std()], [3, 2], atol=0.15)
    assert not np.array_equal(first, second)


@pytest.mark.parametrize(
    ("operation", "slopes"), [("Elu", [0, 1, 1]), ("Celu", [0, 1, 1]), ("Asinh", [40001**-0.5, 1, 40001**-0.5])]
)
def test_slopes_at_zero_and_far_from_it(operation, slopes):
    graph = gw.grad(read(model_of(f"g (float[3] x) => (float[3] y) {{ y = {operation}(x) }}")), wrt=["x"])
    np.testing.assert_allclose(gw.interpret(graph, np.float32([-200, 0, 200]))[1], slopes, atol=1e-6)


@pytest.mark.parametrize(("shape", "is_grouped"), [((2, 3, -1), True), ((2, 4, -1), False), ((4, 3, -1), False)])
def test_an_instance_norm_of_a_reshape_is_a_group_norm_if_it_takes_whole_channels(shape, is_grouped):
    model = model_of(
        "g (float[2, 6, 4, w] x) => (float[] y) { r = Reshape(x, shape) y = InstanceNormalization(r, scale, bias) }",
        shape=shape,
        scale=real(shape[1]),
        bias=real(shape[1]),
    )
    graph = assert_agrees(model, [real(2, 6, 4, 5)], [real(2, 6, 4, 1)])
    assert any(node.op is ops.group_norm for node in graph.body.nodes) == is_grouped


@pytest.mark.parametrize("length", [0, 4, 5])
def test_a_group_norms_scale_must_fit_its_channels_or_groups(length):
    model, _ = node_of("GroupNormalization", [real(2, 12, 5), real(length), real(length)], opset=21, num_groups=3)
    with pytest.raises(gw.Error, match="fit neither"):
        read(model)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("operation", ["Conv", "AveragePool", "ConvTranspose"])
@pytest.mark.parametrize(("size", "stride"), [(1, 2), (2, 2), (3, 2), (1, 4), (2, 5)])
def test_same_padding_agrees_or_is_refused(operation, auto_pad, size, stride):
    node = f'{operation}<auto_pad = "{auto_pad}", kernel_shape = [{size}], strides = [{stride}]>'
    weights = {"k": real(1, 1, size)} if "Conv" in operation else {}
    text = f"g (float[1, 1, w] x) => (float[] y) {{ y = {node}({', '.join(['x', *weights])}) }}"
    model = model_of(text, 19, **weights)
    for width in range(5, 11):
        x, unread = real(1, 1, width), (width - 1) % stride + 1 - size
        if stride > size if operation == "ConvTranspose" else unread > 1 + (auto_pad == "SAME_LOWER"):
            with pytest.raises(gw.Error, match="explicit pads"):
                gw.interpret(read(model), x)
        else:
            assert_close(gw.interpret(read(model), x)[0], peer(model)(x)[0])


def test_a_dilated_pool_with_same_padding_keeps_its_size():
    """As ONNX's own cases require. ONNX Runtime gives 6 elements."""
    x = np.arange(1, 9, dtype=np.float32).reshape(1, 1, 8)
    model, _ = node_of("MaxPool", [x], kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER")
    assert gw.compile(read(model))(x)[0].ravel().tolist() == [3, 4, 5, 6, 7, 8, 7, 8]


def test_squeeze_with_empty_axes():
    x = real(1, 3, 1)
    model, _ = node_of("Squeeze", [x], opset=11)
    model.graph.node[0].attribute.add(name="axes", type="INTS")
    assert_agrees(model, [x])
    with pytest.raises(gw.GraphError, match="empty axes"):
        read(node_of("Squeeze", [x, [np.int64([])]])[0])


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_resize_does_not_shift_an_axis_that_keeps_its_size(mode):
    resize = f'Resize<mode = "{mode}", coordinate_transformation_mode = "tf_half_pixel_for_nn">(x, none, none, sizes)'
    text = f"g (float[1, 1, h, w] x) => (float[] y) {{ y = {resize} }}"
    model = model_of(text, 11, none=np.float32([]), sizes=np.int64([1, 1, 3, 8]))
    assert_agrees(model, [real(1, 1, 3, 4)], [real(1, 1, 5, 8)], [real(1, 1, 2, 5)])
