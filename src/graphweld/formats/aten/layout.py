"""The strides that PyTorch would give a tensor. They decide what aliases or copies, and what `as_strided` sees."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from graphweld import ops
from graphweld.ir import Dim, Node, Shape, dims


def dense(shape: Sequence[Dim], like: Sequence[Dim] | None = None) -> Shape:
    """Strides without gaps: row-major, or with the axes in the order that the strides `like` have."""
    order = list(range(len(shape))) if like is None or 0 in like else axis_order(like)
    strides: list[Dim] = [0] * len(shape)
    step: Dim = 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def axis_order(strides: Sequence[Dim]) -> list[int]:
    """The axes, from the outermost in memory."""
    by_stride = functools.cmp_to_key(_larger_first)
    return sorted(range(len(strides)), key=lambda axis: by_stride(strides[axis]))


def inverse(order: Sequence[int]) -> list[int]:
    """The order of axes that undoes `order`."""
    return [order.index(axis) for axis in range(len(order))]


def _larger_first(a: Dim, b: Dim) -> int:
    if isinstance(a, int) and isinstance(b, int):
        return -int(a > b)
    larger_than_one = dict.fromkeys(dims.symbols(a) | dims.symbols(b), 2)
    return -int(a != b and dims.proves(dims.substitute(a - b, larger_than_one)))


def is_contiguous(shape: Shape, strides: Shape | None) -> bool:
    return agree(shape, strides, dense(shape))


def agree(shape: Shape, strides: Shape | None, wanted: Shape) -> bool:
    return strides is not None and all(size == 1 or a == b for size, a, b in zip(shape, strides, wanted))


def after(view: Node, strides: Shape | None) -> Shape | None:
    """The strides of a view's result, or None if no strides describe it."""
    source, result = view.inputs[0].shape, view.output.shape
    if strides is None or view.op is ops.stop_gradient:
        return strides
    if view.op is ops.transpose:
        return tuple(strides[axis] for axis in view.attrs["axes"])
    if view.op is ops.slice:
        return tuple(stride * step for stride, step in zip(strides, view.attrs["steps"]))
    if view.op is ops.broadcast:
        kept = (stride if a == b else 0 for stride, a, b in zip(strides, source, result[len(result) - len(source) :]))
        return (*[0] * (len(result) - len(source)), *kept)
    if view.op is ops.gather:
        return strides[1:] if len(view.inputs) == 2 and not view.inputs[1].rank else None
    return _reshaped(source, strides, result)


def _reshaped(shape: Shape, strides: Shape, target: Shape) -> Shape | None:
    """Each run of axes that is evenly spaced in memory must become a whole number of the target's axes."""
    runs: list[tuple[Dim, Dim]] = []  # (elements, stride), innermost first
    for size, stride in zip(shape[::-1], strides[::-1]):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif size != 1:
            runs.append((size, stride))
    found: list[Dim] = []
    filled: Dim = 1
    for size in target[::-1]:
        if len(runs) > 1 and filled == runs[0][0]:
            runs, filled = runs[1:], 1
        found.append(filled * (runs[0][1] if runs else 1))
        filled = filled * size
    return tuple(found[::-1]) if len(runs) <= 1 else None


def in_format(shape: Shape, memory_format: Any) -> Shape | None:
    """The strides that a `memory_format`, by name or by number, asks for. None keeps them as they are."""
    if memory_format in (0, "torch.contiguous_format"):
        return dense(shape)
    if memory_format in (2, 3, "torch.channels_last", "torch.channels_last_3d") and len(shape) > 3:
        batch, *spatial, channel = dense((shape[0], *shape[2:], shape[1]))
        return (batch, channel, *spatial)
    return None


def is_channels_last(shape: Shape, strides: Shape | None) -> bool:
    wanted = in_format(shape, "torch.channels_last")
    return wanted is not None and agree(shape, strides, wanted) and not is_contiguous(shape, strides)
