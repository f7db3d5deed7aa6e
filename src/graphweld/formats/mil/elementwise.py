"""MIL's operations that are exactly one of ours, and the element types they take. A row both reads and writes."""

from graphweld import ops
from graphweld.ir.types import BOOL, F16, F32, I32, I64

REALS = frozenset((F16, F32))
NUMBERS = REALS | {I32, I64}

UNARY = {
    **{op.name: (op, REALS) for op in (ops.floor, ops.ceil, ops.round, ops.sqrt, ops.exp, ops.tanh, ops.sigmoid)},
    **{op.name: (op, REALS) for op in (ops.erf, ops.sin, ops.cos, ops.relu)},
    "abs": (ops.abs, NUMBERS),
    "logical_not": (ops.bit_not, {BOOL}),
}
BINARY = {
    **{op.name: (op, NUMBERS) for op in (ops.add, ops.sub, ops.mul, ops.pow, ops.maximum, ops.minimum)},
    **{op.name: (op, NUMBERS) for op in (ops.equal, ops.not_equal, ops.less, ops.less_equal)},
    "real_div": (ops.div, REALS),
    "logical_and": (ops.bit_and, {BOOL}),
    "logical_or": (ops.bit_or, {BOOL}),
    "logical_xor": (ops.bit_xor, {BOOL}),
}
