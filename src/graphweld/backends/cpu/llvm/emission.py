"""How LLVM spells types, constants and single instructions."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence

import numpy as np

from graphweld.backends.cpu.loops.program import ADDRESS, Register
from graphweld.ir import DType
from graphweld.ir.types import BOOL, F16, F32, F64, FLOATS, I64, NARROW_FLOATS, SIGNED, U16

_SCALARS = {ADDRESS: "ptr", BOOL: "i1", F32: "float", F64: "double"}

# For floats, signed integers, and the rest.
ARITHMETIC = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": (None, "srem", "urem"),
    "and": (None, "and", "and"),
    "or": (None, "or", "or"),
    "xor": (None, "xor", "xor"),
    "shl": (None, "shl", "shl"),
    "shr": (None, "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}
INTRINSICS = {name: name for name in ("fma", "sqrt", "floor", "ceil", "trunc", "roundeven", "copysign")}
INTRINSICS["abs"] = "fabs"


@functools.cache
def arithmetic(opcode: str, dtype: DType) -> str:
    spelled = ARITHMETIC[opcode][0 if dtype in FLOATS else 1 if dtype in SIGNED else 2]
    assert spelled and dtype not in NARROW_FLOATS, f"there is no {opcode} of {dtype}"
    return spelled


def vector_of(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


@functools.cache
def type_name(dtype: DType | None, lanes: int = 1) -> str:
    """16-bit floats travel as integers, so that LLVM never calls a library to do arithmetic on them."""
    return "void" if dtype is None else vector_of(_SCALARS.get(dtype) or f"i{dtype.itemsize * 8}", lanes)


def type_of(register: Register) -> str:
    return type_name(register.dtype, register.lanes)


def suffix(register: Register) -> str:
    """A type as it appears in an intrinsic's name."""
    dtype = register.dtype
    scalar = "p0" if dtype == ADDRESS else f"{'f' if dtype in (F32, F64) else 'i'}{dtype.itemsize * 8}"
    return scalar if register.lanes == 1 else f"v{register.lanes}{scalar}"


def constant(register: Register) -> str:
    dtype, value = register.dtype, register.literal
    if dtype is I64 and register.lanes == 1 and type(value) is int and abs(value) < 2**63:  # most are such
        return str(value)
    with np.errstate(over="ignore"):
        if dtype == ADDRESS:
            text = "null"
        elif dtype == BOOL:
            text = "true" if value else "false"
        elif dtype in NARROW_FLOATS:
            text = str(np.asarray(value, dtype).view(U16))
        elif dtype in FLOATS:
            text = "0x" + struct.pack(">d", float(dtype.type(value))).hex().upper()
        else:
            half = 1 << (dtype.itemsize * 8 - 1)
            text = str((int(value) + half) % (2 * half) - half)
    return text if register.lanes == 1 else f"splat ({type_name(dtype)} {text})"


def integers(type: str, values: Sequence[int]) -> str:
    return "<" + ", ".join(f"{type} {value}" for value in values) + ">"


def conversion(source: DType, target: DType, lanes: int) -> list[tuple[str, str]]:
    """The casts, each with its result type, that convert one dtype to another."""
    to, half = type_name(target, lanes), vector_of("half", lanes)
    if F16 in (source, target):
        assert F32 in (source, target)
        return [("bitcast", half), ("fpext", to)] if source == F16 else [("fptrunc", half), ("bitcast", to)]
    assert not NARROW_FLOATS & {source, target}
    if ADDRESS in (source, target):
        return [("ptrtoint" if source == ADDRESS else "inttoptr", to)]
    if source in FLOATS and target in FLOATS:
        return [("fpext" if target == F64 else "fptrunc", to)]
    if source in FLOATS:
        return [("fptosi" if target in SIGNED else "fptoui", to)]
    if target in FLOATS:
        return [("sitofp" if source in SIGNED else "uitofp", to)]
    if source == BOOL or source.itemsize < target.itemsize:
        return [("sext" if source in SIGNED else "zext", to)]
    return [("trunc", to)] if source.itemsize > target.itemsize else []
