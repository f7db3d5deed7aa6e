"""The elementary functions that the graph lacks. Each is finite, and exact, wherever a math library's is."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from graphweld import ops
from graphweld.ir import Value
from graphweld.ops.precision import rounded_once

# Beyond it, x + sqrt(x * x ± 1) is 2x in every float type, and x * x may overflow.
_HUGE = 2.0**27


def _logarithm(x: Value, base: int) -> Value:
    """The nearest power of the base is divided out first, which leaves nothing to round if `x` is one."""
    most = math.floor(-math.log(np.finfo(x.dtype).tiny, base))
    whole = ops.minimum(ops.maximum(ops.round(ops.log(x) * (1 / math.log(base))), -most), most)
    return ops.with_slopes(whole + ops.log(x / ops.pow(base, whole)) / math.log(base), x, 1 / (x * math.log(base)))


def _sinh(x: Value) -> Value:
    """2 sinh(x/2) cosh(x/2), since exp(x) overflows before the result does."""
    up, down = ops.expm1(x * 0.5), ops.expm1(x * -0.5)
    return (up - down) * ((up + down) * 0.5 + 1)


def _cosh(x: Value) -> Value:
    up, down = ops.exp(x * 0.5), ops.exp(x * -0.5)
    return up * 0.5 * up + down * 0.5 * down


def _asinh(x: Value) -> Value:
    size = ops.select(x < 0, -x, x)  # `abs` would have no slope at 0
    small, large = ops.minimum(size, 2 * _HUGE), ops.maximum(size, 1)  # nor may the unused formula's be infinite
    moderate = ops.log1p(small + small * (small / (1 + ops.sqrt(1 + small * small))))
    result = ops.select(size > _HUGE, ops.log(large) + math.log(2), moderate)
    return ops.select(x < 0, -result, result)


def _acosh(x: Value) -> Value:
    moderate = ops.log1p(x - 1 + ops.sqrt(x - 1) * ops.sqrt(x + 1))
    result = ops.select(x > _HUGE, ops.log(x) + math.log(2), moderate)
    return ops.with_slopes(result, x, 1 / ops.sqrt((x - 1) * (x + 1)))


def _cosine_of_arc(x: Value) -> Value:
    return ops.sqrt((1 - x) * (1 + x))


_FORMULAS: dict[str, Callable[[Value], Value]] = {
    "log2": lambda x: _logarithm(x, 2),
    "log10": lambda x: _logarithm(x, 10),
    "tan": lambda x: ops.sin(x) / ops.cos(x),
    "asin": lambda x: ops.atan2(x, _cosine_of_arc(x)),
    "acos": lambda x: ops.atan2(_cosine_of_arc(x), x),
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: (ops.log1p(x) - ops.log1p(-x)) * 0.5,
}
FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "exp2": lambda x: ops.pow(2, x),
    "atan": lambda x: ops.atan2(x, 1),
    **{name: rounded_once(formula) for name, formula in _FORMULAS.items()},
}


@rounded_once
def log_sum_exp(x: Value, axes: Sequence[int] | None, keepdims: bool) -> Value:
    peak = ops.reduce(x, "max", axes, keepdims=True)
    shift = ops.select(ops.abs(peak) < math.inf, peak, 0)
    total = ops.log(ops.reduce(ops.exp(x - shift), "sum", axes, keepdims))
    return total + ops.reshape(shift, total.shape)
