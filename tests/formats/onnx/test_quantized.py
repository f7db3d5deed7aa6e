"""Quantised models give ONNX Runtime's answer, from weights that stay as narrow as the file has them."""

import ml_dtypes
import numpy as np
import pytest

import graphweld as gw
from tests.formats.onnx.peer import model_of, node_of, peer, read
from tests.graphs import normal
from tests.passes.checking import assert_narrow

I8, U8, I4, U4, F16 = np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4, np.float16
K, N = 256, 192


def codes(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(len(shape)).integers(limits.min, limits.max + 1, shape).astype(dtype)


def unsaturated(dtype, *shape):
    """On AVX2, ONNX Runtime's sums of uint8 times int8 are exact only for weights of 7 bits."""
    return codes(dtype, *shape) // (2 if dtype is I8 else 1)


def scales(*shape, dtype=np.float32):
    return np.asarray(np.random.default_rng(2).uniform(0.002, 0.004, shape), dtype)


def check(model, arrays, products, tolerance=1e-4, expected=None):
    graph = read(model)
    stored = sum(len(tensor.raw_data) for tensor in model.graph.initializer)
    assert_narrow(graph, stored, products, arrays, expected or peer(model)(*arrays), tolerance)


def qdq(body, x, weights, activations=None, shape=None):
    """A model in which `body` makes y from a, which is x, perhaps after rounding to bytes."""
    real, rounding = "float16" if x.dtype == F16 else "float", "a = Identity(x)"
    if activations:
        rounding = "q = QuantizeLinear(x, xs, xz) a = DequantizeLinear(q, xs, xz)"
        weights = weights | {"xs": x.dtype.type(1 / 32), "xz": activations(120 if activations is U8 else -3)}
    header = f"g ({real}{shape or list(x.shape)} x) => (y)"
    return model_of(f"{header} {{ {rounding} {body} }}", 21, **weights)


def weight(dtype, shape, axis=None, block=0, symmetric=False, real=np.float32):
    """The text and the weights of w."""
    each = [] if axis is None else [shape[axis]]
    each = [-(-size // block) if at == axis else size for at, size in enumerate(shape)] if block else each
    zeros = np.zeros(each, dtype) if symmetric else codes(dtype, *each)
    text = f"w = DequantizeLinear<axis={axis or 0}, block_size={block}>(c, s, z) "
    return text, {"c": codes(dtype, *shape), "s": scales(*each, dtype=real), "z": zeros}


@pytest.mark.parametrize(
    ("activations", "dtype", "options", "products"),
    [
        (U8, I8, {"symmetric": True}, "integer"),
        (I8, I8, {"axis": 1, "symmetric": True}, "integer"),
        (U8, U8, {}, "integer"),
        (I8, U8, {"axis": 1}, "integer"),
        (None, I8, {"axis": 1}, "bytes"),
        (None, I8, {"axis": 0, "block": 32}, "blocks"),
        (None, I4, {"axis": 0, "block": 32, "symmetric": True}, "blocks"),
        (None, U4, {"axis": 0, "block": 64}, "blocks"),
        (None, U4, {"axis": 0, "block": 32}, "blocks"),
        (U8, I4, {"axis": 0, "block": 48}, "blocks"),
        (None, I4, {"axis": 1}, "blocks"),
        (None, U4, {}, "blocks"),
        (None, I4, {"axis": 1, "symmetric": True}, "blocks"),
        (U8, I8, {"axis": 1, "real": F16}, "integer"),
        (None, I4, {"axis": 0, "block": 32, "symmetric": True, "real": F16}, "blocks"),
    ],
)
def test_qdq_matmul(activations, dtype, options, products):
    text, weights = weight(dtype, (K, N), **options)
    x = normal(2, 5, K, dtype=options.get("real", np.float32))
    model = qdq(text + "y = MatMul(a, w)", x, weights, activations, "[2, n, 256]")
    check(model, [x], products, 3e-3 if "real" in options else 1e-4)


@pytest.mark.parametrize(
    ("activations", "dtype", "options", "products"),
    [
        (U8, I8, {"axis": 0, "symmetric": True}, "integer"),
        (None, I4, {"axis": 1, "block": 32, "symmetric": True}, "blocks"),
        (None, U4, {"axis": 0}, "blocks"),
    ],
)
@pytest.mark.parametrize("attributes", ["transB=1", "transB=1, alpha=0.5, beta=2.0"])
def test_qdq_gemm(activations, dtype, options, products, attributes):
    text, weights = weight(dtype, (N, K), **options)
    x = normal(3, K)
    check(qdq(text + f"y = Gemm<{attributes}>(a, w, b)", x, weights | {"b": normal(N)}, activations), [x], products)


@pytest.mark.parametrize(
    ("activations", "dtype", "image", "filters", "attributes", "products"),
    [
        (U8, I8, (1, 64, 9, 9), (64, 64, 3, 3), "pads=[1, 1, 1, 1]", "integer"),
        (I8, U8, (2, 64, 9, 9), (64, 64, 3, 3), "pads=[0, 1, 2, 1], strides=[2, 1]", "integer"),
        (U8, I8, (1, 128, 9, 9), (128, 32, 3, 3), "pads=[1, 1, 1, 1], group=4", "integer"),
        (U8, I8, (1, 128, 20), (64, 128, 5), "pads=[4, 0], dilations=[2]", "integer"),
        (I8, I8, (1, 32, 4, 5, 5), (64, 32, 3, 3, 3), "pads=[1, 1, 1, 1, 1, 1]", "integer"),
        (None, I8, (1, 64, 16, 16), (64, 64, 3, 3), "pads=[1, 1, 1, 1]", "bytes"),
        (None, I4, (1, K, 4, 4), (N, K, 1, 1), "group=1", "blocks"),
    ],
)
def test_qdq_conv(activations, dtype, image, filters, attributes, products):
    text, weights = weight(dtype, filters, axis=0, symmetric=dtype is not U8)
    x, shape = normal(*image), f"[b, {', '.join(map(str, image[1:-1]))}, w]"
    check(qdq(text + f"y = Conv<{attributes}>(a, w)", x, weights, activations, shape), [x], products)


@pytest.mark.parametrize("dtype", [I8, U8])
def test_integer_operators(dtype):
    step, zero, middle = [np.float32(0.02)], [np.array(120, U8)], 128 * (dtype is U8)
    x, w, each = codes(U8, 5, K), [unsaturated(dtype, K, N)], [(codes(I4, N).astype(int) + middle).astype(dtype)]
    check(*node_of("MatMulInteger", [x, w, zero, each]), "integer", 0)
    check(*node_of("QLinearMatMul", [x, step, zero, w, [scales(N)], each, step, zero]), "integer", 0)
    x, w, one = codes(U8, 1, 32, 6, 6), [unsaturated(dtype, N, 32, 3, 3)], [np.array(middle + 3, dtype)]
    check(*node_of("ConvInteger", [x, w, zero, one], pads=[1] * 4), "integer", 0)
    check(*node_of("QLinearConv", [x, step, zero, w, [scales(N)], one, step, zero], pads=[1] * 4), "integer", 0)


def test_dynamic_quantization():
    x = normal(2, 5, K)
    body = "q, qs, qz = DynamicQuantizeLinear(x) i = MatMulInteger(q, c, qz, z)"
    body += " f = Cast<to=1>(i) t = Mul(qs, s) y = Mul(f, t)"
    check(
        qdq(body, x, {"c": unsaturated(I8, K, N), "s": scales(N), "z": np.zeros(N, I8)}, shape="[b, n, 256]"),
        [x],
        "integer",
    )
    check(*node_of("com.microsoft.DynamicQuantizeMatMul", [x, [unsaturated(I8, K, N)], [scales(N)]]), "integer")


def nbits(bits, depth, block, zeros, real=np.float32):
    count = -(-depth // block)
    points = {U8: codes(U8, N, -(-count * bits // 8)), float: normal(N, count, dtype=real) + 2, None: None}[zeros]
    parts = codes(U8, N, count, block * bits // 8), scales(N, count, dtype=real), points
    return [[x] for x in parts if x is not None], {"K": depth, "N": N, "bits": bits, "block_size": block}


@pytest.mark.parametrize(
    ("bits", "depth", "block", "zeros", "real", "level"),
    [
        (4, K, 32, None, np.float32, 4),
        (4, K, 32, U8, np.float32, 0),
        (4, 250, 32, U8, F16, 4),
        (4, 200, 128, float, np.float32, 0),
        (4, 100, 128, U8, np.float32, 4),
        (2, K, 64, None, np.float32, 0),
        (2, 250, 32, U8, np.float32, 4),
        (8, 250, 16, U8, np.float32, 4),
        (8, 128, 128, None, np.float32, 0),
    ],
)
def test_matmul_nbits(bits, depth, block, zeros, real, level):
    parts, attributes = nbits(bits, depth, block, zeros, real)
    inputs = [normal(2, 3, depth, dtype=real), *parts]
    exact, arrays = node_of("com.microsoft.MatMulNBits", inputs, **attributes)
    model, _ = node_of("com.microsoft.MatMulNBits", inputs, accuracy_level=level, **attributes)
    check(model, arrays, "blocks|bytes", 2e-2 if level else 1e-4, peer(exact)(*arrays))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(I8, {}), (U8, {"axis": 0}), (I8, {"axis": 1, "block": 64}), (I4, {"axis": 0}), (U4, {"axis": 1, "block": 32})],
)
@pytest.mark.parametrize("tied", [False, True])
def test_embeddings(dtype, options, tied):
    text, weights = weight(dtype, (8400, 1024), **options)
    tail = "h = Relu(e) t = Transpose(w) y = MatMul(h, t)" if tied else "y = Relu(e)"
    model = model_of(f"g (int64[2, n] x) => (y) {{ {text} e = Gather(w, x) {tail} }}", 21, **weights)
    check(model, [np.int64([[0, 8399, 7], [-1, 300, 300]])], "blocks|bytes" if tied else "")


@pytest.mark.parametrize(
    ("dtype", "bits", "zeros", "axes", "real"),
    [
        (I4, 4, False, (0, 1), np.float32),
        (U4, 4, True, (0, 1), F16),
        (U4, 4, False, (1, 0), np.float32),
        (I4, 4, True, (0, 0), np.float32),
        (U8, 4, False, (0, 1), np.float32),
        (U8, 4, True, (0, 1), np.float32),
        (U8, 2, True, (0, 1), np.float32),
        (U8, 8, True, (0, 1), np.float32),
    ],
)
def test_gather_block_quantized(dtype, bits, zeros, axes, real):
    per_element = 8 // bits if dtype is U8 else 1
    counts = (300, 5) if axes[1] else (10, 160)
    inputs = [[codes(dtype, 300, 160 // per_element)], np.int64([[0, 159, -2], [7, 300, -301]])]
    inputs += [[scales(*counts, dtype=real)], *[[codes(dtype, counts[0], -(-counts[1] // per_element))]] * zeros]
    attributes = {"bits": bits, "block_size": 32, "gather_axis": axes[0], "quantize_axis": axes[1]}
    check(*node_of("com.microsoft.GatherBlockQuantized", inputs, opset=21, **attributes), "", 1e-3)


@pytest.mark.parametrize(("dtype", "options"), [(I8, {"axis": 1}), (I4, {"axis": 0, "block": 32, "symmetric": True})])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        "y = Loop(n, yes, a) <body = b (int64 i, bool go, float[3, 256] h) => (bool on, float[3, 256] o) "
        "{ on = Identity(go) WEIGHT p = MatMul(h, w) o = Tanh(p) }>",
        "m = ReduceMax<keepdims=0>(a) f = Cast<to=9>(m) y = If(f) <then_branch = t () => (float[3, 256] o) "
        "{ WEIGHT o = MatMul(a, w) }, else_branch = e () => (float[3, 256] r) { r = Relu(a) }>",
    ],
    ids=["loop", "branch"],
)
def test_control_flow(dtype, options, inside, body):
    text, weights = weight(dtype, (K, K), **options)
    body, x = body.replace("WEIGHT", text) if inside else text + body.replace("WEIGHT", ""), normal(3, K)
    check(qdq(body, x, weights | {"n": np.int64(3), "yes": np.True_}), [x], "blocks|bytes")


@pytest.mark.parametrize(
    ("operation", "inputs", "attributes"),
    [
        ("DequantizeLinear", [codes(I8, 8, 6), [scales(5)]], {"axis": 1}),
        ("DequantizeLinear", [codes(I8, 8, 6), [scales(6)], [codes(I8, 5)]], {"axis": 1}),
        ("DequantizeLinear", [codes(I8, 8, 6), [scales(3, 6)]], {"axis": 0, "block_size": 4}),
        ("DequantizeLinear", [codes(I8, 8, 6), [scales(2, 6)]], {"axis": 0, "block_size": -4}),
        ("QuantizeLinear", [normal(8, 6), [scales(6)]], {"axis": 2}),
        ("MatMulInteger", [codes(U8, 3, 8), [codes(I8, 8, 6)], None, [codes(I8, 5)]], {}),
        *(
            ("com.microsoft.MatMulNBits", [normal(3, K), *nbits(4, K, 32, U8)[0]], nbits(4, K, 32, U8)[1] | change)
            for change in ({"block_size": 0}, {"block_size": 64}, {"bits": 2}, {"bits": 8}, {"N": 0}, {"N": 96})
        ),
        *(
            ("com.microsoft.GatherBlockQuantized", [[codes(U8, 8, 32)], np.int64([1]), [scales(8, 2)], *zeros], change)
            for zeros, change in (
                ([], {"block_size": 16}),
                ([], {"block_size": 0}),
                ([[codes(U8, 8, 2)]], {"block_size": 32}),
            )
        ),
    ],
)
def test_parameters_that_do_not_fit_are_refused_by_name(operation, inputs, attributes):
    model, _ = node_of(operation, inputs, opset=21, **attributes)
    with pytest.raises(gw.Error, match=f"y0 = {operation}: .*(not fit|positive|out of range)"):
        read(model)


@pytest.mark.parametrize(
    ("activations", "dtype", "options", "size", "products"),
    [(U8, I8, {"axis": 1, "symmetric": True}, 4, "integer"), (I8, U8, {}, 3, "integer"), (None, I8, {}, 4, "bytes")],
)
def test_qdq_conv_transpose(activations, dtype, options, size, products):
    text, weights = weight(dtype, (96, 64, size, size), **options)
    x, body = normal(2, 96, 5, 6), "y = ConvTranspose<strides=[2, 2], pads=[1, 1, 1, 1]>(a, w)"
    check(qdq(text + body, x, weights, activations), [x], products)


@pytest.mark.parametrize("groups", [4, 16])
def test_unsigned_weights_in_groups(groups):
    w, x = codes(U8, 16, 16 // groups, 3, 3), codes(U8, 2, 16, 7, 6)
    body = f"y = ConvInteger<group={groups}, pads=[1, 0, 2, 1], strides=[1, 2]>(x, w, a, b)"
    model = model_of(f"g (uint8[2, 16, 7, 6] x) => (y) {{ {body} }}", 21, w=w, a=U8(9), b=U8(70))
    np.testing.assert_array_equal(gw.compile(read(model))(x)[0], peer(model)(x)[0])


@pytest.mark.parametrize(("opset", "axis"), [(13, 1), (11, 1), (13, -1)])
def test_quantised_softmax(opset, axis):
    body = f"y = com.microsoft.QLinearSoftmax<opset={opset}, axis={axis}>(x, s, z, t, zero)"
    weights = {"s": np.float32(0.03), "z": U8(9), "t": np.float32(1 / 256), "zero": U8(0)}
    model, x = model_of(f"g (uint8[2, 3, 5] x) => (uint8[2, 3, 5] y) {{ {body} }}", **weights), codes(U8, 2, 3, 5)
    assert np.abs(gw.compile(read(model))(x)[0].astype(int) - peer(model)(x)[0]).max() <= 1


@pytest.mark.parametrize(("each", "lengths"), [((2,), '""'), ((2, 32), "n")])
def test_dynamically_quantised_lstm(each, lengths):
    """Activations that stayed in floats would be a thousand times further off."""
    operation = 'com.microsoft.DynamicQuantizeLSTM<hidden_size=8, direction="bidirectional">'
    body = f"y, h, c = {operation}(x, w, r, b, {lengths}, first, first, p, s, z, s, z)"
    weights = {"w": unsaturated(I8, 2, 6, 32), "r": unsaturated(I8, 2, 8, 32), "b": normal(2, 64), "s": scales(*each)}
    weights |= {"n": np.int32([4, 1, 3]), "first": normal(2, 3, 8), "p": normal(2, 24), "z": np.zeros(each, I8)}
    model = model_of(f"g (float[5, 3, 6] x) => (y, h, c) {{ {body} }}", **weights)
    for actual, expected in zip(gw.compile(read(model))(x := normal(5, 3, 6)), peer(model)(x), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    "node",
    [
        "DequantizeLinear(x, s, signed)",
        "QuantizeLinear<output_dtype = 2>(s, s, signed)",
        "MatMulInteger(x, x, signed)",
        "MatMulInteger(x, x, z, signed)",
        "ConvInteger(x, x, z, signed)",
        "QLinearMatMul(x, s, signed, x, s, z, s, z)",
        "QLinearConv(x, s, signed, x, s, z, s, z)",
        "com.microsoft.QLinearAdd(x, s, z, x, s, z, s, signed)",
        "com.microsoft.QLinearSigmoid(x, s, z, s, signed)",
        "com.microsoft.QLinearGlobalAveragePool(x, s, z, s, signed)",
        "com.microsoft.DynamicQuantizeMatMul(f, x, s, signed)",
    ],
)
def test_a_zero_point_of_the_wrong_type_is_refused(node):
    weights = {"s": scales(), "z": np.uint8(1), "signed": np.int8(1), "f": normal(2, 2)}
    model = model_of(f"g (uint8[2, 2, 2] x) => (y) {{ y = {node} }}", 21, **weights)
    with pytest.raises(Exception, match=r"(?i)type"):
        peer(model)
    with pytest.raises(gw.GraphError, match="zero point"):
        read(model)


@pytest.mark.parametrize(
    ("node", "problem"),
    [
        ("y = DequantizeLinear(x, square)", "no block_size"),
        ("y = MatMulInteger(x, x, zero, column)", "varies along the axis that is summed"),
        ("y = QLinearConv(image, row, zero, image, one, zero, one, zero)", "must be scalars"),
    ],
)
def test_parameters_that_do_not_fit_are_refused_with_the_nodes_name(node, problem):
    weights = {"square": scales(4, 4), "row": scales(4), "one": scales(), "zero": U8(0), "column": codes(U8, 4, 1)}
    model = model_of(f"g (uint8[4, 4] x, uint8[4, 4, 1, 1] image) => (y) {{ {node} }}", 21, **weights)
    model.graph.node[0].name = "seventh"
    with pytest.raises(gw.GraphError, match=f"{problem}.*'seventh'"):
        read(model)
