"""Factoring batches of matrices, and solving with the factors. Each is a loop over the columns.

LU and QR follow LAPACK's choices of pivots and signs, so the factors are PyTorch's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphweld import ops
from graphweld.formats import common
from graphweld.ir import Dim, DType, Value, dims
from graphweld.ir.types import I64


def sweep(step: Callable[..., Sequence[Value]], count: Dim, *state: Value, reverse: bool = False) -> Sequence[Value]:
    """Repeats `state = step(k, *state)`."""
    if count == 0:
        return state
    return ops.scan(lambda k, carried, _: (step(k, *carried), []), count, state, reverse=reverse)[0]


def identity(shape: Sequence[Dim], dtype: DType) -> Value:
    return ops.broadcast(ops.cast(ops.equal(ops.positions(shape, -2), ops.positions(shape, -1)), dtype), shape)


def _rows(a: Value) -> Value:
    return ops.positions(a.shape, -2)


def _columns(a: Value) -> Value:
    return ops.positions(a.shape, -1)


def _row(a: Value, k: Value) -> Value:
    return ops.unsqueeze(ops.take(a, k, -2), -2)


def _column(a: Value, k: Value) -> Value:
    return ops.unsqueeze(ops.take(a, k, -1), -1)


def _nonzero(x: Value) -> Value:
    return ops.select(ops.equal(x, 0), 1, x)


def _exchanged(a: Value, k: Value, other: Value) -> Value:
    """Swaps row `k` with the row that `other`, of shape [..., 1, 1], names in each matrix."""
    sources = ops.select(ops.equal(_rows(a), k), other, ops.select(ops.equal(_rows(a), other), k, _rows(a)))
    return ops.take_along(a, ops.broadcast(sources, a.shape), -2)


def lu(a: Value) -> tuple[Value, Value]:
    """L and U in one matrix, and the row that each step swapped with, counted from 0."""
    count = dims.minimum(*a.shape[-2:])

    def eliminate(k: Value, a: Value, pivots: Value) -> list[Value]:
        is_below, is_right = _rows(a) > k, _columns(a) > k
        best = ops.arg_reduce(ops.select(_rows(a) >= k, ops.abs(_column(a, k)), -1), "max", -2, True)
        a = _exchanged(a, k, best)
        factors = _column(a, k) / _nonzero(_column(_row(a, k), k))
        a = ops.select(is_below & is_right, a - factors * _row(a, k), a)
        a = ops.select(is_below & ops.equal(_columns(a), k), factors, a)
        return [a, ops.select(ops.equal(ops.iota(count), k), ops.squeeze(best, -1), pivots)]

    packed, pivots = sweep(eliminate, count, a, ops.full((*a.shape[:-2], count), 0, I64))
    return packed, pivots


def row_order(pivots: Value, size: Dim) -> Value:
    """The rows in the order in which the swaps leave them, as [..., size, 1]."""

    def swap(k: Value, order: Value) -> list[Value]:
        return [_exchanged(order, k, ops.unsqueeze(_column(pivots, k), -1))]

    start = ops.broadcast(ops.unsqueeze(ops.iota(size), 1), (*pivots.shape[:-1], size, 1))
    return sweep(swap, pivots.shape[-1], start)[0]


def with_batch_of(x: Value, *others: Value) -> Value:
    return ops.broadcast(x, (*ops.broadcast_shape(*(y.shape[:-2] for y in (x, *others))), *x.shape[-2:]))


def solve_triangular(a: Value, b: Value, upper: bool, unit: bool = False) -> Value:
    """Reads only the one triangle of `a`, and with `unit` not its diagonal."""

    def substitute(k: Value, x: Value) -> list[Value]:
        solved = _row(x, k) if unit else _row(x, k) / _column(_row(a, k), k)
        is_open = _rows(x) < k if upper else _rows(x) > k
        rest = ops.select(is_open, x - ops.select(is_open, _column(a, k), 0) * solved, x)
        return [ops.select(ops.equal(_rows(x), k), solved, rest)]

    b = ops.relabel(b, (*b.shape[:-2], a.shape[-1], b.shape[-1]))
    return sweep(substitute, a.shape[-1], with_batch_of(b, a), reverse=upper)[0]


def lu_solve(packed: Value, pivots: Value, b: Value, transposed: bool = False) -> Value:
    b = with_batch_of(b, packed)
    order = ops.broadcast(row_order(pivots, packed.shape[-1]), b.shape)
    if not transposed:
        lower = solve_triangular(packed, ops.take_along(b, order, -2), upper=False, unit=True)
        return solve_triangular(packed, lower, upper=True)
    packed = ops.swap_axes(packed)
    x = solve_triangular(packed, solve_triangular(packed, b, upper=False), upper=True, unit=True)
    return ops.scatter(x, ops.indices_along(order, -2), x)


def cholesky(a: Value) -> Value:
    """Reads the lower triangle. Where the matrix is not positive definite, the diagonal stops being positive."""

    def eliminate(k: Value, a: Value) -> list[Value]:
        pivot = _column(_row(a, k), k)
        column = ops.select(_rows(a) >= k, _column(a, k), 0) / ops.sqrt(ops.select(pivot > 0, pivot, 1))
        return [ops.select(ops.equal(_columns(a), k), column, a - column * ops.swap_axes(column))]

    return common.triangle(sweep(eliminate, a.shape[-1], a)[0], 0, upper=False)


def _reflector(packed: Value, k: Value) -> Value:
    return ops.select(_rows(packed) > k, _column(packed, k), ops.cast(ops.equal(_rows(packed), k), packed.dtype))


def _reflected(x: Value, vector: Value, weight: Value) -> Value:
    return x - weight * vector * ops.reduce(vector * x, "sum", -2, keepdims=True)


def householder(a: Value) -> tuple[Value, Value]:
    """R, with the vectors of Q's reflections below its diagonal, and their weights."""
    count = dims.minimum(*a.shape[-2:])

    def eliminate(k: Value, a: Value, weights: Value) -> list[Value]:
        head, tail = _column(_row(a, k), k), ops.select(_rows(a) > k, _column(a, k), 0)
        is_done = ops.reduce(ops.equal(tail, 0), "min", -2, keepdims=True)
        column = ops.select(ops.equal(_rows(a), k), head, tail)
        scale = _nonzero(ops.stop_gradient(ops.reduce(ops.abs(column), "max", -2, keepdims=True)))
        length = scale * ops.sqrt(_nonzero(ops.reduce((column / scale) * (column / scale), "sum", -2, keepdims=True)))
        target = ops.select(head < 0, length, -length)
        vector = ops.select(ops.equal(_rows(a), k), 1, tail / (head - target))
        weight = ops.select(is_done, 0, (target - head) / target)
        reflected = ops.select(_columns(a) >= k, _reflected(a, vector, weight), a)
        a = ops.select((_rows(a) > k) & ops.equal(_columns(a), k), vector, reflected)
        return [a, ops.select(ops.equal(ops.iota(count), k), ops.squeeze(weight, -1), weights)]

    packed, weights = sweep(eliminate, count, a, ops.full((*a.shape[:-2], count), 0, a.dtype))
    return packed, weights


def reflect(packed: Value, weights: Value, x: Value, transposed: bool = False) -> Value:
    """The product of Q, or of its transpose, with `x`."""

    def apply(k: Value, x: Value) -> list[Value]:
        return [_reflected(x, _reflector(packed, k), ops.unsqueeze(_column(weights, k), -1))]

    return sweep(apply, weights.shape[-1], x, reverse=not transposed)[0]
