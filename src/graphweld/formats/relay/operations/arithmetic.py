"""Elementwise operators, reductions and sorting."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from graphweld import ops
from graphweld.formats import common
from graphweld.formats.common import elementary
from graphweld.formats.einsum import einsum as contract
from graphweld.formats.relay.elementwise import BINARY, UNARY
from graphweld.formats.relay.operations.table import rule, rule_each
from graphweld.formats.tables import Raw, choose
from graphweld.ir import Value, dims
from graphweld.ir.types import FLOATS, extremes
from graphweld.ops.operands import axes_of
from graphweld.ops.precision import rounded_once
from graphweld.ops.quantization import round_away

Axes = int | list[int] | None


_UNARY: dict[str, Callable[[Value], Value]] = {
    **UNARY,
    **dict.fromkeys(("copy", "stop_fusion", "annotation.stop_fusion"), lambda x: x),
    **dict.fromkeys(("force_cast", "annotation.force_cast"), lambda x: x),  # a hint to the quantiser
    "nn.relu": ops.relu,
    "logical_not": ops.bit_not,
    "bitwise_not": ops.bit_not,
    "round": round_away,
    "sign": common.sign,
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    **{name: function for name, function in elementary.FUNCTIONS.items() if name != "exp2"},
    **{f"fast_{op.name}": op for op in (ops.exp, ops.erf, ops.tanh)},
    "isnan": lambda x: ops.not_equal(x, x),
    "isinf": lambda x: ops.equal(ops.abs(x), math.inf),
    "isfinite": lambda x: ops.abs(x) < math.inf,
    "zeros_like": lambda x: ops.full(x.shape, 0, x.dtype),
    "ones_like": lambda x: ops.full(x.shape, 1, x.dtype),
}

_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    **BINARY,
    **{
        f"{kind}_{name}": getattr(ops, f"bit_{name}")
        for kind in ("logical", "bitwise")
        for name in ("and", "or", "xor")
    },
    "divide": ops.div,
    "floor_divide": common.floor_divide,
    "floor_mod": common.floor_mod,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "cast_like": lambda x, like: ops.cast(x, like.dtype),
    "trunc_divide": lambda a, b: ops.trunc(a / b) if a.dtype in FLOATS else a / b,
    "trunc_mod": ops.rem,
    "broadcast_to_like": lambda x, like: ops.broadcast(x, like.shape),
    "full_like": lambda like, fill: ops.broadcast(ops.cast(fill, like.dtype), like.shape),
}


OF_ONE_DTYPE = {"where", *(name for name in _BINARY if not name.endswith("_like"))}  # their last two operands


def _unary(function: Callable[[Value], Value], data: Value) -> Value:
    return function(data)


def _binary(function: Callable[[Value, Value], Value], lhs: Value, rhs: Value) -> Value:
    return function(lhs, rhs)


def _reduced(x: Value, axis: Axes, exclude: bool) -> tuple[int, ...]:
    axes = axes_of(axis, x.rank)
    return tuple(at for at in range(x.rank) if at not in axes) if exclude and axis is not None else axes


def _reduce(kind: str, data: Value, axis: Axes = None, keepdims: bool = False, exclude: bool = False) -> Value:
    axes = _reduced(data, axis, exclude)
    return ops.mean(data, axes=axes, keepdims=keepdims) if kind == "mean" else ops.reduce(data, kind, axes, keepdims)


def _arg_reduce(
    kind: str,
    data: Value,
    axis: Axes = None,
    keepdims: bool = False,
    exclude: bool = False,
    select_last_index: bool = False,
) -> Value:
    axes = _reduced(data, axis, exclude)
    if len(axes) == 1 and not select_last_index:
        return ops.cast(ops.arg_reduce(data, kind, axes[0], keepdims), "int32")
    kept = [at for at in range(data.rank) if at not in axes]
    rows = ops.reshape(ops.transpose(data, [*kept, *axes]), [*(data.shape[at] for at in kept), -1])
    found = ops.arg_reduce(ops.flip(rows, -1) if select_last_index else rows, kind, -1)
    found = ops.cast(-found + (rows.shape[-1] - 1) if select_last_index else found, "int32")
    return ops.unsqueeze(found, axes) if keepdims else found


def _cumulate(kind: str, data: Value, axis: int | None = None, dtype: str = "", exclusive: bool | None = None) -> Value:
    data = ops.cast(ops.reshape(data, [-1]) if axis is None else data, dtype or data.dtype)
    return common.cumulate(data, kind, axis or 0, bool(exclusive))


rule_each(_unary, _UNARY)
rule_each(_binary, _BINARY)
rule_each(_reduce, {kind: kind for kind in ("sum", "prod", "max", "min", "mean")} | {"any": "max", "all": "min"})
rule_each(_arg_reduce, {"argmax": "max", "argmin": "min"})
rule_each(_cumulate, {"cumsum": "sum", "cumprod": "prod"})


@rule("variance")
@rounded_once
def variance(
    data: Value, mean: Value, axis: Axes = None, keepdims: bool = False, exclude: bool = False, unbiased: bool = False
) -> Value:
    axes, centred = _reduced(data, axis, exclude), data - mean
    count = dims.product(data.shape[at] for at in axes) - int(unbiased)
    return ops.reduce(centred * centred, "sum", axes, keepdims) / count


@rule("cast")
def cast(data: Value, dtype: str) -> Value:
    return ops.cast(data, dtype)


@rule("reinterpret")
def reinterpret(data: Value, dtype: str) -> Value:
    return ops.bitcast(data, dtype)


@rule("on_device", "device_copy", "annotation.cast_hint", "annotation.compiler_begin", "annotation.compiler_end")
@rule("annotation.checkpoint", "annotation.bitpack_start", "annotation.bitpack_end")
def mark(data: Raw, **hints: Raw) -> Any:
    """Tells TVM where or how to compute a value, which stays the same."""
    return data


@rule("einsum")
def einsum(operands: tuple[Value, ...], equation: str) -> Value:
    return contract(equation, list(operands))


@rule("clip")
def clip(data: Value, a_min: float, a_max: float) -> Value:
    if data.dtype not in FLOATS:
        low, high = extremes(data.dtype)
        a_min, a_max = (int(min(max(bound, low), high)) for bound in (a_min, a_max))
    return ops.clip(data, a_min, a_max)


@rule("where")
def where(condition: Value, x: Value, y: Value) -> Value:
    if condition.rank == 1 < x.rank and x.shape[0] == condition.shape[0] not in (1, x.shape[-1]) and x.shape[-1] != 1:
        condition = ops.per_channel(condition, x.rank, 0)  # before TVM 0.8, a vector chose whole rows
    return ops.select(ops.cast(condition, bool), x, y)


@rule("topk")
def topk(
    data: Value, k: int = 1, axis: int = -1, ret_type: str = "both", is_ascend: bool = False, dtype: str = "int32"
) -> Any:
    values, places = ops.top_k(
        data, data.shape[axis] if isinstance(k, int) and k < 1 else k, axis, largest=not is_ascend
    )
    places = ops.cast(places, dtype)
    return choose("ret_type", ret_type, {"both": (values, places), "values": values, "indices": places})


@rule("argsort")
def argsort(data: Value, axis: int = -1, is_ascend: bool = True, dtype: str = "int32") -> Value:
    return topk(data, 0, axis, "indices", is_ascend, dtype)


@rule("sort")
def sort(data: Value, axis: int = -1, is_ascend: bool = True) -> Value:
    return topk(data, 0, axis, "values", is_ascend)
