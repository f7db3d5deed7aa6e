"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphweld.ir import Value
from graphweld.ops.composite import composite
from graphweld.ops.elementwise import cast, equal, erf, exp, log1p, maximum, minimum, select, tanh
from graphweld.ops.precision import rounded_once
from graphweld.ops.reductions import reduce
from graphweld.ops.samples import Sample, floats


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
