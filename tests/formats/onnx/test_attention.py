"""The attention operators, against ONNX Runtime's kernels."""

import numpy as np
import pytest

import graphweld as gw
from tests.formats.onnx.peer import assert_agrees, assert_node_agrees, model_of, node_of, read
from tests.formats.onnx.test_operations import real, whole


def masks(queries, keys):
    flags = [whole(*shape, high=3, dtype=np.int32) - 1 for shape in ((2, keys), (2, queries, keys))]
    return [None, np.int32([keys, 1]), np.int32([0, 1]), *flags]


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize(("queries", "keys", "past"), [(2, 5, 0), (1, 5, 0), (6, 2, 0), (3, 5, 3), (2, 2, 3)])
def test_multi_head_attention(queries, keys, past, unidirectional):
    cache = [real(2, 2, past, 4) for _ in range(2 if past else 0)]
    for mask in masks(queries, past + keys):
        inputs = [*(real(2, n, 8) for n in (queries, keys, keys)), real(24), mask, real(1, 2, queries, past + keys)]
        options = {"num_heads": 2, "unidirectional": unidirectional, "mask_filter_value": -3.0}
        assert_node_agrees("com.microsoft.MultiHeadAttention", inputs + cache, 3, **options)


def test_keys_that_are_all_masked_give_no_nan():
    bias = np.full((1, 1, 3, 3), np.finfo(np.float32).min)
    inputs = [*(real(2, 3, 8) for _ in range(3)), None, np.int32([[0, 0, 1], [0, 0, 0]]), bias]
    assert_node_agrees("com.microsoft.MultiHeadAttention", inputs, num_heads=2, unidirectional=1)


def test_unidirectional_attention_with_variable_lengths():
    model = model_of("""g (float[1, s, 8] q, float[1, t, 8] k) => (float[1, s, 8] y) {
        y = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, k, k) }""")
    assert_agrees(model, *([real(1, s, 8), real(1, t, 8)] for s, t in ((2, 5), (1, 5), (4, 4))))


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("past", [0, 3])
def test_attention(past, unidirectional):
    for mask in (*masks(4, past + 4), np.int32([4, 3, 1, 0]), np.int32([[0], [1]])):
        inputs = [real(2, 4, 8), real(8, 24), real(24), mask, real(2, 2, 2, past, 4) if past else None]
        assert_node_agrees("com.microsoft.Attention", inputs, 2, num_heads=2, unidirectional=unidirectional)


@pytest.mark.parametrize("fill", [-10000.0, float(np.finfo(np.float32).min)])
def test_unidirectional_attention_with_padding_on_the_left(fill):
    inputs = [*(real(1, 4, 8) / 64 for _ in range(3)), None, np.int32([[0, 0, 1, 1]])]
    model, arrays = node_of(
        "com.microsoft.MultiHeadAttention", inputs, num_heads=2, unidirectional=1, mask_filter_value=fill
    )
    assert_agrees(model, arrays, tolerance=1e-3)


def test_the_standard_operators_with_variable_lengths():
    text = """g (float[b, s, 32] q, float[b, s, 16] k, float[b, 2, p, 8] past, bool[s, t] mask, float[b, s, 4] angles)
            => (float[] y, float[] keys, float[] values) {
        turned = RotaryEmbedding<num_heads = 4>(q, angles, angles)
        y, keys, values = Attention<q_num_heads = 4, kv_num_heads = 2, is_causal = 1>(
            turned, k, k, mask, past, past) }"""
    calls = (
        [real(2, s, 32), real(2, s, 16), real(2, 2, p, 8), np.tile(np.arange(s + p) != 1, (s, 1)), real(2, s, 4)]
        for s, p in ((3, 2), (1, 5))
    )
    names = [node.op.name for node in assert_agrees(model_of(text, 23), *calls).body.nodes]
    assert (names.count("attention"), names.count("rotary"), names.count("matmul")) == (1, 1, 0)


@pytest.mark.parametrize(
    ("inputs", "options", "problem"),
    [
        ([real(1, 2, 3, 4), real(2, 3, 4), real(2, 3, 4)], {}, "rank 3 or of rank 4"),
        ([real(1, 3, 4)] * 3, {}, "needs q_num_heads"),
        ([real(1, 2, 3, 4)] * 3, {"left_window_size": -2}, "window size"),
        ([*[real(1, 2, 3, 4)] * 3, None, real(1, 2, 3, 4)], {}, "together"),
    ],
)
def test_a_malformed_standard_attention_is_refused(inputs, options, problem):
    with pytest.raises(gw.Error, match=problem):
        read(node_of("Attention", inputs, opset=25, **options)[0])


@pytest.mark.parametrize(
    ("operation", "inputs", "options", "problem"),
    [
        ("MultiHeadAttention", [*[real(1, 2, 8)] * 3, *[None] * 3, *[real(1, 2, 3, 4)] * 2], {"num_heads": 2}, "past"),
        (
            "RotaryEmbedding",
            [real(2, 3, 32), np.int64([1]), real(9, 8), real(9, 8)],
            {"num_heads": 2, "rotary_embedding_dim": 8},
            "rotary_embedding_dim=8",
        ),
    ],
)
def test_what_would_differ_is_refused(operation, inputs, options, problem):
    with pytest.raises(gw.Error, match=problem):
        read(node_of(f"com.microsoft.{operation}", inputs, **options)[0])


def beams(count):
    return whole(4 // count, count, 6, high=count, dtype=np.int32)


@pytest.mark.parametrize(("queries", "indirection"), [(1, None), (1, beams(1)), (1, beams(2)), (3, beams(2))])
def test_a_past_that_shares_its_buffer(queries, indirection):
    new, past = [real(4, queries, 8) for _ in range(3)], [real(4, 2, 6, 4) for _ in range(2)]
    inputs = [*new, real(24), None, None, *past, np.int32([2]), indirection]
    assert_node_agrees("com.microsoft.MultiHeadAttention", inputs, 3, num_heads=2, unidirectional=1)


@pytest.mark.parametrize("count", [1, 2])
def test_decoder_masked_attention(count):
    new, past = [real(4, 1, 8) for _ in range(3)], [real(4, 2, 6, 4) for _ in range(2)]
    mask = np.int32([[1, 0, 1, 1]] * 4)
    inputs = [*new, mask, real(1, 2, 1, 4), *past, np.int32([3]), np.int32([count]), beams(count), real(24)]
    options = {"num_heads": 2, "past_present_share_buffer": 1}
    assert_node_agrees("com.microsoft.DecoderMaskedMultiHeadAttention", inputs, 3, **options)


@pytest.mark.parametrize(
    "node",
    [
        "MultiHeadAttention<num_heads = 2>(q, k, v, b)",
        'DecoderMaskedMultiHeadAttention<num_heads = 2, output_qk = 1>(q, k, v, "", "", "", "", "", "", "", b)',
    ],
)
def test_the_scores_of_cross_attention(node):
    text = f"""g (float[2, 1, 8] q, float[2, 2, t, 4] k, float[2, 2, t, 4] v) => (y, float[2, 2, 1, t] qk) {{
        y, "", "", qk = com.microsoft.{node} }}"""
    assert_agrees(model_of(text, b=real(24)), [real(2, 1, 8), real(2, 2, 5, 4), real(2, 2, 5, 4)])
