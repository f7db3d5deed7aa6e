"""Primitives that order elements or choose among them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from graphweld.errors import GraphError
from graphweld.ir import Array, Dim, Op, TensorType, Value, current
from graphweld.ir.types import BOOL, FLOATS, I64, as_shape
from graphweld.ops.elementwise import cast
from graphweld.ops.operands import common_dtype
from graphweld.ops.samples import Sample, bools, floats, ints
from graphweld.ops.sources import scalar
from graphweld.ops.views import move_axis


class TopK(Op):
    """The k largest or smallest values along an axis, in order, and their positions.

    Equal values keep their order, and NaN is larger than everything. With k at the axis's size this is a sort.
    """

    def __call__(self, x: Value, k: Dim, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
        values, places = current().emit(self, [move_axis(x, axis, -1)], k=as_shape([k])[0], largest=bool(largest))
        return move_axis(values, -1, axis), move_axis(places, -1, axis)

    def infer(self, x: TensorType, *, k: Dim, largest: bool) -> Sequence[TensorType]:
        return TensorType((*x.shape[:-1], k), x.dtype), TensorType((*x.shape[:-1], k), I64)

    def conditions(self, x: TensorType, *, k: Dim, largest: bool) -> Iterable[Dim]:
        return k, x.shape[-1] - k

    def evaluate(self, x: Array, *, k: int, largest: bool) -> tuple[Array, Array]:
        if largest:
            order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
        else:
            order = np.argsort(x, kind="stable")
        return np.take_along_axis(x, order[..., :k], -1), order[..., :k]

    def samples(self) -> Iterable[Sample]:
        yield from (Sample(floats(3, 200), 7), Sample(floats(37, 2), 37, 0, largest=False), Sample(floats(5), 0))
        yield from (Sample(ints(2, 50), 20), Sample(ints(50), 50, largest=False), Sample(bools(9), 4))


class Suppress(Op):
    """Greedy non-maximum suppression: which boxes survive.

    `boxes` is [B, N, 4] as (x1, y1, x2, y2), best first; `classes` and `valid` are [B, N]. A valid box falls to an
    earlier survivor of its class whose intersection over union exceeds the scalar `threshold`, or equals it if
    `inclusive`. The ratio is 0 where the union is not positive.
    """

    def __call__(self, boxes: Value, classes: Value, valid: Value, threshold: Value | float, inclusive: bool) -> Value:
        limit = threshold if isinstance(threshold, Value) else scalar(threshold, boxes.dtype)
        return current().emit(self, [boxes, cast(classes, I64), valid, limit], inclusive=inclusive)[0]

    def infer(
        self, boxes: TensorType, classes: TensorType, valid: TensorType, threshold: TensorType, *, inclusive: bool
    ) -> TensorType:
        common_dtype(self, (boxes, threshold), FLOATS)
        rows = boxes.shape[:2]
        if (boxes.shape[2:], classes, valid, threshold.rank) != (
            (4,),
            TensorType(rows, I64),
            TensorType(rows, BOOL),
            0,
        ):
            raise GraphError(f"{self} needs boxes [B, N, 4] with classes and flags [B, N], not {boxes} and {classes}")
        return valid

    def evaluate(self, boxes: Array, classes: Array, valid: Array, threshold: Array, *, inclusive: bool) -> Array:
        keep = valid.copy()
        for rows, kinds, alive in zip(boxes, classes, keep):
            areas = (rows[:, 2] - rows[:, 0]) * (rows[:, 3] - rows[:, 1])
            for best in np.flatnonzero(alive):
                if alive[best]:
                    later = np.s_[best + 1 :]
                    sides = np.minimum(rows[later, 2:], rows[best, 2:]) - np.maximum(rows[later, :2], rows[best, :2])
                    overlap = np.maximum(sides, 0).prod(axis=1)
                    union = areas[best] + areas[later] - overlap
                    ratio = np.where(union > 0, overlap / union, 0)
                    close = ratio >= threshold if inclusive else ratio > threshold
                    alive[later] &= ~(close & (kinds[later] == kinds[best]))
        return keep

    def samples(self) -> Iterable[Sample]:
        for inclusive in (True, False):
            yield Sample(floats(2, 300, 4), ints(2, 300, low=0, high=2), bools(2, 300), 0.05, inclusive)


top_k = TopK("top_k")
suppress = Suppress("suppress")
