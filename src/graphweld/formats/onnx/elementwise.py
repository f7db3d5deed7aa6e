"""ONNX's operators that are exactly one of ours. A row both reads and writes.

It is written only with the element types for which ONNX Runtime has a kernel.
"""

from graphweld import ops
from graphweld.ir.types import BOOL, F16, F32, F64, I32, I64, INTEGERS, U32, U64

SINGLE = frozenset({F16, F32})
REAL = SINGLE | {F64}
NUMBERS = REAL | {I32, I64}

UNARY = {
    "Abs": (ops.abs, NUMBERS | {U32, U64}),
    "BitwiseNot": (ops.bit_not, INTEGERS),
    "Ceil": (ops.ceil, REAL),
    "Cos": (ops.cos, REAL),
    "Erf": (ops.erf, SINGLE),
    "Exp": (ops.exp, REAL),
    "Floor": (ops.floor, REAL),
    "Log": (ops.log, REAL),
    "Neg": (ops.neg, NUMBERS),
    "Not": (ops.bit_not, {BOOL}),
    "Relu": (ops.relu, REAL),
    "Round": (ops.round, REAL),
    "Sigmoid": (ops.sigmoid, REAL),
    "Sin": (ops.sin, REAL),
    "Sqrt": (ops.sqrt, REAL),
    "Tanh": (ops.tanh, REAL),
}
BINARY = {
    "Add": (ops.add, NUMBERS),
    "And": (ops.bit_and, {BOOL}),
    "BitwiseAnd": (ops.bit_and, INTEGERS),
    "BitwiseOr": (ops.bit_or, INTEGERS),
    "BitwiseXor": (ops.bit_xor, INTEGERS),
    "Div": (ops.div, NUMBERS),
    "Equal": (ops.equal, NUMBERS | {BOOL}),
    "Less": (ops.less, NUMBERS),
    "LessOrEqual": (ops.less_equal, NUMBERS),
    "Mul": (ops.mul, NUMBERS),
    "Or": (ops.bit_or, {BOOL}),
    "Sub": (ops.sub, NUMBERS),
    "Xor": (ops.bit_xor, {BOOL}),
}
