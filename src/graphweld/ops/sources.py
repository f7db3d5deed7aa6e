"""Tensors made from nothing but sizes."""

from __future__ import annotations

import secrets
from collections.abc import Iterable
from typing import Any

import numpy as np

from graphweld.errors import GraphError
from graphweld.ir import Array, Dim, DType, Expr, Op, TensorType, Value, current
from graphweld.ir.builder import constant
from graphweld.ir.types import FLOATS, I64, U64, as_dtype, as_shape
from graphweld.ops.samples import Sample
from graphweld.ops.views import broadcast


class Iota(Op):
    """0, 1, ..., size - 1, as int64."""

    def __call__(self, size: Dim) -> Value:
        return current().emit(self, [], size=as_shape([size])[0])[0]

    def infer(self, *, size: Dim) -> TensorType:
        return TensorType((size,), I64)

    def conditions(self, *, size: Dim) -> Iterable[Dim]:
        return (size,)

    def evaluate(self, *, size: int) -> Array:
        return np.arange(size, dtype=I64)

    def samples(self) -> Iterable[Sample]:
        return Sample(37), Sample(0)


class SizeValue(Op):
    """An expression of sizes as a scalar tensor."""

    def __call__(self, size: Dim, dtype: Any = I64) -> Value:
        return current().emit(self, [], size=size, dtype=as_dtype(dtype))[0]

    def infer(self, *, size: Dim, dtype: DType) -> TensorType:
        return TensorType((), dtype)

    def evaluate(self, *, size: int, dtype: DType) -> Array:
        return np.asarray(size).astype(dtype)

    def samples(self) -> Iterable[Sample]:
        return (Sample(5),)


class Entropy(Op):
    """64 fresh random bits each time it runs. Random tensors are hashes of these and of their own indices."""

    is_repeatable = False

    def __call__(self) -> Value:
        return current().emit(self, [])[0]

    def infer(self) -> TensorType:
        return TensorType((), U64)

    def evaluate(self) -> Array:
        return np.asarray(secrets.randbits(64), U64)


iota = Iota("iota")
size_value = SizeValue("size_value")
entropy = Entropy("entropy")


def scalar(value: Any, dtype: Any) -> Value:
    """A number, a size or a small array as a tensor of `dtype`. An integer wraps; a fraction needs a float."""
    if isinstance(value, Expr):
        return size_value(value, dtype)
    with np.errstate(all="ignore"):
        exact = np.asarray(value)
        if as_dtype(dtype) not in FLOATS and exact.dtype.kind == "f" and not np.all(exact % 1 == 0):
            raise GraphError(f"{value} is not a value of {as_dtype(dtype)}")
        return constant(exact.astype(dtype))


def full(shape: Iterable[Any], value: Any, dtype: Any) -> Value:
    return broadcast(scalar(value, dtype), shape)
