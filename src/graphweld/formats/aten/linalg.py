"""Inverses, determinants and linear systems, and the LU, Cholesky and QR factors."""

from __future__ import annotations

from graphweld import ops
from graphweld.formats import common
from graphweld.formats.aten import factorizations
from graphweld.formats.aten.factorizations import identity, lu, lu_solve, reflect, solve_triangular
from graphweld.formats.aten.table import row
from graphweld.formats.aten.views import diagonal
from graphweld.formats.tables import only
from graphweld.ir import Value, dims
from graphweld.ir.types import I32, I64

NOT_FACTORED = "the matrix is singular, or for Cholesky not positive definite"


def _transposed_if(condition: bool, a: Value) -> Value:
    return ops.swap_axes(a) if condition else a


def _square(a: Value) -> Value:
    return ops.relabel(a, (*a.shape[:-1], a.shape[-2]))


def _info(has_failed: Value, check_errors: bool) -> Value:
    """LAPACK's status: 0, or else the first step that failed, counted from 1."""
    count = has_failed.shape[-1]
    first = ops.reduce(ops.select(has_failed, ops.iota(count) + 1, count + 1), "min", -1)
    info = ops.cast(ops.select(first > count, 0, first), I32)
    if check_errors:
        require_success(info)
    return info


@row("_linalg_check_errors")
def require_success(info: Value, api_name: str = "", is_matrix: bool = True) -> None:
    ops.check(ops.equal(info, 0), NOT_FACTORED)


@row("linalg_lu_factor_ex")
def lu_factor(A: Value, pivot: bool = True, check_errors: bool = False) -> tuple[Value, Value, Value]:
    only("pivot", pivot, True)
    packed, pivots = lu(A)
    return packed, ops.cast(pivots + 1, I32), _info(ops.equal(diagonal(packed, 0, -2, -1), 0), check_errors)


@row()
def lu_unpack(
    LU_data: Value, LU_pivots: Value, unpack_data: bool = True, unpack_pivots: bool = True
) -> tuple[Value, Value, Value]:
    (height, width), dtype = LU_data.shape[-2:], LU_data.dtype
    permutation = lower = upper = ops.full([0], 0, dtype)
    if unpack_pivots:
        order = factorizations.row_order(ops.cast(LU_pivots, I64) - 1, height)
        permutation = ops.swap_axes(ops.cast(ops.equal(order, ops.iota(height)), dtype))
    if unpack_data:
        lower, upper = (ops.narrow(LU_data, axis, 0, dims.minimum(height, width)) for axis in (-1, -2))
        lower = common.triangle(lower, -1, upper=False) + identity(lower.shape, dtype)
        upper = common.triangle(upper, 0, upper=True)
    return permutation, lower, upper


@row()
def linalg_lu(A: Value, pivot: bool = True) -> tuple[Value, Value, Value]:
    return lu_unpack(*lu_factor(A, pivot)[:2])


@row()
def linalg_lu_solve(LU: Value, pivots: Value, B: Value, left: bool = True, adjoint: bool = False) -> Value:
    x = lu_solve(LU, ops.cast(pivots, I64) - 1, _transposed_if(not left, B), transposed=adjoint == left)
    return _transposed_if(not left, x)


@row("_linalg_solve_ex")
def solve_with_factors(A: Value, B: Value, left: bool = True, check_errors: bool = False) -> tuple[Value, ...]:
    is_vector = B.rank == 1 or B.shape == A.shape[:-1]
    packed, pivots, info = lu_factor(_square(A), True, check_errors)
    x = linalg_lu_solve(packed, pivots, ops.unsqueeze(B, -1) if is_vector else B, left)
    return ops.squeeze(x, -1) if is_vector else x, packed, pivots, info


@row()
def linalg_solve(A: Value, B: Value, left: bool = True) -> Value:
    return solve_with_factors(A, B, left, check_errors=True)[0]


@row()
def linalg_inv_ex(A: Value, check_errors: bool = False) -> tuple[Value, Value]:
    packed, pivots, info = lu_factor(_square(A), True, check_errors)
    return linalg_lu_solve(packed, pivots, identity(packed.shape, A.dtype)), info


@row("linalg_inv", "inverse")
def inverse(A: Value) -> Value:
    return linalg_inv_ex(A, check_errors=True)[0]


def _determinant_factors(a: Value) -> Value:
    packed, pivots = lu(_square(a))
    factors = diagonal(packed, 0, -2, -1)
    return ops.select(ops.equal(pivots, ops.iota(pivots.shape[-1])), factors, -factors)


@row("linalg_det", "det")
def determinant(A: Value) -> Value:
    """As in PyTorch, it has no gradient where the matrix is singular."""
    product = ops.reduce(_determinant_factors(A), "prod", -1)
    return ops.select(ops.equal(product, 0), ops.stop_gradient(product), product)


@row("linalg_slogdet", "slogdet")
def log_determinant(A: Value) -> tuple[Value, Value]:
    factors = _determinant_factors(A)
    return ops.reduce(common.sign(factors), "prod", -1), ops.reduce(ops.log(ops.abs(factors)), "sum", -1)


@row("_linalg_det")
def determinant_with_factors(A: Value) -> tuple[Value, None, None]:
    """The factors are left out. PyTorch's backward pass takes them to be of `A` or its transpose, by its strides."""
    return determinant(A), None, None


@row("_linalg_slogdet")
def log_determinant_with_factors(A: Value) -> tuple[Value, Value, None, None]:
    return *log_determinant(A), None, None


@row()
def linalg_solve_triangular(
    self: Value, B: Value, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    a, b = (_transposed_if(not left, x) for x in (_square(self), B))
    return _transposed_if(not left, solve_triangular(a, b, upper == left, unitriangular))


@row()
def triangular_solve(
    self: Value, A: Value, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Value, Value]:
    x = solve_triangular(_transposed_if(transpose, _square(A)), self, upper != transpose, unitriangular)
    return x, factorizations.with_batch_of(A, self)


@row()
def linalg_cholesky_ex(self: Value, upper: bool = False, check_errors: bool = False) -> tuple[Value, Value]:
    """PyTorch's gradient is symmetric, although only one triangle is read."""
    a = _transposed_if(upper, _square(self))
    lower = factorizations.cholesky(ops.differentiated_as(a, (a + ops.swap_axes(a)) * 0.5))
    return _transposed_if(upper, lower), _info(~(diagonal(lower, 0, -2, -1) > 0), check_errors)


@row("linalg_cholesky", "cholesky")
def cholesky(self: Value, upper: bool = False) -> Value:
    return linalg_cholesky_ex(self, upper, check_errors=True)[0]


@row()
def cholesky_solve(self: Value, input2: Value, upper: bool = False) -> Value:
    lower = _transposed_if(upper, _square(input2))
    return solve_triangular(ops.swap_axes(lower), solve_triangular(lower, self, upper=False), upper=True)


@row()
def cholesky_inverse(self: Value, upper: bool = False) -> Value:
    ops.check(ops.not_equal(diagonal(self, 0, -2, -1), 0), NOT_FACTORED)
    return cholesky_solve(identity(self.shape, self.dtype), self, upper)


@row()
def geqrf(self: Value) -> tuple[Value, Value]:
    return factorizations.householder(self)


@row("linalg_householder_product", "orgqr")
def householder_product(input: Value, tau: Value) -> Value:
    return reflect(input, tau, identity(input.shape, input.dtype))


@row()
def ormqr(self: Value, input2: Value, input3: Value, left: bool = True, transpose: bool = False) -> Value:
    return _transposed_if(not left, reflect(self, input2, _transposed_if(not left, input3), transpose == left))


@row()
def linalg_qr(A: Value, mode: str = "reduced") -> tuple[Value, Value]:
    only("mode", mode, "reduced", "complete", "r")
    packed, weights = factorizations.householder(A)
    inner = A.shape[-2] if mode == "complete" else weights.shape[-1]
    r = common.triangle(ops.narrow(packed, -2, 0, inner), 0, upper=True)
    if mode == "r":
        return ops.full([0], 0, A.dtype), r
    return reflect(packed, weights, identity((*A.shape[:-1], inner), A.dtype)), r
