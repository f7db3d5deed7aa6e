"""Single operators that ONNX Runtime's tools write, against its kernels."""

import numpy as np
import pytest

import graphweld as gw
from tests.formats.onnx.peer import assert_agrees, assert_node_agrees, model_of, node_of, read
from tests.formats.onnx.test_operations import real, scale, whole


def agrees(operation, inputs, outputs=1, **attributes):
    assert_node_agrees(f"com.microsoft.{operation}", inputs, outputs, **attributes)


def byte(value, dtype=np.uint8):
    return [np.array(value, dtype)]


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", None),
        ("Tanh", None),
        ("Sigmoid", None),
        ("LeakyRelu", [0.3]),
        ("Clip", [-0.5, 1.0]),
        ("HardSigmoid", [0.3, 0.4]),
        (None, None),
    ],
)
def test_fused_conv(activation, parameters):
    inputs = [real(2, 4, 5, 5), [real(6, 2, 3, 3)], [real(6)], real(2, 6, 5, 5)]
    agrees("FusedConv", inputs, activation=activation, activation_params=parameters, group=2, pads=[1] * 4)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [(name, "") for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")]
    + [(name, "alpha") for name in ("Elu", "LeakyRelu", "ThresholdedRelu")]
    + [(name, "alpha beta") for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")]
    + [("Selu", "alpha gamma")],
)
def test_fused_gemm(activation, parameters):
    own = {f"activation_{name}": value for name, value in zip(parameters.split(), (0.3, 0.7))}
    agrees("FusedGemm", [real(3, 4), real(5, 4), real(5)], activation=activation, transB=1, alpha=2.0, beta=0.5, **own)


def test_bytes_with_channels_last():
    x, operands = whole(2, 6, 7, 4), [[scale()], byte(120), [whole(6, 2, 3, 3)], [scale(6)], byte(128)]
    operands += [[scale() * 20], byte(100), [np.arange(6, dtype=np.int32)]]
    agrees("QLinearConv", [x, *operands], channels_last=1, group=2, pads=[1, 0, 1, 1])
    agrees("NhwcMaxPool", [x], kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1, pads=[1, 0, 0, 0])


@pytest.mark.parametrize("operation", ["MemcpyFromHost", "MemcpyToHost"])
def test_a_copy_between_devices_changes_nothing(operation):
    model, (x,) = node_of(operation, [real(2, 3)])
    np.testing.assert_array_equal(gw.interpret(read(model), x)[0], x)


@pytest.mark.parametrize(("each", "past"), [((), None), ((24,), real(2, 2, 2, 3, 4))])
def test_quantised_attention(each, past):
    weight = [whole(8, 24, high=60, dtype=np.int8)], [real(24)], scale(), [scale(*each) / 9]
    zero_points = np.array(120, np.uint8), [whole(*each, high=60, dtype=np.int8)]
    inputs = [whole(2, 4, 8), *weight, np.int32([4, 2]), *zero_points, past]
    agrees("QAttention", inputs, 1 if past is None else 2, num_heads=2, unidirectional=int(past is not None))


@pytest.mark.parametrize("has_segments", [False, True])
def test_quantised_embeddings(has_segments):
    def five(make):
        return [[make(at)] if has_segments or at != 2 else None for at in range(5)]

    ids = [whole(2, 5, high=9, dtype=np.int32), whole(2, 5, high=2, dtype=np.int32) if has_segments else None]
    tables, mask = five(lambda at: whole(9, 8) if at < 3 else whole(8)), np.int32([[1] * 5, [1, 1, 0, 0, 0]])
    agrees("QEmbedLayerNormalization", [*ids, *tables, mask, *five(lambda _: scale()), *five(lambda _: whole())], 2)


@pytest.mark.parametrize(("kind", "k", "n"), [(0, 32, 6), (1, 19, 7)])
def test_bitsandbytes_weights(kind, k, n):
    weight = [whole((k * n + 1) // 2)], [scale(-(-k * n // 16)) * 30]
    agrees("MatMulBnb4", [real(2, 3, k), *weight], K=k, N=n, block_size=16, quant_type=kind)


@pytest.mark.parametrize("layout", [0, 1])
@pytest.mark.parametrize("shape", [(2, 3, 40), (2, 2, 3, 20)])
def test_multimodal_rotary_embedding(layout, shape):
    inputs = [real(*shape), whole(3, 2, 3, high=9, dtype=np.int64), real(9, 8), real(9, 8)]
    options = {"mrope_section": [4, 3, 1], "num_heads": 2, "rotary_embedding_dim": 16, "interleaved": layout}
    agrees("MRotaryEmbedding", inputs, mrope_layout=layout, **options)


def test_causal_convolution():
    weight = [real(6, 1, 3)]
    agrees("CausalConvWithState", [real(2, 6, 5), weight], 2)
    agrees("CausalConvWithState", [real(2, 6, 1), weight, [real(6)], real(2, 6, 2)], 2, activation="silu")
    agrees("CausalConvWithState", [real(2, 3, 2, 3), weight, None, real(2, 4, 2, 3)], 2, channels_last=1, dilation=2)


@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
@pytest.mark.parametrize(("queries", "keys", "values", "decays"), [(4, 2, 2, 2), (2, 2, 4, 16)])
def test_linear_attention(rule, queries, keys, values, decays):
    inputs = [real(2, 3, queries * 4), real(2, 3, keys * 4), real(2, 3, values * 5), real(2, values, 4, 5)]
    inputs += [real(2, 3, decays) if "gated" in rule else None, real(2, 3, values) if "delta" in rule else None]
    agrees("LinearAttention", inputs, 2, q_num_heads=queries, kv_num_heads=values, update_rule=rule)


def test_gates():
    agrees("LinearAttentionGate", [real(2, 3, 4), [real(4)], [real(4)], real(2, 3, 4)], 2)
    agrees("GatedAdd", [real(2, 3, 4), real(2, 3, 4), real(2, 3, 1)])
    for activation in ("silu", "sigmoid"):
        agrees("GatedRMSNorm", [real(2, 3, 8), [real(4)], real(2, 3, 8)], activation=activation, epsilon=0.1)


SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.702, "activation_beta": 1.0}


@pytest.mark.parametrize("normalize", [0, 1])
@pytest.mark.parametrize(
    "options",
    [SWIGLU, SWIGLU | {"swiglu_limit": 0.5}, *({"activation_type": x} for x in ("relu", "gelu", "silu", "identity"))],
)
def test_mixture_of_experts(normalize, options):
    inner, logits = 12 if "swiglu_fusion" in options else 6, real(6, 4)
    logits[0] = 0
    inputs = [real(2, 3, 8), logits, [real(4, inner, 8)], [real(4, inner)], [real(4, 8, 6)], [real(4, 8)]]
    agrees("MoE", inputs, k=2, normalize_routing_weights=normalize, **options)


def quantised_experts(bits, block, has_zero_points, tokens=5):
    def layer(rows, depth):
        each = (rows, depth // block) if block else (rows,)
        zeros = whole(4, *each[:-1], -(-each[-1] * bits // 8))
        return [whole(4, rows, depth * bits // 8)], [scale(4, *each) * 8 / 2**bits], [real(4, rows)], [zeros]

    (*first, first_zeros), (*second, second_zeros) = layer(128, 96), layer(96, 64)
    zero_points = [None] * 3 + [first_zeros, second_zeros] if has_zero_points else []
    return [real(tokens, 96), real(tokens, 4), *first, *second, *zero_points]


@pytest.mark.parametrize("normalize", [0, 1])
@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize(("bits", "block"), [(4, None), (4, 32), (8, None)])
def test_quantised_mixture_of_experts(bits, block, has_zero_points, normalize):
    options = {"expert_weight_bits": bits, "block_size": block, "normalize_routing_weights": normalize, **SWIGLU}
    agrees("QMoE", quantised_experts(bits, block, has_zero_points), k=2, **options)


@pytest.mark.parametrize("normalize", [0, 1])
def test_experts_with_given_shares(normalize):
    inputs = [*quantised_experts(4, 32, True, tokens=70), None, scale(70, 4)]
    agrees("QMoE", inputs, k=2, block_size=32, normalize_routing_weights=normalize, **SWIGLU)


@pytest.mark.parametrize(
    ("bits", "level", "tolerance"),
    [(4, 0, 1e-4), *(pytest.param(*x, 0.01, marks=pytest.mark.exhaustive) for x in ((2, 0), (4, 4), (8, 0)))],
)
def test_compiled_experts_of_which_some_have_no_token(bits, level, tolerance):
    """With 2 or 8 bits, ONNX Runtime rounds the activations at every level."""
    options = {"expert_weight_bits": bits, "accuracy_level": level, "block_size": 32, **SWIGLU}
    model, arrays = node_of("com.microsoft.QMoE", quantised_experts(bits, 32, True, tokens=1), k=2, **options)
    assert_agrees(model, arrays, tolerance=tolerance)


def test_word_timing():
    agrees("UnfoldTensor", [real(2, 9, 3)], dim=1, size=4, step=2)
    model = model_of("g (float[1, m, n] x) => (int32[2, k] y) { y = com.microsoft.DynamicTimeWarping(x) }")
    assert_agrees(model, [real(1, 5, 9)], [whole(1, 7, 4, high=2, dtype=np.float32)], [real(1, 1, 1)])


def test_the_second_output_of_a_simplified_norm():
    assert_node_agrees("SimplifiedLayerNormalization", [real(2, 3, 4), real(3, 4)], 2, axis=1)
