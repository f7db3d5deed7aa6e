"""Singular values, eigenvalues of symmetric matrices, and functions of a matrix. All are worked out in float64.

Singular vectors and eigenvectors are refused, since their signs would not be LAPACK's.
"""

from __future__ import annotations

import math

import ml_dtypes

from graphweld import ops
from graphweld.errors import UnsupportedError
from graphweld.formats import common
from graphweld.formats.aten.factorizations import identity, sweep
from graphweld.formats.aten.scalars import Operand, convert
from graphweld.formats.aten.table import row
from graphweld.ir import Value, dims
from graphweld.ir.types import BOOL, F64, I64

_MOST_SWEEPS = 60  # about 10 are needed
_TAYLOR_TERMS = 18  # enough for float64 where the norm is at most 1


def _dot(a: Value, b: Value) -> Value:
    return ops.reduce(a * b, "sum", -1, keepdims=True)


def _normalized(a: Value) -> tuple[Value, Value]:
    """Matrices with no element above 1, and the factors that were divided out."""
    a = ops.differentiable(a, times=1)  # the rotations count as constants, which only a first derivative allows
    peak = ops.stop_gradient(ops.reduce(ops.abs(a), "max", (-2, -1), keepdims=True))
    scale = ops.select(peak > 0, peak, 1)
    return a / scale, scale


def _rotation(a: Value) -> Value:
    """An orthogonal `r` that makes the rows of `r @ a` orthogonal, by one-sided Jacobi. It has no gradient.

    Each round rotates every row of the first half against one of the second. The rows then move on as the players of
    a round-robin tournament do, which brings them back to their places after a sweep.
    """
    count, width = a.shape[-2:]
    half, rotation = (count + 1) // 2, identity((*a.shape[:-1], count), F64)
    if count in (0, 1):
        return rotation
    rows = ops.concat([ops.stop_gradient(a), rotation], -1)
    rows = ops.pad(rows, [*[(0, 0)] * (a.rank - 2), (0, 2 * half - count), (0, 0)])
    seats = ops.iota(2 * half)
    sources = ops.select(ops.equal(seats, 0), 0, ops.select(ops.equal(seats, 2 * half - 1), 1, seats + 1))

    def rotate(_: Value, rows: Value, has_moved: Value) -> list[Value]:
        top, bottom = ops.narrow(rows, -2, 0, half), ops.narrow(rows, -2, 2 * half - 1, half, -1)
        x, y = (ops.narrow(part, -1, 0, width) for part in (top, bottom))
        xx, yy, xy = _dot(x, x), _dot(y, y), _dot(x, y)
        is_needed = ops.abs(xy) > 1e-14 * ops.sqrt(xx * yy) + 1e-40
        ratio = (yy - xx) / (2 * ops.select(is_needed, xy, 1))
        tan = 1 / (ops.abs(ratio) + ops.sqrt(1 + ratio * ratio))
        tan = ops.select(is_needed, ops.select(ratio < 0, -tan, tan), 0)
        cos = 1 / ops.sqrt(1 + tan * tan)
        rows = ops.concat([cos * (top - tan * bottom), ops.flip(cos * (tan * top + bottom), -2)], -2)
        return [ops.take(rows, sources, -2), has_moved | ops.reduce(is_needed, "max")]

    def play(_: Value, carried: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        rows, has_moved = sweep(rotate, dims.maximum(2 * half - 1, 0), carried[0], ops.scalar(False, BOOL))
        return has_moved, [rows], []

    (rows,), _ = ops.while_loop(play, ops.scalar(True, BOOL), [rows], _MOST_SWEEPS)
    return ops.narrow(ops.narrow(rows, -2, 0, count), -1, width, count)


def _is_tall(a: Value) -> bool:
    return dims.proves(a.shape[-2] - a.shape[-1] - 1)


def _symmetric(a: Value, upper: bool) -> Value:
    """The matrix that one triangle stands for. As in PyTorch, the gradient is symmetric."""
    is_read = ops.positions(a.shape, -1 if upper else -2) >= ops.positions(a.shape, -2 if upper else -1)
    return ops.differentiated_as(ops.select(is_read, a, ops.swap_axes(a)), (a + ops.swap_axes(a)) * 0.5)


@row("linalg_svdvals")
def singular_values(A: Value, driver: str | None = None) -> Value:
    a, scale = _normalized(ops.cast(ops.swap_axes(A) if _is_tall(A) else A, F64))
    rows = _rotation(a) @ a
    lengths = ops.squeeze(common.root(_dot(rows, rows)) * scale, -1)
    return ops.cast(ops.top_k(lengths, dims.minimum(*A.shape[-2:]))[0], A.dtype)


@row("linalg_eigvalsh")
def eigenvalues(self: Value, UPLO: str = "L") -> Value:
    """A shift makes the matrix positive definite, so that its singular vectors are its eigenvectors."""
    a, scale = _normalized(_symmetric(ops.cast(self, F64), UPLO.upper() == "U"))
    norm = ops.sqrt(ops.reduce(a * a, "sum", (-2, -1), keepdims=True))
    vectors = _rotation(a + identity(a.shape, F64) * (2 * norm))
    values = ops.squeeze(_dot(vectors @ a, vectors) * scale, -1)
    return ops.cast(ops.top_k(values, a.shape[-1], largest=False)[0], self.dtype)


def _refuse_vectors(are_wanted: bool, alternative: str) -> None:
    if are_wanted:
        raise UnsupportedError("singular vectors and eigenvectors are not supported", remedy=f"Use {alternative}.")


@row("_linalg_svd")
def svd(A: Value, full_matrices: bool = False, compute_uv: bool = True, driver: str | None = None) -> tuple[Value, ...]:
    _refuse_vectors(compute_uv, "torch.linalg.svdvals or pinv")
    return ops.full([0], 0, A.dtype), singular_values(A), ops.full([0], 0, A.dtype)


@row("_linalg_eigh")
def eigh(A: Value, UPLO: str = "L", compute_v: bool = True) -> tuple[Value, Value]:
    _refuse_vectors(compute_v, "torch.linalg.eigvalsh")
    return eigenvalues(A, UPLO), ops.full([0], 0, A.dtype)


@row("linalg_pinv")
def pseudoinverse(
    self: Value, *, atol: Operand | None = None, rtol: Operand | None = None, hermitian: bool = False
) -> Value:
    if _is_tall(self):
        return ops.swap_axes(pseudoinverse(ops.swap_axes(self), atol=atol, rtol=rtol))
    a, scale = _normalized(_symmetric(ops.cast(self, F64), False) if hermitian else ops.cast(self, F64))
    floor = ops.unsqueeze(convert(0 if atol is None else atol, F64), (-2, -1)) / scale
    usual = ops.scalar(dims.maximum(*a.shape[-2:]), F64) * float(ml_dtypes.finfo(self.dtype).eps)
    share = ops.select(floor > 0, 0, usual) if rtol is None else ops.unsqueeze(convert(rtol, F64), (-2, -1))
    rotation = _rotation(a)
    rows = rotation @ a
    squares = _dot(rows, rows)
    is_kept = ops.sqrt(squares) > ops.maximum(floor, share * ops.sqrt(ops.reduce(squares, "max", -2, keepdims=True)))
    p = ops.stop_gradient(ops.swap_axes(rows / ops.select(is_kept, squares, math.inf)) @ rotation)
    # The derivative of Golub and Pereyra, with `a` in place of its change.
    fixed = ops.stop_gradient(a)
    left, right = p @ ops.swap_axes(p) @ ops.swap_axes(a), ops.swap_axes(a) @ ops.swap_axes(p) @ p
    twin = left - left @ fixed @ p + right - p @ fixed @ right - p @ a @ p
    return ops.cast(ops.differentiated_as(p, twin) / scale, self.dtype)


@row("linalg_pinv", "pinverse")
def pseudoinverse_by_condition(self: Value, rcond: Operand = 1e-15, hermitian: bool = False) -> Value:
    return pseudoinverse(self, rtol=rcond, hermitian=hermitian)


@row("linalg_matrix_exp", "matrix_exp")
def matrix_exp(self: Value) -> Value:
    """Taylor's series of a small fraction of the matrix, which is then squared."""
    a = ops.cast(self, F64)
    norm = ops.reduce(ops.reduce(ops.abs(a), "sum", -1, keepdims=True), "max", -2, keepdims=True)
    halvings = ops.ceil(ops.log(ops.select((norm > 1) & (norm < math.inf), norm, 1)) / math.log(2))
    small, one = a * ops.pow(0.5, halvings), identity(a.shape, F64)
    (total,) = sweep(lambda k, x: [one + small @ x / ops.cast(k + 1, F64)], _TAYLOR_TERMS, one, reverse=True)
    count = ops.cast(halvings, I64)

    def square(k: Value, carried: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        (x,) = carried
        return ops.reduce(count > k + 1, "max"), [ops.select(count > k, x @ x, x)], []

    (total,), _ = ops.while_loop(square, ops.reduce(count > 0, "max"), [total], 1024)
    return ops.cast(total, self.dtype)
