"""Matrix products and convolutions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from graphweld.errors import GraphError
from graphweld.ir import Array, Dim, DType, Op, TensorType, Value, current
from graphweld.ir.types import F16, F32, F64, I32, NUMBERS
from graphweld.ops.operands import common_dtype, same_size
from graphweld.ops.samples import Sample, floats, ints
from graphweld.ops.views import broadcast, broadcast_shape, relabel, squeeze, unsqueeze
from graphweld.ops.windows import Window

_LONG_SUM = 1 << 13  # terms, beyond which a sum in float32 may drift


def _accumulator(dtype: DType, terms: int) -> DType:
    return F64 if dtype == F32 and terms > _LONG_SUM else dtype


class Matmul(Op):
    """[..., M, K] times [K, N], or times [..., K, N] with the same leading sizes. A call follows NumPy's `@`."""

    def __call__(self, a: Value, b: Value) -> Value:
        problem = f"cannot multiply {a.type} by {b.type}"
        if not a.rank or not b.rank:
            raise GraphError(problem)
        if b.rank == 1:
            return squeeze(self(a, unsqueeze(b, 1)), -1)
        if a.rank == 1:
            return squeeze(self(unsqueeze(a, 0), b), -2)
        depth = same_size(a.shape[-1], b.shape[-2], problem)
        a, b = relabel(a, (*a.shape[:-1], depth)), relabel(b, (*b.shape[:-2], depth, b.shape[-1]))
        if b.rank > 2:
            batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
            a, b = broadcast(a, (*batch, *a.shape[-2:])), broadcast(b, (*batch, *b.shape[-2:]))
        return current().emit(self, [a, b])[0]

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        if min(a.rank, b.rank) < 2 or a.shape[-1] != b.shape[-2] or b.shape[:-2] not in ((), a.shape[:-2]):
            raise GraphError(f"cannot multiply {a} by {b}")
        return TensorType((*a.shape[:-1], b.shape[-1]), common_dtype(self, (a, b), NUMBERS))

    def evaluate(self, a: Array, b: Array) -> Array:
        wide = _accumulator(a.dtype, a.shape[-1])
        return (a.astype(wide, copy=False) @ b.astype(wide, copy=False)).astype(a.dtype, copy=False)

    def samples(self) -> Iterable[Sample]:
        for m, k, n in ((1, 67, 131), (7, 5, 1), (13, 33, 65), (50, 600, 70), (0, 3, 4), (3, 0, 4)):
            yield Sample(floats(m, k), floats(k, n))
        yield from (Sample(floats(2, 3, 9, 17), floats(*batch, 17, 20)) for batch in ((), (3,), (2, 3)))
        yield from (Sample(floats(9, 17, dtype=dtype), floats(17, 20, dtype=dtype)) for dtype in (F16, F64))
        yield from (Sample(ints(5, 19, dtype=I32), ints(19, 21, dtype=I32)), Sample(floats(19), floats(19)))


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
    ) -> Value:
        window = Window.of(weight.shape[2:], strides, pads, dilations)
        if x.rank == weight.rank > 2 and not isinstance(x.shape[1], int):
            x = relabel(x, (x.shape[0], weight.shape[1] * groups, *x.shape[2:]))
        return current().emit(self, [x, weight], groups=int(groups), **window.attrs)[0]

    def infer(self, x: TensorType, weight: TensorType, *, groups: int, **window: Any) -> TensorType:
        fits = x.rank == weight.rank > 2 and groups > 0 and x.shape[1] == weight.shape[1] * groups
        if not fits or weight.shape[0] % groups != 0:
            raise GraphError(f"cannot convolve {x} with weights {weight} in {groups} group(s)")
        positions = Window(weight.shape[2:], **window).positions(x.shape)
        return TensorType((x.shape[0], weight.shape[0], *positions), common_dtype(self, (x, weight), NUMBERS))

    def conditions(self, x: TensorType, weight: TensorType, *, groups: int, **window: Any) -> Iterable[Dim]:
        return Window(weight.shape[2:], **window).positions(x.shape)

    def evaluate(self, x: Array, weight: Array, *, groups: int, **window: Any) -> Array:
        geometry = Window(weight.shape[2:], **window)
        positions: Any = geometry.positions(x.shape)
        batch, outputs, inputs, places = x.shape[0], weight.shape[0] // groups, weight.shape[1], math.prod(positions)
        result = np.zeros((batch, groups, outputs, places), _accumulator(x.dtype, math.prod(weight.shape[1:])))
        for tap, view in geometry.taps(x, 0):
            matrix = np.ascontiguousarray(weight[(..., *tap)]).reshape(groups, outputs, inputs)
            result += matmul.evaluate(matrix, np.ascontiguousarray(view).reshape(batch, groups, inputs, places))
        return result.reshape(batch, weight.shape[0], *positions).astype(x.dtype, copy=False)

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


matmul = Matmul("matmul")
conv = Conv("conv")
