"""Integer tensors as sizes. MIL computes shapes and slice bounds with ordinary operations, from shapes or from data."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from graphweld import ops
from graphweld.errors import GraphError
from graphweld.formats.common import fixed
from graphweld.formats.known import known, shape_tensor
from graphweld.ir import Dim, Value
from graphweld.ir.types import I32, INTEGERS

Binary = Callable[[Value, Value], Value]

_MOST_SIZES = 16  # in a vector that describes a shape or its pads; a longer one is data


def elements(x: Value) -> list[Dim | Value]:
    """Each element of an integer vector: its value if that is known while reading, and otherwise a scalar tensor."""
    if x.dtype not in INTEGERS or x.rank > 1:
        raise GraphError(f"sizes must be a vector of integers, not {x.type}")
    if (array := known(x)) is not None:
        return array.ravel().tolist()
    if node := x.made_by(ops.concat):
        return [element for part in node.inputs for element in elements(part)]
    if (node := x.made_by(ops.reshape)) and not node.inputs[0].rank:
        return [node.inputs[0]]
    count = fixed(x.type.size)
    return [ops.reshape(part, ()) for part in ops.split(ops.reshape(x, [count]), 0, [1] * count)]


def sizes_in(x: Value, bound: Dim | None = None) -> list[Dim]:
    """The elements of `x`. One that depends on data is a new size, which fails the run outside 0..`bound`."""
    return [ops.define_size(size, bound) if isinstance(size, Value) else size for size in elements(x)]


def restated(x: Value) -> Value | None:
    """`x` made directly of its sizes, if it is an int32 scalar or vector of variable ones.

    Without this, each trip through a writer would add the steps that compute them once more.
    """
    if x.dtype != I32 or x.rank > 1 or not x.type.is_static or fixed(x.type.size) > _MOST_SIZES:
        return None
    if (array := known(x)) is None or array.dtype != object:
        return None
    return shape_tensor(array.tolist(), I32) if x.rank else ops.scalar(array.item(), I32)


def exact_on_sizes(on_tensors: Binary, on_sizes: Callable[[Dim, Dim], Dim]) -> Binary:
    """A division whose result is still known while reading, if it divides sizes by positive numbers."""

    def divide(x: Value, y: Value) -> Value:
        if x.dtype in INTEGERS and x.dtype == y.dtype and max(x.rank, y.rank) <= 1:
            a, b = known(x), known(y)
            if a is not None and b is not None and a.dtype == object != b.dtype and (b > 0).all():
                sizes = np.asarray(np.frompyfunc(on_sizes, 2, 1)(a, b.astype(object)), object)
                return ops.reshape(shape_tensor(sizes.ravel().tolist(), x.dtype), sizes.shape)
        return on_tensors(x, y)

    return divide
