"""The Triton functions that generated kernels call. `functions.load` compiles or interprets them with a kernel.

Triton reads their annotations too, and ignores these.
"""

from __future__ import annotations

import triton.language as tl
from triton.language.extra import libdevice


def sigmoid(x: tl.tensor) -> tl.tensor:
    small = libdevice.exp(tl.abs(x) * -1.0)
    return libdevice.div_rn(tl.where(x < 0, small, 1.0), 1.0 + small)


def integer_power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """A negative power truncates to 0, unless the base is 1 or -1."""
    square, rest = tl.broadcast(base, tl.where(exponent < 0, exponent & 1, exponent))
    result = square * 0 + 1
    for _ in range(base.dtype.primitive_bitwidth):
        result = tl.where((rest & 1) != 0, result * square, result)
        square, rest = square * square, rest >> 1
    return tl.where((exponent < 0) & (base != 1) & (base + 1 != 0), result * 0, result)


def split_mix(seed: tl.tensor, number: tl.tensor) -> tl.tensor:
    """That number of SplitMix64's sequence."""
    bits = seed + number * tl.full((), 0x9E3779B97F4A7C15, tl.uint64)
    bits = (bits ^ (bits >> 30)) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    bits = (bits ^ (bits >> 27)) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    return bits ^ (bits >> 31)


# Triton's interpreter gets the rest wrong, or takes a lane at a time. `runtime/interpreter.py` has them in NumPy.


def to_bfloat16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.bfloat16)


def from_bfloat16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32)


def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    """`precision` matters only to float32."""
    return tl.dot(a, b, total, input_precision=precision, out_dtype=total.dtype)


def _sum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


def _prod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


def _max(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


def _min(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, tl.PropagateNan.ALL)


def reduce(x: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    """Across a matrix, to one column."""
    if kind == "sum":
        x = tl.reduce(x, 1, _sum)
    elif kind == "prod":
        x = tl.reduce(x, 1, _prod)
    elif kind == "max":
        x = tl.reduce(x, 1, _max)
    else:
        x = tl.reduce(x, 1, _min)
    return x[:, None]


def scan(x: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    if kind == "sum":
        x = tl.associative_scan(x, 1, _sum)
    elif kind == "prod":
        x = tl.associative_scan(x, 1, _prod)
    elif kind == "max":
        x = tl.associative_scan(x, 1, _max)
    else:
        x = tl.associative_scan(x, 1, _min)
    return x
