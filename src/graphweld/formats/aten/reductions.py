"""Sums, extremes, statistics, running totals and ordering."""

from __future__ import annotations

import math
from typing import Any

from graphweld import ops
from graphweld.formats import common
from graphweld.formats.aten.elementwise import log_add_exp, power
from graphweld.formats.aten.scalars import Dims, Ints, Operand, promote
from graphweld.formats.aten.table import row
from graphweld.formats.common import elementary
from graphweld.ir import Dim, DType, Value, dims
from graphweld.ir.types import BOOL, FLOATS, I64, U8
from graphweld.ops.operands import axes_of
from graphweld.ops.precision import rounded_once, working_type


def _axes(x: Value, dim: Ints | None) -> tuple[int, ...]:
    """An empty list means every axis, and a tensor of rank 0 accepts the axes 0 and -1."""
    return axes_of(dim if dim and x.rank else None, x.rank)


def _summand(x: Value, dtype: DType | None) -> Value:
    return ops.cast(x, dtype or (x.dtype if x.dtype in FLOATS else I64))


def _total(name: str) -> None:
    def total(x: Value, axes: tuple[int, ...], keepdim: bool) -> Value:
        return ops.mean(x, axes=axes, keepdims=keepdim) if name == "mean" else ops.reduce(x, name, axes, keepdim)

    # In ATen, `sum(x, 6)` gives a dtype; in Python, an axis. Readers of Python pass that axis by name.
    @row(name)
    def of_all(self: Value, dtype: DType | None = None) -> Value:
        return total(_summand(self, dtype), _axes(self, None), False)

    @row(name)
    def over_axes(self: Value, dim: Ints | None, keepdim: bool = False, dtype: DType | None = None) -> Value:
        return total(_summand(self, dtype), _axes(self, dim), keepdim)


def _extreme(kind: str) -> None:
    @row(kind)
    def of_two(self: Value, other: Value) -> Value:
        return (ops.maximum if kind == "max" else ops.minimum)(*promote(self, other))

    @row(kind)
    def with_position(self: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
        """Only the element at the position gets a gradient."""
        found, at = over_axes(self, [dim], True), position(self, dim, True)
        if self.rank and self.dtype in FLOATS:
            found = ops.with_slopes(found, self, ops.equal(ops.positions(self.shape, dim), at))
        dropped = () if keepdim else _axes(self, [dim])
        return ops.squeeze(found, dropped), ops.squeeze(at, dropped)

    @row(kind, f"a{kind}")
    def over_axes(self: Value, dim: Ints | None = None, keepdim: bool = False) -> Value:
        for axis in _axes(self, dim):
            ops.require(self.shape[axis] - 1, f"the empty {self.type} has no {kind}")
        return ops.reduce(self, kind, _axes(self, dim), keepdim)

    @row(f"arg{kind}")
    def position(self: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        if dim is not None and self.rank:
            return ops.arg_reduce(self, kind, dim, keepdim)
        return ops.reshape(ops.arg_reduce(ops.reshape(self, [self.type.size]), kind, 0), [1] * self.rank * keepdim)


def _quantifier(name: str, kind: str) -> None:
    @row(name)
    def holds(self: Value, dim: Ints | None = None, keepdim: bool = False) -> Value:
        axes = () if dim == [] else _axes(self, dim)
        return ops.cast(ops.reduce(ops.cast(self, BOOL), kind, axes, keepdim), U8 if self.dtype == U8 else BOOL)


def _running(kind: str) -> None:
    @row(f"cum{kind}")
    def running(self: Value, dim: int, dtype: DType | None = None) -> Value:
        return ops.cumulate(_summand(self, dtype), kind, dim) if self.rank else _summand(self, dtype)


@rounded_once
def _spread_and_mean(x: Value, axes: tuple[int, ...], freedom: Value, root: bool) -> tuple[Value, Value]:
    """PyTorch works in float64. Centring twice, and scaling very large or small values, is as good."""
    mean = ops.mean(x, axes=axes, keepdims=True)
    centred = x - mean
    centred = centred - ops.mean(centred, axes=axes, keepdims=True)
    peak = ops.reduce(ops.abs(centred), "max", axes, keepdims=True)
    unit = ops.select(peak > 2.0**40, 2.0**80, ops.select(peak < 2.0**-40, 2.0**-80, ops.scalar(1, x.dtype)))
    scaled = centred * (1 / unit)
    variance = ops.reduce(scaled * scaled, "sum", axes, keepdims=True) / freedom
    if root:
        return common.root(variance) * unit, mean
    return ops.with_slopes(variance * unit * unit, x, centred * (2 / freedom)), mean


def _spread(name: str, *, root: bool, with_mean: bool) -> None:
    @row(name)
    def of_all(self: Value, unbiased: bool) -> Any:
        return over_axes(self, None, unbiased)

    @row(name)
    def over_axes(
        self: Value,
        dim: Ints | None = None,
        correction: float | None = None,
        keepdim: bool = False,
        *,
        unbiased: bool = True,
    ) -> Any:
        axes = _axes(self, dim)
        count = ops.scalar(dims.product(self.shape[axis] for axis in axes), working_type(self.dtype))
        freedom = ops.maximum(count - float(unbiased if correction is None else correction), 0)
        result, mean = _spread_and_mean(self, axes, freedom, root)
        result = result if keepdim else ops.squeeze(result, axes)
        return (result, ops.reshape(mean, result.shape)) if with_mean else result


for _name in ("sum", "prod", "mean"):
    _total(_name)
for _name in ("max", "min"):
    _extreme(_name)
for _name in ("sum", "prod"):
    _running(_name)
for _name in ("var", "std", "var_mean", "std_mean"):
    _spread(_name, root=_name.startswith("std"), with_mean=_name.endswith("mean"))
_quantifier("any", "max")
_quantifier("all", "min")


@row()
def logsumexp(self: Value, dim: Ints, keepdim: bool = False) -> Value:
    x, _ = promote(self, 0.0)
    total = elementary.log_sum_exp(x, _axes(x, dim), True)
    return ops.squeeze(ops.with_slopes(total, x, ops.exp(x - total)), () if keepdim else _axes(x, dim))


@row("logcumsumexp", "_logcumsumexp")
@rounded_once
def logcumsumexp(self: Value, dim: int) -> Value:
    """Step by step, since no one shift keeps every running total in range."""
    if not self.rank:
        return self
    x = ops.move_axis(self, dim, 0)

    def add(_: Value, total: list[Value], term: list[Value]) -> tuple[list[Value], list[Value]]:
        return [following := log_add_exp(total[0], term[0])], [following]

    _, (totals,) = ops.scan(add, x.shape[0], [ops.full(x.shape[1:], -math.inf, x.dtype)], [x])
    return ops.move_axis(totals, 0, dim)


@row("linalg_vector_norm")
def vector_norm(
    self: Value, ord: float = 2, dim: Ints | None = None, keepdim: bool = False, dtype: DType | None = None
) -> Value:
    return _norm(ops.abs(ops.cast(self, dtype or self.dtype)), ord, _axes(self, dim), keepdim)


@rounded_once
def _norm(x: Value, ord: float, axes: tuple[int, ...], keepdim: bool) -> Value:
    if math.isinf(ord):
        return ops.reduce(x, "max" if ord > 0 else "min", axes, keepdim)
    if ord == 0:
        return ops.reduce(ops.cast(x > 0, x.dtype), "sum", axes, keepdim)
    total = ops.reduce(power(x, ord), "sum", axes, keepdim)
    return total if ord == 1 else common.root(total, ord)


@row()
def norm(
    self: Value, p: float | None = None, dim: Ints | None = None, keepdim: bool = False, dtype: DType | None = None
) -> Value:
    return vector_norm(self, 2 if p is None else p, dim, keepdim, dtype)


@row(result="pointwise")
@rounded_once
def normalize(input: Value, p: float = 2, dim: Ints | None = None, eps: float = 1e-12) -> Value:
    return input / ops.clip(vector_norm(input, p, [1] if dim is None else dim, keepdim=True), eps, None)


@row("cdist", "_cdist_forward")
def distances(x1: Value, x2: Value, p: float = 2, compute_mode: int | None = None) -> Value:
    gaps = ops.unsqueeze(x1, -2) - ops.unsqueeze(x2, -3)
    if p != math.inf:
        return vector_norm(gaps, p, [-1])
    widest = vector_norm(gaps, p, [-1], keepdim=True)  # each of several widest gaps gets the whole gradient
    return ops.squeeze(ops.with_slopes(widest, ops.abs(gaps), ops.equal(ops.abs(gaps), widest)), -1)


@row("pdist", "_pdist_forward")
def pairwise_distances(self: Value, p: float = 2) -> Value:
    count = self.shape[0]
    first, second = ops.unsqueeze(ops.iota(count), 1), ops.iota(count)
    pairs = count * (count - 1) // 2
    places = ops.select(first < second, first * (2 * count - first - 3) / 2 + second - 1, pairs)
    found = ops.scatter(ops.full([pairs + 1], 0, self.dtype), [places], distances(self, self, p))
    return ops.narrow(found, 0, 0, pairs)


@row("sum_to_size", "_grad_sum_to_size", "SumToSize")
def sum_to_size(self: Value, size: Dims | None) -> Value:
    if size is None:
        return self
    padded: list[Operand] = [*[1] * (self.rank - len(size)), *size]
    axes = [axis for axis, (have, want) in enumerate(zip(self.shape, padded)) if want == 1 and have != 1]
    return ops.reshape(ops.reduce(self, "sum", axes), size)


@row()
def topk(self: Value, k: Dim, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Value, Value]:
    return ops.top_k(self, k, dim, largest) if self.rank else (self, ops.scalar(0, I64))


@row()
def sort(self: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> tuple[Value, Value]:
    return topk(self, (self.shape or (1,))[dim], dim, descending)


@row("sort")
def sort_stably(self: Value, stable: bool | None, dim: int, descending: bool) -> tuple[Value, Value]:
    return sort(self, dim, descending)


@row()
def argsort(self: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Value:
    return sort(self, dim, descending)[1]


@row("argsort")
def argsort_stably(self: Value, stable: bool, dim: int, descending: bool) -> Value:
    return argsort(self, dim, descending)
