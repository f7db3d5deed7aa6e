"""Elementwise operations, activations, reductions and sorting."""

from __future__ import annotations

import operator
from collections.abc import Callable

from graphweld import ops
from graphweld.formats import common
from graphweld.formats.common import elementary
from graphweld.formats.mil.dtypes import dtype_named
from graphweld.formats.mil.elementwise import BINARY, UNARY
from graphweld.formats.mil.operations.table import rule, rule_each
from graphweld.formats.mil.sizes import exact_on_sizes, sizes_in
from graphweld.formats.tables import only
from graphweld.ir import Value
from graphweld.ir.types import INTEGERS
from graphweld.ops import activations
from graphweld.ops.precision import rounded_once

Axes = list[int] | None

_UNARY: dict[str, Callable[[Value], Value]] = {
    **{name: op for name, (op, _) in UNARY.items()},
    **{name: elementary.FUNCTIONS[name] for name in ("acos", "asin", "atan", "atanh", "cosh", "exp2", "sinh", "tan")},
    "identity": lambda x: x,
    "sign": common.sign,
    "softplus": activations.softplus,
    "relu6": activations.relu6,
    "silu": activations.silu,
    "softsign": activations.softsign,
    "square": lambda x: x * x,
}


def _are_magnitudes(x: Value, y: Value) -> bool:
    """Then rounding down is rounding toward zero, which the graph has."""
    return bool(x.made_by(ops.abs) and y.made_by(ops.abs))


def _floor_divide(x: Value, y: Value) -> Value:
    return x / y if x.dtype in INTEGERS and _are_magnitudes(x, y) else common.floor_divide(x, y)


def _floor_mod(x: Value, y: Value) -> Value:
    return ops.rem(x, y) if _are_magnitudes(x, y) else common.floor_mod(x, y)


_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    **{name: op for name, (op, _) in BINARY.items()},
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "floor_div": exact_on_sizes(_floor_divide, operator.floordiv),
    "mod": exact_on_sizes(_floor_mod, operator.mod),
}


_REDUCTIONS: dict[str, Callable[[Value, Axes, bool], Value]] = {
    "sum": lambda x, axes, keep: ops.reduce(x, "sum", axes, keep),
    "prod": lambda x, axes, keep: ops.reduce(x, "prod", axes, keep),
    "max": lambda x, axes, keep: ops.reduce(x, "max", axes, keep),
    "min": lambda x, axes, keep: ops.reduce(x, "min", axes, keep),
    "mean": lambda x, axes, keep: ops.mean(x, axes=axes, keepdims=keep),
    "l1_norm": lambda x, axes, keep: ops.reduce(ops.abs(x), "sum", axes, keep),
    "l2_norm": rounded_once(lambda x, axes, keep: common.root(ops.reduce(x * x, "sum", axes, keep))),
    "sum_square": lambda x, axes, keep: ops.reduce(x * x, "sum", axes, keep),
    "log_sum": rounded_once(lambda x, axes, keep: ops.log(ops.reduce(x, "sum", axes, keep))),
    "log_sum_exp": elementary.log_sum_exp,
}


def _unary(function: Callable[[Value], Value], x: Value) -> Value:
    return function(x)


def _binary(function: Callable[[Value, Value], Value], x: Value, y: Value) -> Value:
    return function(x, y)


def _reduce(function: Callable[..., Value], x: Value, axes: Axes = None, keep_dims: bool = False) -> Value:
    return function(x, axes, keep_dims)


def _arg_reduce(kind: str, x: Value, axis: int = -1, keep_dims: bool = False, output_dtype: str = "int32") -> Value:
    return ops.cast(ops.arg_reduce(x, kind, axis, keep_dims), dtype_named(output_dtype))


rule_each(_unary, _UNARY)
rule_each(_binary, _BINARY)
rule_each(_reduce, {f"reduce_{name}": function for name, function in _REDUCTIONS.items()})
rule_each(_arg_reduce, {"reduce_argmax": "max", "reduce_argmin": "min"})


@rule("cast")
def cast(x: Value, dtype: str) -> Value:
    return ops.cast(x, dtype_named(dtype))


@rule("select")
def select(cond: Value, a: Value, b: Value) -> Value:
    return ops.select(cond, a, b)


@rule("clip")
def clip(x: Value, alpha: float, beta: float) -> Value:
    return ops.clip(x, alpha, beta)


@rule("threshold")
def threshold(x: Value, alpha: float) -> Value:
    return ops.clip(x, alpha, None)


@rule("log")
def log(x: Value, epsilon: float = 1e-45) -> Value:
    return rounded_once(lambda x: ops.log(x + epsilon))(x) if epsilon else ops.log(x)


@rule("rsqrt")
@rounded_once
def rsqrt(x: Value, epsilon: float = 1e-12) -> Value:
    return 1 / ops.sqrt(x + epsilon)


@rule("inverse")
@rounded_once
def inverse(x: Value, epsilon: float = 1e-4) -> Value:
    return 1 / (x + epsilon)


@rule("gelu")
def gelu(x: Value, mode: str = "EXACT") -> Value:
    only("mode", mode, "EXACT", "TANH_APPROXIMATION", "SIGMOID_APPROXIMATION")
    if mode == "SIGMOID_APPROXIMATION":
        return rounded_once(lambda x: x * ops.sigmoid(1.702 * x))(x)
    return ops.gelu(x, approximate=mode != "EXACT")


rule("elu")(activations.elu)
rule("linear_activation")(activations.affine)
rule("scaled_tanh")(activations.scaled_tanh)
rule("sigmoid_hard")(activations.hard_sigmoid)


@rule("leaky_relu")
def leaky_relu(x: Value, alpha: float = 0.01) -> Value:
    """`alpha` is read as a number, since it may be float32 where `x` is float16."""
    return activations.leaky_relu(x, alpha)


@rule("prelu")
def prelu(x: Value, alpha: Value) -> Value:
    return activations.leaky_relu(x, ops.per_channel(ops.cast(alpha, x.dtype), x.rank))


@rule("clamped_relu")
def clamped_relu(x: Value, alpha: float, beta: float) -> Value:
    return ops.clip(activations.leaky_relu(x, alpha), None, beta, flat_at_bounds=True)


@rule("thresholded_relu")
def thresholded_relu(x: Value, alpha: float = 1.0) -> Value:
    return ops.select(x < alpha, 0, x)


@rule("softplus_parametric")
def softplus_parametric(x: Value, alpha: Value, beta: Value) -> Value:
    alpha, beta = (ops.per_channel(ops.cast(vector, x.dtype), x.rank) for vector in (alpha, beta))
    return alpha * activations.softplus(beta * x)


@rule("softmax")
def softmax(x: Value, axis: int = -1) -> Value:
    return ops.softmax(x, axis=axis)


@rule("cumsum")
def cumsum(x: Value, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Value:
    return common.cumulate(x, "sum", axis, exclusive, reverse)


@rule("topk")
def topk(
    x: Value,
    k: Value | None = None,
    axis: int = -1,
    ascending: bool = False,
    sort: bool = True,
    return_indices: bool = True,
    output_indices_dtype: str = "int32",
) -> list[Value]:
    """Without `sort` any order is allowed, so the results are always sorted."""
    (count,) = [1] if k is None else sizes_in(k, x.shape[axis])
    values, places = ops.top_k(x, count, axis, largest=not ascending)
    return [values, ops.cast(places, dtype_named(output_indices_dtype))] if return_indices else [values]


@rule("argsort")
def argsort(x: Value, axis: int = -1, ascending: bool = False) -> Value:
    return ops.cast(ops.top_k(x, x.shape[axis], axis, largest=not ascending)[1], "int32")
