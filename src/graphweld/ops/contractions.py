"""Matrix products and convolutions.

Either may name an `accumulator`, as JAX's `preferred_element_type` does: the operands are converted to that type, which
is also the result's. A node has the attribute only if an operand is narrower, and then it is int32 or float32.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from graphweld.errors import GraphError
from graphweld.ir import Array, Dim, DType, Node, Op, TensorType, Value, current
from graphweld.ir.types import F16, F32, F64, I8, I16, I32, NARROW_FLOATS, NUMBERS, U8, U16, as_dtype
from graphweld.ops.elementwise import cast
from graphweld.ops.operands import common_dtype, same_size
from graphweld.ops.samples import Sample, floats, ints
from graphweld.ops.views import broadcast, broadcast_shape, relabel, squeeze, unsqueeze
from graphweld.ops.windows import Window

_LONG_SUM = 1 << 13  # terms, beyond which a sum in float32 may drift
_OPERAND_TYPES = {I32: {I8, U8, I16, U16}, F32: NARROW_FLOATS | {F32, I8}}  # of each accumulator


def _emit(op: Op, a: Value, b: Value, accumulator: Any, **attrs: Any) -> Value:
    if accumulator is not None:
        if {F32} != {a.dtype, b.dtype} <= _OPERAND_TYPES.get(as_dtype(accumulator), set()):
            attrs["accumulator"] = as_dtype(accumulator)
        else:
            a, b = cast(a, accumulator), cast(b, accumulator)
    return current().emit(op, [a, b], **attrs)[0]


def without_accumulator(node: Node, a: Value, b: Value) -> Value | None:
    """The same product of operands that are cast to the accumulator first, if the node names one."""
    attrs = dict(node.attrs)
    if (accumulator := attrs.pop("accumulator", None)) is None:
        return None
    return current().emit(node.op, [cast(a, accumulator), cast(b, accumulator)], **attrs)[0]


def _result_type(op: Op, a: TensorType, b: TensorType, accumulator: DType | None) -> DType:
    if accumulator is None:
        return common_dtype(op, (a, b), NUMBERS)
    if not {a.dtype, b.dtype} <= _OPERAND_TYPES.get(accumulator, set()):
        raise GraphError(f"{op} cannot sum products of {a.dtype} and {b.dtype} in {accumulator}")
    return accumulator


def _sum_types(operand: DType, accumulator: DType | None, terms: int) -> tuple[DType, DType]:
    """The types in which NumPy sums, and gives its result. The interpreter may have widened the operands."""
    result = operand if accumulator is None else np.promote_types(operand, accumulator)
    return F64 if result == F32 and terms > _LONG_SUM else result, result


class Matmul(Op):
    """[..., M, K] times [K, N], or times [..., K, N] with the same leading sizes. A call follows NumPy's `@`."""

    def __call__(self, a: Value, b: Value, accumulator: Any = None) -> Value:
        problem = f"cannot multiply {a.type} by {b.type}"
        if not a.rank or not b.rank:
            raise GraphError(problem)
        if b.rank == 1:
            return squeeze(self(a, unsqueeze(b, 1), accumulator), -1)
        if a.rank == 1:
            return squeeze(self(unsqueeze(a, 0), b, accumulator), -2)
        depth = same_size(a.shape[-1], b.shape[-2], problem)
        a, b = relabel(a, (*a.shape[:-1], depth)), relabel(b, (*b.shape[:-2], depth, b.shape[-1]))
        if b.rank > 2:
            batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
            a, b = broadcast(a, (*batch, *a.shape[-2:])), broadcast(b, (*batch, *b.shape[-2:]))
        return _emit(self, a, b, accumulator)

    def infer(self, a: TensorType, b: TensorType, *, accumulator: DType | None = None) -> TensorType:
        if min(a.rank, b.rank) < 2 or a.shape[-1] != b.shape[-2] or b.shape[:-2] not in ((), a.shape[:-2]):
            raise GraphError(f"cannot multiply {a} by {b}")
        return TensorType((*a.shape[:-1], b.shape[-1]), _result_type(self, a, b, accumulator))

    def evaluate(self, a: Array, b: Array, *, accumulator: DType | None = None) -> Array:
        wide, result = _sum_types(a.dtype, accumulator, a.shape[-1])
        return (a.astype(wide, copy=False) @ b.astype(wide, copy=False)).astype(result, copy=False)

    def samples(self) -> Iterable[Sample]:
        for m, k, n in ((1, 67, 131), (7, 5, 1), (13, 33, 65), (50, 600, 70), (0, 3, 4), (3, 0, 4)):
            yield Sample(floats(m, k), floats(k, n))
        yield from (Sample(floats(2, 3, 9, 17), floats(*batch, 17, 20)) for batch in ((), (3,), (2, 3)))
        yield from (Sample(floats(9, 17, dtype=dtype), floats(17, 20, dtype=dtype)) for dtype in (F16, F64))
        yield from (Sample(ints(5, 19, dtype=I32), ints(19, 21, dtype=I32)), Sample(floats(19), floats(19)))
        yield Sample(ints(5, 19, low=0, high=256, dtype=U8), ints(19, 21, low=-128, high=128, dtype=I8), I32)
        yield Sample(floats(2, 9, 17, dtype=F16), floats(17, 20, dtype=F16), F32)


class Conv(Op):
    """Cross-correlates [N, C, *space] with weights [O, C / groups, *taps], padding with zeros."""

    def __call__(
        self,
        x: Value,
        weight: Value,
        strides: Sequence[int] | None = None,
        pads: Sequence[Sequence[Dim]] | None = None,
        dilations: Sequence[int] | None = None,
        groups: int = 1,
        accumulator: Any = None,
    ) -> Value:
        window = Window.of(weight.shape[2:], strides, pads, dilations)
        if x.rank == weight.rank > 2 and not isinstance(x.shape[1], int):
            x = relabel(x, (x.shape[0], weight.shape[1] * groups, *x.shape[2:]))
        return _emit(self, x, weight, accumulator, groups=int(groups), **window.attrs)

    def infer(
        self, x: TensorType, weight: TensorType, *, groups: int, accumulator: DType | None = None, **window: Any
    ) -> TensorType:
        fits = x.rank == weight.rank > 2 and groups > 0 and x.shape[1] == weight.shape[1] * groups
        if not fits or weight.shape[0] % groups != 0:
            raise GraphError(f"cannot convolve {x} with weights {weight} in {groups} group(s)")
        positions = Window(weight.shape[2:], **window).positions(x.shape)
        return TensorType((x.shape[0], weight.shape[0], *positions), _result_type(self, x, weight, accumulator))

    def conditions(
        self, x: TensorType, weight: TensorType, *, groups: int, accumulator: DType | None = None, **window: Any
    ) -> Iterable[Dim]:
        return Window(weight.shape[2:], **window).positions(x.shape)

    def evaluate(
        self, x: Array, weight: Array, *, groups: int, accumulator: DType | None = None, **window: Any
    ) -> Array:
        geometry = Window(weight.shape[2:], **window)
        positions: Any = geometry.positions(x.shape)
        batch, outputs, inputs, places = x.shape[0], weight.shape[0] // groups, weight.shape[1], math.prod(positions)
        wide, dtype = _sum_types(x.dtype, accumulator, math.prod(weight.shape[1:]))
        x, weight = x.astype(dtype, copy=False), weight.astype(dtype, copy=False)
        result = np.zeros((batch, groups, outputs, places), wide)
        for tap, view in geometry.taps(x, 0):
            matrix = np.ascontiguousarray(weight[(..., *tap)]).reshape(groups, outputs, inputs)
            result += matmul.evaluate(matrix, np.ascontiguousarray(view).reshape(batch, groups, inputs, places))
        return result.reshape(batch, weight.shape[0], *positions).astype(dtype, copy=False)

    def samples(self) -> Iterable[Sample]:
        same = ((1, 1), (1, 1))
        yield Sample(floats(2, 19, 9, 7), floats(35, 19, 3, 3), pads=same)
        yield Sample(floats(1, 3, 23, 21), floats(17, 3, 7, 7), (2, 2), ((3, 3), (3, 2)))
        yield Sample(floats(1, 33, 6, 5), floats(70, 33, 1, 1), (2, 2))
        yield Sample(floats(2, 19, 8, 9), floats(19, 1, 3, 3), (1, 2), same, groups=19)
        yield Sample(floats(1, 5, 8, 9), floats(10, 1, 3, 2), groups=5)
        yield Sample(floats(1, 24, 7, 7), floats(36, 8, 3, 3), pads=same, dilations=(2, 1), groups=3)
        yield Sample(floats(2, 5, 41), floats(7, 5, 4), (3,), ((2, 0),))
        yield Sample(floats(1, 4, 5, 4, 6, dtype=F64), floats(3, 4, 2, 3, 2, dtype=F64))
        yield Sample(ints(1, 3, 5, 5, dtype=I32), ints(4, 3, 2, 2, dtype=I32), pads=same)
        yield Sample(ints(1, 3, 5, 5, low=0, high=256, dtype=U8), ints(4, 3, 2, 2, dtype=I8), accumulator=I32)
        yield Sample(floats(1, 3, 5, 5, dtype=F16), floats(4, 3, 2, 2, dtype=F16), accumulator=F32)


matmul = Matmul("matmul")
conv = Conv("conv")
