"""Derivatives of composites that are cheaper or more exact than those of their decompositions."""

from __future__ import annotations

import math

from graphweld import ops
from graphweld.autodiff.rules.table import derivative
from graphweld.autodiff.rules.views import sum_to
from graphweld.errors import UnsupportedError
from graphweld.ir import Node, Value
from graphweld.ir.types import BOOL


@derivative(ops.relu)
def _relu(node: Node, at: int, g: Value) -> Value:
    return ops.select(node.output <= 0, 0, g)  # the result is kept anyway, so the operand need not be


@derivative(ops.with_slopes)
def _with_slopes(node: Node, at: int, g: Value) -> Value | None:
    if at % 2 == 0:
        return None
    x, slope = node.inputs[at : at + 2]
    g = ops.select(slope, g, 0) if slope.dtype == BOOL else g * slope
    return ops.cast(sum_to(ops.broadcast(g, ops.broadcast_shape(g.shape, x.shape)), x.shape), x.dtype)


@derivative(ops.differentiable)
def _differentiable(node: Node, at: int, g: Value) -> Value | None:
    if not node.attrs["times"]:
        raise UnsupportedError("this operation has only a first derivative", remedy="Use PyTorch for higher ones.")
    return None if at else ops.differentiable(g, *node.inputs, times=node.attrs["times"] - 1)


@derivative(ops.clamp)
def _clamp(node: Node, at: int, g: Value) -> Value:
    x, low, high = ops.with_gaps(node)
    assert x is not None
    within = ops.less if node.attrs["flat_at_bounds"] else ops.less_equal
    if at == 0:
        conditions = [within(a, b) for a, b in ((low, x), (x, high)) if a is not None and b is not None]
    elif at == 1 and low is not None:
        conditions = [x < low] if high is None else [x < low, low < high]
    else:
        conditions = [x > high] if low is None else [(x > high) | (low > high)]
    for condition in conditions:
        g = ops.select(condition, g, 0)
    return sum_to(g, node.inputs[at].shape)


@derivative(ops.gelu)
def _gelu(node: Node, at: int, g: Value) -> Value:
    """Recomputed from the operand alone, in forms that keep their precision in the left tail."""
    (x,) = node.inputs
    if not node.attrs["approximate"]:
        return g * (0.5 * ops.erfc(x * -math.sqrt(0.5)) + x * ops.exp(-0.5 * (x * x)) * (1 / math.sqrt(2 * math.pi)))
    scale, cubic = 2 * math.sqrt(2 / math.pi), 0.044715
    gate = ops.sigmoid(x * (scale + scale * cubic * (x * x)))
    return g * (gate + gate * (1 - gate) * x * (scale + 3 * scale * cubic * (x * x)))


@derivative(ops.softmax, ops.safe_softmax)
def _softmax(node: Node, at: int, g: Value) -> Value:
    return node.output * (g - ops.reduce(g * node.output, "sum", node.attrs["axis"], keepdims=True))


@derivative(ops.log_softmax)
def _log_softmax(node: Node, at: int, g: Value) -> Value:
    return g - ops.exp(node.output) * ops.reduce(g, "sum", node.attrs["axis"], keepdims=True)


@derivative(ops.layer_norm)
def _layer_norm(node: Node, at: int, g: Value) -> Value:
    x, has_scale = node.inputs[0], 1 not in (node.attrs["absent"] or ())
    if at > has_scale:
        return sum_to(g, node.inputs[at].shape)

    def mean(value: Value) -> Value:
        return ops.mean(value, axes=node.attrs["axes"], keepdims=True)

    centred = x - mean(x)
    factor = 1 / ops.sqrt(mean(centred * centred) + node.attrs["epsilon"])
    normed = centred * factor
    if at:
        return sum_to(g * normed, node.inputs[at].shape)
    g = sum_to(g * node.inputs[1] if has_scale else g, x.shape)
    return factor * (g - mean(g) - normed * mean(g * normed))
