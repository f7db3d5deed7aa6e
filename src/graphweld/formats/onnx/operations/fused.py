"""The fused operators that ONNX Runtime's own tools write, apart from attention."""

from __future__ import annotations

from graphweld import ops
from graphweld.errors import GraphError, UnsupportedError
from graphweld.formats.common import fixed
from graphweld.formats.onnx.operations.layers import layer_normalization, rms_normalization
from graphweld.formats.onnx.operations.quantization import check_zero_point, integer_matmul, quantize_dynamically
from graphweld.formats.onnx.operations.table import rule
from graphweld.formats.tables import choose, only
from graphweld.ir import Value
from graphweld.ir.types import F32, I32, U8
from graphweld.ops.operands import axis_of
from graphweld.ops.precision import rounded_once, widened

_FLOAT4 = [sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_NORMAL_FLOAT4 = [
    *(-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004),
    *(0, 0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
]


def plus(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + bias


def flag(attribute: str, given: int) -> bool:
    """ONNX Runtime takes a 2 for true in some kernels and for false in others."""
    return choose(attribute, given, {0: False, 1: True})


@rule("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def gelu(X: Value, bias: Value | None = None) -> Value:
    return ops.gelu(plus(X, bias))


@rule("com.microsoft.FastGelu")
def fast_gelu(X: Value, bias: Value | None = None) -> Value:
    return ops.gelu(plus(X, bias), approximate=True)


@rule("com.microsoft.QuickGelu")
@rounded_once
def quick_gelu(X: Value, *, alpha: float = 1.702) -> Value:
    return X * ops.sigmoid(X * alpha)


@rule("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    A: Value,
    B: Value,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    if A.rank > 1 and B.rank == 1:
        only("transA with a vector", transA, 0)  # ONNX Runtime would take the matrix as it lies

    def arranged(x: Value, swap: int, batch: int) -> Value:
        x = ops.move_axis(x, 0, -2) if batch else x
        return ops.swap_axes(x) if swap and x.rank > 1 else x

    a, b = arranged(A, transA, transBatchA), arranged(B, transB, transBatchB)
    return a @ b if alpha == 1 else ops.cast(widened(a) @ widened(b) * alpha, A.dtype)


@rule("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    input: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = plus(input + skip, bias)
    return *layer_normalization(total, gamma, beta, epsilon=epsilon, outputs=3), total


@rule("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    input: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = plus(input + skip, bias)
    x = ops.cast(total, F32)
    inverse = 1 / ops.sqrt(ops.mean(x * x, axes=[-1], keepdims=True) + epsilon)
    return rms_normalization(total, gamma, epsilon=epsilon), ops.full(inverse.shape, 0, F32), inverse, total


@rule("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    input_ids: Value,
    segment_ids: Value | None,
    word_embedding: Value,
    position_embedding: Value,
    segment_embedding: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, ...]:
    total = ops.take(word_embedding, input_ids, 0)
    total += ops.take(position_embedding, position_ids or ops.iota(input_ids.shape[1]), 0)
    if segment_embedding is not None:
        total += ops.take(segment_embedding, segment_ids or ops.scalar(0, I32), 0)
    elif segment_ids is not None:
        raise GraphError("segment_ids are given without a segment_embedding")
    lengths = ops.reduce(ops.cast(ops.equal(mask, 1), I32), "sum", 1) if mask else ops.full(input_ids.shape[:1], 0, I32)
    return *layer_normalization(total, gamma, beta, epsilon=epsilon, outputs=1), lengths, total


@rule("com.microsoft.MatMulIntegerToFloat")
def integer_matmul_to_float(
    A: Value,
    B: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    varying = [scale for scale in (a_scale, b_scale) if scale.type.size != 1]
    if bias and (len(varying) > 1 or any(scale.shape[-2:-1] not in ((), (1,)) for scale in varying)):
        # ONNX Runtime applies such a scale last, so that it scales the bias too.
        problem = f"a bias with the scales {a_scale.type} and {b_scale.type} is not supported"
        raise UnsupportedError(problem, remedy="Add the bias in a node of its own.")
    sums = integer_matmul(A, B, a_zero_point, b_zero_point)
    return plus(ops.dequantize(sums, widened(a_scale) * widened(b_scale), dtype=a_scale.dtype), bias)


@rule("com.microsoft.DynamicQuantizeMatMul")
def dynamically_quantized_matmul(
    A: Value, B: Value, b_scale: Value, b_zero_point: Value | None = None, bias: Value | None = None
) -> Value:
    steps, scale, zero_point = quantize_dynamically(A)
    return integer_matmul_to_float(steps, B, scale, b_scale, zero_point, b_zero_point, bias)


@rule("com.microsoft.MatMulNBits")
def packed_matmul(
    A: Value,
    B: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    only("bits with g_idx" if g_idx else "bits", bits, *([4] if g_idx else [2, 4, 8]))
    only("weight_prepacked", weight_prepacked, 0)

    if min(K, N, block_size) < 1:
        raise GraphError(f"K, N and block_size must be positive, not {K}, {N} and {block_size}")
    blocks = -(-K // block_size)

    def rows(name: str, x: Value, count: int, bits: int = 8) -> Value:
        """Each row is padded to whole bytes."""
        if x.type.size != N * -(-count * bits // 8):
            raise GraphError(f"{name} {x.type} does not fit {N} rows of {blocks} blocks of {block_size}")
        return ops.narrow(unpacked(ops.reshape(x, (N, -1)), bits), 1, 0, count)

    codes, scales = ops.narrow(rows("B", B, blocks * block_size, bits), 1, 0, K), rows("scales", scales, blocks)
    zeros = ops.scalar(2 ** (bits - 1), U8)
    if zero_points is not None:
        if zero_points.dtype not in (U8, scales.dtype):
            raise GraphError(f"the zero points {zero_points.type} must be bytes, or have the type of {scales.type}")
        zeros = rows("zero_points", zero_points, blocks, bits if zero_points.dtype == U8 else 8)
    if g_idx is not None:  # it names the block of each column
        scales, zeros = (ops.take(x, ops.narrow(g_idx, 0, 0, K), 1) if x.rank else x for x in (scales, zeros))
    weight = ops.dequantize(codes, scales, zeros, dtype=scales.dtype, blocks=(1, 1 if g_idx else block_size))
    is_int8 = accuracy_level == 4 and g_idx is None  # the file allows products of int8 activations
    return ops.linear(ops.round_blocks(A, size=block_size) if is_int8 else A, weight, bias)


@rule("com.microsoft.MatMulBnb4")
def bitsandbytes_matmul(
    A: Value,
    B: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Value:
    """Codes index a table from -1 to 1, the high half of a byte first. Blocks run on from one row to the next."""
    only("training_mode", training_mode, 0)
    table = ops.constant([choose("quant_type", quant_type, {0: _FLOAT4, 1: _NORMAL_FLOAT4})], F32)
    swapped = ops.shift_left(B, 4) | ops.shift_right(B, 4)
    entries = ops.depalettize(ops.unpack(swapped, bits=4, shape=(N * K,)), table)
    weight = ops.reshape(ops.dequantize(entries, ops.reshape(absmax, [-1]), dtype=A.dtype, blocks=[block_size]), (N, K))
    return ops.linear(A, weight) if flag("transB", transB) else A @ weight


def unpacked(x: Value, bits: int) -> Value:
    """The fields of bytes, along the last axis."""
    *others, length = map(fixed, x.shape)
    return ops.unpack(x, bits=bits, shape=(*others, length * 8 // bits)) if bits < 8 else x


@rule("com.microsoft.GatherBlockQuantized")
def gather_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    is_widened: bool = False,
) -> Value:
    """An index out of range gives zeros. `is_widened` is the reader's: it tells uint4 from bytes that hold fields."""
    only("bits", bits, 2, 4, 8)
    check_zero_point(data, zero_points)
    axis, blocked = axis_of(gather_axis, data.rank), axis_of(quantize_axis, data.rank)
    if data.dtype == U8 and not is_widened:
        data, zeros = unpacked(data, bits), zero_points and unpacked(zero_points, bits)
        if zeros and 0 < fixed(zeros.shape[-1]) - fixed(scales.shape[-1]) < 8 // bits:
            zeros = ops.narrow(zeros, -1, 0, scales.shape[-1])
        zero_points = zeros or ops.scalar(2 ** (bits - 1), U8)
    blocks = [block_size if at == blocked else 1 for at in range(data.rank)]
    table = ops.dequantize(data, scales, zero_points, dtype=scales.dtype, blocks=blocks)
    index = ops.wrap_index(indices, data.shape[axis])
    is_inside = (index >= 0) & (index < data.shape[axis])
    rows = ops.take(table, ops.select(is_inside, index, 0), axis)
    return ops.select(ops.reshape(is_inside, (*index.shape, *[1] * (data.rank - 1 - axis))), rows, 0)
