"""Derivatives of elementwise primitives. Where there is a kink or a pole, the value is PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Callable

from graphweld import ops
from graphweld.autodiff.rules.table import derivative
from graphweld.ir import Node, Op, Value


def _share(g: Value, wins: Value, loses: Value) -> Value:
    """All of `g`, none of it, or half in a tie."""
    return ops.select(wins, g, ops.select(loses, 0, 0.5 * g))


def _squared_radius(a: Value, b: Value) -> Value:
    """Infinite at the origin, where the angle has no slope."""
    total = a * a + b * b
    return ops.select(ops.equal(total, 0), math.inf, total)


def _bell(x: Value) -> Value:
    return 2 / math.sqrt(math.pi) * ops.exp(-(x * x))


# For each operand, its cotangent from the result's cotangent g, the result y and the operands.
_PARTIALS: dict[Op, tuple[Callable[..., Value] | None, ...]] = {
    ops.add: (lambda g, y, a, b: g, lambda g, y, a, b: g),
    ops.sub: (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    ops.mul: (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    ops.div: (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (y / b)),
    ops.rem: (lambda g, y, a, b: g, lambda g, y, a, b: -g * ops.round((a - y) / b)),
    ops.pow: (
        lambda g, y, a, b: ops.select(ops.equal(b, 0), 0, g * (b * ops.pow(a, ops.select(ops.equal(b, 0), 1, b - 1)))),
        lambda g, y, a, b: g * (y * ops.log(ops.select(ops.equal(a, 0) & (b >= 0), 1, a))),
    ),
    ops.maximum: (lambda g, y, a, b: _share(g, a > b, a < b), lambda g, y, a, b: _share(g, b > a, b < a)),
    ops.minimum: (lambda g, y, a, b: _share(g, a < b, a > b), lambda g, y, a, b: _share(g, b < a, b > a)),
    ops.atan2: (lambda g, y, a, b: g * b / _squared_radius(a, b), lambda g, y, a, b: -g * a / _squared_radius(a, b)),
    ops.neg: (lambda g, y, x: -g,),
    ops.abs: (lambda g, y, x: ops.select(x > 0, g, ops.select(x < 0, -g, 0)),),
    ops.floor: (None,),
    ops.ceil: (None,),
    ops.trunc: (None,),
    ops.round: (None,),
    ops.sqrt: (lambda g, y, x: g / (2 * y),),
    ops.exp: (lambda g, y, x: g * y,),
    ops.expm1: (lambda g, y, x: g * ops.exp(x),),
    ops.log: (lambda g, y, x: g / x,),
    ops.log1p: (lambda g, y, x: g / (1 + x),),
    ops.tanh: (lambda g, y, x: g * (1 - y * y),),
    ops.sigmoid: (lambda g, y, x: g * (y * (1 - y)),),
    ops.erf: (lambda g, y, x: g * _bell(x),),
    ops.erfc: (lambda g, y, x: -g * _bell(x),),
    ops.sin: (lambda g, y, x: g * ops.cos(x),),
    ops.cos: (lambda g, y, x: -g * ops.sin(x),),
    ops.select: (None, lambda g, y, c, a, b: ops.select(c, g, 0), lambda g, y, c, a, b: ops.select(c, 0, g)),
    ops.cast: (lambda g, y, x: ops.cast(g, x.dtype),),
    ops.bitcast: (None,),
}


@derivative(*_PARTIALS)
def _elementwise(node: Node, at: int, g: Value) -> Value | None:
    partial = _PARTIALS[node.op][at]
    return partial(g, node.output, *node.inputs) if partial else None
