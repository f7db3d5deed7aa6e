"""Graphs for each kind of kernel, with arguments for one or more calls. Their sizes leave partial tiles."""

import numpy as np

from graphweld import ops
from graphweld.ir import TensorType, symbol
from graphweld.ir.types import BF16, F16, F32, I8, I32, U8
from graphweld.ops.quantization import centered
from tests.graphs import normal, trace

N = symbol("n")
RNG = np.random.default_rng(0)


def weight(*shape, dtype=F32, seed=1):
    return ops.constant((normal(*shape, seed=seed) / np.sqrt(np.prod(shape[1:]))).astype(dtype))


def fixed(function, *arrays):
    return trace(function, *arrays), list(arrays)


def varying(function, shapes, counts, dtype=F32):
    calls = [
        [normal(*(n if x is N else x for x in shape), seed=at, dtype=dtype) for at, shape in enumerate(shapes)]
        for n in counts
    ]
    return trace(function, *(TensorType(shape, dtype) for shape in shapes)), *calls


def dense(dtype):
    def function(x, y):
        return ops.relu(ops.linear(x, weight(136, 200, dtype=dtype), weight(136, dtype=dtype)) + y)

    return fixed(function, normal(150, 200, dtype=dtype), normal(150, 136, dtype=dtype))


def convolution(dtype, channels=64, stride=1):
    def function(x):
        return ops.relu(ops.conv(x, weight(72, channels, 3, 3, dtype=dtype), [stride] * 2, [(1, 1)] * 2))

    return fixed(function, normal(2, channels, 5 * stride + 2, 6 * stride, dtype=dtype))


def attention(length, dtype=F32, **options):
    shapes = [(2, 3, length, 24)] * 2 + [(2, 3, length, 40), (2, 1, 1, length)]
    counts = (1, 7, 150) if length is N else [length]
    return varying(lambda *x: ops.attention(*x, **options), shapes, counts, dtype)


def integer_convolution():
    x, w = RNG.integers(0, 256, (1, 35, 12, 9), U8), RNG.integers(-128, 128, (40, 35, 3, 3), I8)

    def function(x):
        return ops.conv(centered(x, ops.scalar(77, U8), 1), ops.constant(w), pads=[(1, 1)] * 2, accumulator=I32)

    return fixed(function, x)


def blocks(rows, bits, rounds=False):
    codes, zeros = RNG.integers(0, 2**bits, (192, 70), U8), RNG.integers(0, 2**bits, (6, 70), U8)
    constants = codes, normal(6, 70), zeros
    return fixed(
        lambda x: ops.block_matmul(x, *map(ops.constant, constants), bits=bits, rounds=rounds), normal(rows, 192)
    )


def palettes():
    constants = RNG.integers(0, 16, (64, 70), U8), normal(48), RNG.integers(0, 3, (2, 70), I32) * 16
    return fixed(lambda x: ops.block_matmul(x, *map(ops.constant, constants), bits=4, rounds=False), normal(20, 64))


def three_heads(x):
    a, b, c = ops.split(x @ weight(48, 120), 1, [40, 1, 79])
    return ops.tanh(a), b * 2, c + weight(79)


def norm(x):
    return ops.layer_norm(x, weight(x.shape[-1]), weight(x.shape[-1], seed=2), axes=(1,), epsilon=1e-5)


def scattering(kind, count):
    index = RNG.integers(0, 9, count)
    return fixed(lambda x, i, u: ops.scatter(x, [i], u, kind), normal(9, 5), index, 1 + normal(count, 5) / 100)


def scattering_extremes(kind, dtype):
    index, updates = RNG.integers(0, 700, 1500), normal(1500, 2).astype(dtype)
    updates[:4, 0] = np.nan, -np.nan, np.inf, -np.inf
    return fixed(lambda x, i, u: ops.scatter(x, [i], u, kind), normal(700, 2).astype(dtype), index, updates)


def ranking(length, k):
    x = np.round(normal(2, length) * 20)
    x[0, ::97] = np.nan
    return fixed(lambda x: [*ops.top_k(x, k), *ops.top_k(x, k, largest=False)], x)


LAYERS = {
    "dense": lambda: dense(F32),
    "dense in float16": lambda: dense(F16),
    "dense in bfloat16": lambda: dense(BF16),
    "dense of any rows": lambda: varying(lambda x: x @ weight(70, 50), [(N, 70)], (0, 1, 131)),
    "product of any depth": lambda: varying(lambda a, b: ops.swap_axes(a) @ b, [(N, 20), (N, 33)], (0, 1, 70)),
    "deep product": lambda: fixed(ops.matmul, np.full((5, 40000), 0.1, F32), np.ones((40000, 6), F32)),
    "matrix by vector": lambda: fixed(lambda x: ops.tanh(x @ weight(300, 70)), normal(1, 300)),
    "split columns": lambda: fixed(three_heads, normal(33, 48)),
    "convolution": lambda: convolution(F32),
    "convolution in float16": lambda: convolution(F16),
    "stem in float16": lambda: convolution(F16, 3, 2),
    "depthwise": lambda: fixed(lambda x: ops.conv(x, weight(40, 1, 3, 3), groups=40), normal(2, 40, 9, 8)),
    "integer convolution": integer_convolution,
    "4-bit blocks": lambda: blocks(20, 4),
    "4-bit blocks, rounded": lambda: blocks(20, 4, rounds=True),
    "2-bit blocks, one row": lambda: blocks(1, 2),
    "palettes": palettes,
    "attention": lambda: attention(50),
    "attention in float16": lambda: attention(100, F16),
    "long causal attention": lambda: attention(300, F16, causal=True),
    "attention of any length": lambda: attention(N, safe=True, softcap=5.0),
    "norm": lambda: fixed(norm, normal(37, 200)),
    "long norm": lambda: fixed(norm, normal(3, 5000)),
    "softmax of any length": lambda: varying(ops.softmax, [(5, N)], (1, 300)),
    "sum of columns": lambda: fixed(lambda x: ops.reduce(x, "sum", 0), normal(300, 70)),
    "long sums": lambda: fixed(
        lambda x: [ops.reduce(x, "sum"), ops.reduce(ops.reshape(x, [-1]), "max")], normal(128, 256)
    ),
    "transpose": lambda: fixed(lambda x: ops.transpose(x, (0, 2, 1)) * 2, normal(3, 50, 70)),
    "running sum": lambda: varying(lambda x: ops.cumulate(x, "sum", 1), [(3, N)], (0, 5, 700)),
    "scatter of sums": lambda: scattering("sum", 200),
    "scatter of products": lambda: scattering("prod", 30),
    "scatter of many": lambda: scattering("set", 1500),
    "scatter of many maxima": lambda: scattering_extremes("max", np.float32),
    "scatter of many minima": lambda: scattering_extremes("min", np.float64),
    "long reductions of an odd length": lambda: fixed(
        lambda x: [ops.reduce(x, kind, 1) for kind in ("sum", "max", "min")], -5 - normal(2, 20_001) ** 2
    ),
    "sort": lambda: ranking(2700, 2700),
    "best of many": lambda: ranking(9000, 9),
    "suppression": lambda: fixed(
        lambda *x: ops.suppress(*x, 0.1, False), normal(2, 40, 4), RNG.integers(0, 2, (2, 40)), normal(2, 40) < 1
    ),
}
