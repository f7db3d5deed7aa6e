"""Primitives that combine many elements: along axes, over windows, or cumulatively."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from graphweld.errors import GraphError
from graphweld.ir import Array, Dim, DType, Op, TensorType, Value, current
from graphweld.ir.types import DTYPES, F64, FLOATS, I32, I64, NUMBERS, extremes
from graphweld.ops.operands import axes_of, axis_of, common_dtype
from graphweld.ops.samples import Sample, bools, floats, ints
from graphweld.ops.views import squeeze
from graphweld.ops.windows import Window

_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def identity(kind: str, dtype: DType) -> Any:
    """The result of combining nothing."""
    return {"sum": 0, "prod": 1, "max": extremes(dtype)[0], "min": extremes(dtype)[1]}[kind]


def _combinable(op: Op, x: TensorType, kind: str) -> DType:
    if kind not in _UFUNCS:
        raise GraphError(f"{op} combines by one of {list(_UFUNCS)}, not {kind!r}")
    return common_dtype(op, [x], NUMBERS if kind in ("sum", "prod") else DTYPES)


def _accumulator(kind: str, dtype: DType) -> DType:
    return F64 if kind == "sum" and dtype in FLOATS else dtype


class Reduce(Op):
    """The "sum", "prod", "max" or "min" over axes. On bool, "max" is any and "min" is all."""

    def __call__(self, x: Value, kind: str, axes: int | Iterable[int] | None = None, keepdims: bool = False) -> Value:
        over = axes_of(axes, x.rank)
        result = current().emit(self, [x], kind=kind, axes=over)[0] if over else x
        return result if keepdims else squeeze(result, over)

    def infer(self, x: TensorType, *, kind: str, axes: tuple[int, ...]) -> TensorType:
        return TensorType([1 if at in axes else size for at, size in enumerate(x.shape)], _combinable(self, x, kind))

    def evaluate(self, x: Array, *, kind: str, axes: tuple[int, ...]) -> Array:
        start = identity(kind, x.dtype)
        return _UFUNCS[kind].reduce(x, axes, _accumulator(kind, x.dtype), keepdims=True, initial=start)

    def samples(self) -> Iterable[Sample]:
        for kind in _UFUNCS:
            yield from (Sample(floats(3, 5, 19), kind, axes) for axes in (2, 0, (0, 2), None))
            yield Sample(ints(4, 33, dtype=I32), kind, 1, keepdims=True)
        yield from (Sample(floats(3, 0), "sum", 1), Sample(floats(2, 5000), "sum", 1), Sample(bools(5, 3), "min", 1))


class ArgReduce(Op):
    """The first position of the "max" or "min" along an axis. NaN wins either way."""

    def __call__(self, x: Value, kind: str, axis: int, keepdims: bool = False) -> Value:
        result = current().emit(self, [x], kind=kind, axis=axis_of(axis, x.rank))[0]
        return result if keepdims else squeeze(result, axis)

    def infer(self, x: TensorType, *, kind: str, axis: int) -> TensorType:
        return TensorType([1 if at == axis else size for at, size in enumerate(x.shape)], I64)

    def conditions(self, x: TensorType, *, kind: str, axis: int) -> Iterable[Dim]:
        return (x.shape[axis] - 1,)

    def evaluate(self, x: Array, *, kind: str, axis: int) -> Array:
        return (np.argmax if kind == "max" else np.argmin)(x, axis, keepdims=True)

    def samples(self) -> Iterable[Sample]:
        return Sample(floats(3, 37), "max", 1), Sample(ints(37, 3), "min", 0), Sample(bools(4, 5), "max", -1)


class Cumulate(Op):
    """The running "sum", "prod", "max" or "min" along an axis, each element included."""

    def __call__(self, x: Value, kind: str, axis: int) -> Value:
        return current().emit(self, [x], kind=kind, axis=axis_of(axis, x.rank))[0]

    def infer(self, x: TensorType, *, kind: str, axis: int) -> TensorType:
        return TensorType(x.shape, _combinable(self, x, kind))

    def evaluate(self, x: Array, *, kind: str, axis: int) -> Array:
        return _UFUNCS[kind].accumulate(x, axis, _accumulator(kind, x.dtype))

    def samples(self) -> Iterable[Sample]:
        return Sample(floats(3, 37), "sum", 1), Sample(ints(5, 19), "prod", 0), Sample(floats(2, 9, 3), "max", 1)


class Pool(Op):
    """The "sum" or "max" over a window that slides along the last axes. Padding counts for nothing."""

    def __call__(
        self,
        x: Value,
        kind: str,
        sizes: Sequence[int],
        strides: Sequence[int] | None = None,
        pads: Sequence[Sequence[Dim]] | None = None,
        dilations: Sequence[int] | None = None,
    ) -> Value:
        window = Window.of(sizes, strides, pads, dilations).trimmed(x.shape)
        return current().emit(self, [x], kind=kind, sizes=window.sizes, **window.attrs)[0]

    def infer(self, x: TensorType, *, kind: str, **window: Any) -> TensorType:
        kept = x.shape[: x.rank - len(window["sizes"])]
        return TensorType((*kept, *Window(**window).positions(x.shape)), _combinable(self, x, kind))

    def conditions(self, x: TensorType, *, kind: str, **window: Any) -> Iterable[Dim]:
        return Window(**window).positions(x.shape)

    def evaluate(self, x: Array, *, kind: str, **window: Any) -> Array:
        taps = (view for _, view in Window(**window).taps(x, identity(kind, x.dtype)))
        result = next(taps).astype(_accumulator(kind, x.dtype))
        for view in taps:
            _UFUNCS[kind](result, view, out=result)
        return result

    def samples(self) -> Iterable[Sample]:
        yield Sample(floats(2, 19, 9, 8), "max", (3, 3), (2, 2), ((1, 1), (1, 1)))
        yield Sample(floats(1, 3, 41), "sum", (4,), (1,), ((0, 2),), (2,))
        yield Sample(ints(1, 2, 4, 5, 6), "max", (2, 2, 3))


reduce = Reduce("reduce")
arg_reduce = ArgReduce("arg_reduce")
cumulate = Cumulate("cumulate")
pool = Pool("pool")
