"""Random tensors, which differ on every run. A seed is refused, since no two runtimes draw the same from it."""

from __future__ import annotations

from graphweld.formats import common
from graphweld.formats.onnx.operations.table import rule
from graphweld.formats.onnx.tensors import CODES, dtype_of
from graphweld.ir import Dim, Value


@rule("RandomUniform")
def uniform(shape: list[Dim], dtype: int = 1, high: float = 1.0, low: float = 0.0) -> Value:
    return common.uniform(shape, dtype_of(dtype)) * (high - low) + low


@rule("RandomNormal")
def normal(shape: list[Dim], dtype: int = 1, mean: float = 0.0, scale: float = 1.0) -> Value:
    return common.normal(shape, dtype_of(dtype)) * scale + mean


@rule("RandomUniformLike")
def uniform_like(input: Value, dtype: int | None = None, high: float = 1.0, low: float = 0.0) -> Value:
    return uniform(list(input.shape), dtype or CODES[input.dtype], high, low)


@rule("RandomNormalLike")
def normal_like(input: Value, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0) -> Value:
    return normal(list(input.shape), dtype or CODES[input.dtype], mean, scale)
