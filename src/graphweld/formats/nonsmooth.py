"""Non-smooth functions that several dialects share, such as clamp. At a corner or a pole, the gradient is PyTorch's."""

from __future__ import annotations

from graphweld import ops
from graphweld.ir import Value
from graphweld.ir.types import FLOATS


def clamp(x: Value, low: Value | float | None, high: Value | float | None, flat_at_bounds: bool = False) -> Value:
    if x.dtype not in FLOATS:  # integers may be sizes, which are followed only through primitives
        x = x if low is None else ops.maximum(x, low)
        return x if high is None else ops.minimum(x, high)
    bounds = (at if at is None or isinstance(at, Value) else ops.scalar(at, x.dtype) for at in (low, high))
    return ops.clamp(x, *bounds, flat_at_bounds=flat_at_bounds)


def saturate(x: Value, top: float) -> Value:
    """The clamp in relu6 and the hard sigmoids, which like relu has no slope at its corners."""
    return clamp(x, 0, top, flat_at_bounds=True)


def root(total: Value, degree: float = 2) -> Value:
    """The last step of a norm or a standard deviation. At 0 its slope is 0, rather than infinite."""

    def plain(x: Value) -> Value:
        return ops.sqrt(x) if degree == 2 else ops.pow(x, 1 / degree)

    is_zero = ops.equal(total, 0)
    return ops.with_slopes(plain(total), plain(ops.select(is_zero, 1, total)), ~is_zero)


def differentiated_as(y: Value, twin: Value) -> Value:
    """`y`, with the gradient of `twin`, which is not computed."""
    return ops.with_slopes(y, twin, ops.scalar(True, "bool")) if y.dtype in FLOATS else y
