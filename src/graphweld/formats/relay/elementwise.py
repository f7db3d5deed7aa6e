"""Relay's operators that are exactly one of ours. A row both reads and writes."""

from graphweld import ops

UNARY = {
    **{op.name: op for op in (ops.abs, ops.floor, ops.ceil, ops.trunc, ops.sqrt, ops.exp, ops.log, ops.tanh)},
    **{op.name: op for op in (ops.sigmoid, ops.erf, ops.sin, ops.cos)},
    "negative": ops.neg,
}
BINARY = {
    **{op.name: op for op in (ops.add, ops.maximum, ops.minimum, ops.equal, ops.not_equal, ops.less, ops.less_equal)},
    **{"subtract": ops.sub, "multiply": ops.mul, "mod": ops.rem, "power": ops.pow},
    **{"left_shift": ops.shift_left, "right_shift": ops.shift_right},
}
