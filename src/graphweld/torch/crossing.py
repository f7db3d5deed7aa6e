"""Tensors as arrays and back, without a copy.

Generated code takes and gives row-major arrays. A transposed or channels-last tensor is one too, with its axes put in
the order in which they lie in memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from graphweld.ir import Array, DType
from graphweld.ir.types import BF16, I16


def memory_order(example: torch.Tensor) -> list[int]:
    """The axes from the largest stride to the smallest. Those that have no say in the layout keep their places."""
    sizes, strides = ([optimization_hint(n, fallback=2) for n in side] for side in (example.shape, example.stride()))
    moving = [axis for axis in range(example.ndim) if sizes[axis] > 1 and strides[axis]]
    ordered = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return [next(ordered) if axis in moving else axis for axis in range(example.ndim)]


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def entry(dtype: DType, order: list[int]) -> Callable[[torch.Tensor], Array]:
    """Gradients are off while a compiled graph runs, so even a parameter gives its memory without `detach`."""
    convert = _to_bfloat16 if dtype == BF16 else torch.Tensor.numpy
    return convert if order == sorted(order) else lambda tensor: convert(tensor).transpose(order)


def exit(dtype: DType, order: list[int]) -> Callable[[Array], torch.Tensor]:
    convert, axes = _from_bfloat16 if dtype == BF16 else torch.from_numpy, inverse(order)
    return convert if order == sorted(order) else lambda array: convert(array.transpose(axes))


def _to_bfloat16(tensor: torch.Tensor) -> Array:
    return tensor.view(torch.int16).numpy().view(BF16)


def _from_bfloat16(array: Array) -> torch.Tensor:
    return torch.from_numpy(array.view(I16)).view(torch.bfloat16)
