"""Operators that combine elements along axes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from graphweld import ops
from graphweld.formats import common
from graphweld.formats.common import elementary
from graphweld.formats.onnx.nans import without_nan_spread
from graphweld.formats.onnx.operations.table import rule_each
from graphweld.ir import Value, dims
from graphweld.ir.types import F64, FLOATS, I64
from graphweld.ops.operands import axes_of
from graphweld.ops.precision import widened

Axes = tuple[int, ...]


def _sum(x: Value, axes: Axes) -> Value:
    return ops.reduce(x, "sum", axes, True)


def _mean(x: Value, axes: Axes) -> Value:
    """ONNX leaves the mean of nothing undefined. To ONNX Runtime it is 0."""
    mean, count = ops.mean(x, axes=axes, keepdims=True), dims.product(x.shape[axis] for axis in axes)
    return mean if dims.proves(count - 1) else ops.select(ops.scalar(count, I64) > 0, mean, 0)


def _real(x: Value) -> Value:
    return widened(x) if x.dtype in FLOATS else ops.cast(x, F64)


_REDUCTIONS: dict[str, Callable[[Value, Axes], Value]] = {
    "ReduceL1": lambda x, axes: _sum(ops.abs(x), axes),
    "ReduceL2": lambda x, axes: common.root(_sum(_real(x) * _real(x), axes)),
    "ReduceLogSum": lambda x, axes: ops.log(_sum(_real(x), axes)),
    "ReduceLogSumExp": lambda x, axes: elementary.log_sum_exp(_real(x), axes, True),
    "ReduceMax": lambda x, axes: ops.reduce(without_nan_spread(x, axes), "max", axes, True),
    "ReduceMean": _mean,
    "ReduceMin": lambda x, axes: ops.reduce(without_nan_spread(x, axes), "min", axes, True),
    "ReduceProd": lambda x, axes: ops.reduce(x, "prod", axes, True),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
}


def _reduce(
    combine: Callable[[Value, Axes], Value],
    data: Value,
    axes: list[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    over = axes_of((() if noop_with_empty_axes else None) if axes in (None, []) else axes, data.rank)
    result = ops.cast(combine(data, over), data.dtype)
    return result if keepdims else ops.squeeze(result, over)


def _position(kind: str, data: Value, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    if select_last_index:
        return -ops.arg_reduce(ops.flip(data, axis), kind, axis, bool(keepdims)) + (data.shape[axis] - 1)
    return ops.arg_reduce(data, kind, axis, bool(keepdims))


def _running(kind: str, x: Value, axis: int | list[int], exclusive: int = 0, reverse: int = 0) -> Value:
    return common.cumulate(x, kind, np.asarray(axis).item(), bool(exclusive), bool(reverse))


rule_each(_reduce, _REDUCTIONS)
rule_each(_position, {"ArgMax": "max", "ArgMin": "min"})
rule_each(_running, {"CumSum": "sum", "CumProd": "prod"})
