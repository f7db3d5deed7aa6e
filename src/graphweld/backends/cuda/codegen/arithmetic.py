"""The elementwise primitives as Triton expressions. Lanes may hold any bits, and none of these is undefined on any."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphweld.ir import DType
from graphweld.ir.types import BF16, BOOL, F16, F32, F64, FLOATS, INTEGERS, NARROW_FLOATS, SIGNED, U8, extremes
from graphweld.ops.elementwise import saturation_type

# The functions of NVIDIA's libdevice. Triton's own `exp` and square root are approximate.
LIBDEVICE = {
    **{name: name for name in ("exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "sin", "cos", "atan2", "pow")},
    **{"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint", "sqrt": "sqrt_rn"},
    **{"div": "div_rn", "rem": "fmod"},
}
COMBINERS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "bit_and": "&", "bit_or": "|", "bit_xor": "^"}
_COMPARISONS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="}


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def parameter_type(dtype: DType) -> str:
    """As a kernel's signature has it. Flags are bytes in memory."""
    return "bf16" if dtype == BF16 else f"{ {'f': 'fp', 'i': 'i'}.get(dtype.kind, 'u') }{8 * dtype.itemsize}"


def literal(value: Any, dtype: DType, shape: tuple[int, ...] = ()) -> str:
    array = np.asarray(value, dtype)
    number = array.item()
    if dtype in FLOATS and (dtype in NARROW_FLOATS or not math.isfinite(number) or str(number) == "-0.0"):
        bits = array.view(f"u{dtype.itemsize}")
        return bitcast(literal(bits, bits.dtype, shape), dtype)
    return f"tl.full({shape}, {number if dtype in FLOATS else int(number)}, {type_name(dtype)})"


def bitcast(x: str, dtype: DType) -> str:
    return f"{x}.to({type_name(dtype)}, bitcast=True)"


def cast(x: str, source: DType, dtype: DType) -> str:
    """What the `cast` operation gives."""
    if source == dtype:
        return x
    if source in NARROW_FLOATS:
        return cast(f"from_bfloat16({x})" if source == BF16 else f"{x}.to(tl.float32)", F32, dtype)
    if dtype == BOOL:
        return f"({x} != 0)"
    if source == BOOL:
        return cast(f"{x}.to(tl.uint8)", U8, dtype)
    if dtype == BF16:
        return f"to_bfloat16({cast(x, source, F32)})"
    if dtype == F16 and source != F64:
        x = cast(x, source, F32)
    if source in FLOATS and dtype in INTEGERS:
        wide = saturation_type(dtype)
        low, high = (literal(float(limit), source) for limit in np.add(extremes(wide), (0.0, 1.0)))
        inside = f"tl.where(({x} > {low}) & ({x} < {high}), {x}, 0.0).to({type_name(wide)})"
        least, most = (literal(limit, wide) for limit in extremes(wide))
        x = f"tl.where({x} >= {high}, {most}, tl.where({x} <= {low}, {least}, {inside}))"
    return f"{x}.to({type_name(dtype)})"


def apply(name: str, dtype: DType, *args: str) -> str:
    """An `Arithmetic` operation, "select" or "saturate", on variables of which the last has this type."""
    if name == "select":
        return f"tl.where({', '.join(args)})"
    if name in _COMPARISONS:
        return f" {_COMPARISONS[name]} ".join(cast(arg, dtype, U8) if dtype == BOOL else arg for arg in args)
    if dtype == BOOL:
        return f"{args[0]} == 0" if name == "bit_not" else f" {_LOGIC[name]} ".join(args)
    if name in _OPERATORS:
        return f" {_OPERATORS[name]} ".join(args)
    if name in ("maximum", "minimum"):
        return f"tl.{name}({', '.join(args)}{', tl.PropagateNan.ALL' * (dtype in FLOATS)})"
    if dtype not in FLOATS:
        return _INTEGER[name](dtype, *args)
    return f"libdevice.{LIBDEVICE[name]}({', '.join(args)})" if name in LIBDEVICE else _FLOAT[name](*args)


def _quotient(dtype: DType, a: str, b: str) -> str:
    """Reporting a division by zero is the caller's job."""
    one = literal(1, dtype)
    if dtype not in SIGNED:
        return f"{a} // tl.maximum({b}, {one})"
    return f"tl.where({b} == -1, {a} * {b}, {a} // tl.where(({b} == 0) | ({b} == -1), {one}, {b}))"


def _shift(operator: str, dtype: DType, a: str, amount: str) -> str:
    last = literal(8 * dtype.itemsize - 1, dtype)
    within = f"({amount} >= 0) & ({amount} <= {last})"
    shifted = f"{a} {operator} tl.where({within}, {amount}, {last})"
    return shifted if operator == ">>" and dtype in SIGNED else f"tl.where({within}, {shifted}, {literal(0, dtype)})"


_LOGIC = {"bit_and": "&", "minimum": "&", "bit_or": "|", "maximum": "|", "bit_xor": "^"}
_INTEGER: dict[str, Callable[..., str]] = {
    "neg": lambda dtype, x: f"{literal(0, dtype)} - {x}",
    "abs": lambda dtype, x: f"tl.where({x} < 0, {literal(0, dtype)} - {x}, {x})",
    "bit_not": lambda dtype, x: f"{x} ^ {literal(~dtype.type(0), dtype)}",
    "div": _quotient,
    "rem": lambda dtype, a, b: f"{a} - ({_quotient(dtype, a, b)}) * {b}",
    "pow": lambda dtype, a, b: f"integer_power({a}, {b})",
    "shift_left": lambda *operands: _shift("<<", *operands),
    "shift_right": lambda *operands: _shift(">>", *operands),
}
_FLOAT: dict[str, Callable[..., str]] = {
    "neg": lambda x: f"{x} * -1.0",  # Triton's own is 0 - x, which loses the sign of a zero
    "abs": lambda x: f"tl.abs({x})",
    "sigmoid": lambda x: f"sigmoid({x})",
    "exp_nonpositive": lambda x: f"libdevice.exp({x})",
    "saturate": lambda x, low, high, other: (
        f"tl.where({x} != {x}, {other}, tl.minimum(tl.maximum({x}, {low}), {high}))"
    ),
}
