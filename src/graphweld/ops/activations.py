"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphweld.ir import Value
from graphweld.ops.composite import composite
from graphweld.ops.elementwise import cast, equal, erf, exp, log1p, maximum, tanh
from graphweld.ops.reductions import reduce
from graphweld.ops.samples import Sample, floats


@composite(Sample(floats(3, 19)))
def relu(x: Value) -> Value:
    return maximum(x, 0)


@composite(Sample(floats(3, 19)), Sample(floats(3, 19), approximate=True))
def gelu(x: Value, *, approximate: bool = False) -> Value:
    if approximate:
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


@composite(Sample(floats(5, 21)), Sample(floats(2, 7, 19), axis=1))
def softmax(x: Value, *, axis: int = -1) -> Value:
    weights = exp(x - reduce(x, "max", axis, keepdims=True))
    return weights * (1 / reduce(weights, "sum", axis, keepdims=True))


@composite(Sample(floats(5, 21)), Sample(floats(2, 7, 19), axis=0))
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    shifted = x - reduce(x, "max", axis, keepdims=True)
    return shifted - log1p(exp_sum_less_one(shifted, [axis]))


def exp_sum_less_one(x: Value, axes: Sequence[int]) -> Value:
    """`sum(exp(x)) - 1`. Terms that are exactly 1 are counted apart, so that small ones do not vanish beside them."""
    ones = cast(equal(x, 0), x.dtype)
    return reduce(exp(x) - ones, "sum", axes, keepdims=True) + (reduce(ones, "sum", axes, keepdims=True) - 1)
