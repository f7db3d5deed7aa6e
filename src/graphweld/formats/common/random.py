"""Random numbers, computed from a counter and a seed."""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphweld import ops
from graphweld.ir import Dim, DType, Value, dims
from graphweld.ir.types import BF16, F16, F32, F64, I64, U64


def uniform(size: Sequence[Dim], dtype: DType, seed: Value | None = None) -> Value:
    """Numbers in [0, 1): the SplitMix64 sequence from a seed, by default fresh, cut to what `dtype` holds exactly."""
    bits = ops.cast(ops.iota(dims.product(size)), U64) * 0x9E3779B97F4A7C15 + (ops.entropy() if seed is None else seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ ops.shift_right(bits, shift)) * factor
    kept = {BF16: 8, F16: 11, F32: 24, F64: 53}[dtype]
    return ops.reshape(ops.cast(ops.cast(ops.shift_right(bits, 64 - kept), I64), dtype) * 2.0**-kept, size)


def normal(size: Sequence[Dim], dtype: DType, seed: Value | None = None) -> Value:
    wide = F64 if dtype == F64 else F32
    radius = ops.sqrt(-2 * ops.log(1 - uniform(size, wide, seed)))
    return ops.cast(radius * ops.cos(uniform(size, wide, None if seed is None else ~seed) * (2 * math.pi)), dtype)
