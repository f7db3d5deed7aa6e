"""Algebraic simplification: identities such as `x * 1 = x`.

>>> show(lambda x: ops.pow(ops.neg(-x * 1), 2) / 4 + x * 0)
before: add(div(pow(neg(mul(neg(x), 1)), 2), 4), mul(x, 0))
after:  add(mul(mul(x, x), 0.25), mul(x, 0))

A float times 0 stays, since it may be NaN. Every rule is exact in IEEE arithmetic, except that a cube as two products
rounds twice.
"""

from __future__ import annotations

import math

import ml_dtypes

from graphweld import ops
from graphweld.constants import splat_value
from graphweld.ir import Node, Op, Value
from graphweld.ir.types import BOOL, FLOATS, NARROW_FLOATS
from graphweld.passes.rewriter import Rules

RULES = Rules()

_NEUTRAL_ON_EITHER_SIDE: dict[Op, int] = {ops.add: 0, ops.mul: 1, ops.bit_or: 0, ops.bit_xor: 0}
_NEUTRAL: dict[Op, int] = _NEUTRAL_ON_EITHER_SIDE | {ops.sub: 0, ops.div: 1, ops.pow: 1}


@RULES.on(*_NEUTRAL)
def drop_neutral_operand(node: Node) -> Value | None:
    a, b = node.inputs
    if _is_neutral(node.op, b, a):
        return a
    return b if node.op in _NEUTRAL_ON_EITHER_SIDE and _is_neutral(node.op, a, b) else None


def _is_neutral(op: Op, operand: Value, other: Value) -> bool:
    """Adding 0.0 turns -0.0 into 0.0. That is harmless after a product, whose zeros have no set sign."""
    if (number := splat_value(operand)) != _NEUTRAL[op]:
        return False
    if number or operand.dtype not in FLOATS or other.made_by(ops.matmul, ops.conv):
        return True
    return (math.copysign(1, number) < 0) == (op is ops.add)


@RULES.on(ops.mul, ops.bit_and)
def absorb_into_zero(node: Node) -> Value | None:
    if node.output.dtype in FLOATS:
        return None
    return next((value for value in node.inputs if splat_value(value) == 0), None)


@RULES.on(ops.bit_and)
def drop_true_condition(node: Node) -> Value | None:
    a, b = node.inputs
    return None if a.dtype != BOOL else a if splat_value(b) else b if splat_value(a) else None


@RULES.on(ops.neg, ops.bit_not)
def cancel_twice(node: Node) -> Value | None:
    return inner.inputs[0] if (inner := node.inputs[0].made_by(node.op)) else None


@RULES.on(ops.div)
def multiply_by_exact_reciprocal(node: Node) -> Value | None:
    x, divisor = node.inputs[0], splat_value(node.inputs[1])
    if x.dtype not in FLOATS or divisor is None or abs(math.frexp(divisor)[0]) != 0.5:
        return None
    limits = ml_dtypes.finfo(x.dtype)
    return x * (1 / divisor) if float(limits.tiny) <= abs(1 / divisor) <= float(limits.max) else None


@RULES.on(ops.pow)
def expand_small_power(node: Node) -> Value | None:
    x, exponent = node.inputs[0], splat_value(node.inputs[1])
    if exponent == 2:
        return x * x
    if exponent == 3 and x.dtype not in NARROW_FLOATS:
        return x * x * x
    return 1 / x if exponent == -1 and x.dtype in FLOATS else None


@RULES.on(ops.select)
def decide_select(node: Node) -> Value | None:
    condition, a, b = node.inputs
    decided = True if a is b else splat_value(condition)
    return None if decided is None else a if decided else b
