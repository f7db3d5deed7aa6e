"""Activation functions. Those that are not composites are plain formulas, which several dialects have.

At a kink, the gradient is PyTorch's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from graphweld.ir import Dim, Value
from graphweld.ir.types import FLOATS
from graphweld.ops.composite import composite
from graphweld.ops.elementwise import abs, cast, equal, erf, exp, expm1, log1p, maximum, minimum, select, sigmoid, tanh
from graphweld.ops.precision import rounded_once
from graphweld.ops.reductions import reduce
from graphweld.ops.samples import Sample, floats
from graphweld.ops.sources import scalar

Bound: TypeAlias = "Value | Dim | float | None"


@composite(Sample(floats(3, 19)))
def relu(x: Value) -> Value:
    return maximum(x, 0)


@composite(
    Sample(floats(3, 19), floats(high=-0.5), floats(19, low=0.5)),
    Sample(floats(3, 19), None, floats(), flat_at_bounds=True),
)
def clamp(x: Value, low: Value | None, high: Value | None, *, flat_at_bounds: bool = False) -> Value:
    """At a bound, all of the gradient goes to `x`, or with `flat_at_bounds` none of it."""
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def clip(x: Value, low: Bound, high: Bound, flat_at_bounds: bool = False) -> Value:
    """`clamp`, with bounds that may be numbers or sizes."""
    if x.dtype not in FLOATS:  # integers may be sizes, which are followed only through primitives
        return clamp.function(x, low, high)
    bounds = (at if at is None or isinstance(at, Value) else scalar(at, x.dtype) for at in (low, high))
    return clamp(x, *bounds, flat_at_bounds=flat_at_bounds)


def relu6(x: Value) -> Value:
    return clip(x, 0, 6, flat_at_bounds=True)


def hard_sigmoid(x: Value, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return clip(affine(x, alpha, beta), 0, 1, flat_at_bounds=True)


def affine(x: Value, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


def leaky_relu(x: Value, alpha: Value | float = 0.01) -> Value:
    return select(x > 0, x, x * alpha)


def thresholded_relu(x: Value, alpha: float = 1.0) -> Value:
    return select(alpha < x, x, 0)


def elu(x: Value, alpha: float = 1.0) -> Value:
    negative = select(x > 0, 0, x)  # an overflow would spoil the slope, and `minimum` would halve it at 0
    return select(x > 0, x, expm1(negative) * alpha)


def scaled_tanh(x: Value, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return tanh(x * beta) * alpha


def silu(x: Value) -> Value:
    return x * sigmoid(x)


def softsign(x: Value) -> Value:
    return x / (1 + abs(x))


def softplus(x: Value) -> Value:
    """Each side of 0 is one smooth formula. With `relu` and `abs`, the derivative at 0 would be that of their kinks."""
    return select(x > 0, x, 0) + log1p(exp(select(x > 0, -x, x)))


@composite(Sample(floats(3, 19)), Sample(floats(3, 19), approximate=True))
@rounded_once
def gelu(x: Value, *, approximate: bool = False) -> Value:
    if approximate:
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


@composite(Sample(floats(5, 21)), Sample(floats(2, 7, 19), axis=1))
@rounded_once
def softmax(x: Value, *, axis: int = -1) -> Value:
    weights = exp(x - reduce(x, "max", axis, keepdims=True))
    return weights * (1 / reduce(weights, "sum", axis, keepdims=True))


@composite(Sample(floats(5, 21)), Sample(floats(2, 7, 19), axis=1))
def safe_softmax(x: Value, *, axis: int = -1) -> Value:
    """A row that is masked throughout gives zeros."""
    return select(equal(reduce(x, "max", axis, keepdims=True), -math.inf), 0, softmax(x, axis=axis))


@composite(Sample(floats(5, 21)), Sample(floats(2, 7, 19), axis=0))
@rounded_once
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    shifted = x - reduce(x, "max", axis, keepdims=True)
    return shifted - log1p(exp_sum_less_one(shifted, [axis]))


def exp_sum_less_one(x: Value, axes: Sequence[int]) -> Value:
    """`sum(exp(x)) - 1`. Terms that are exactly 1 are counted apart, so that small ones do not vanish beside them."""
    ones = cast(equal(x, 0), x.dtype)
    return reduce(exp(x) - ones, "sum", axes, keepdims=True) + (reduce(ones, "sum", axes, keepdims=True) - 1)
