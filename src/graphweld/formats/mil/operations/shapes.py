"""Operations that create, rearrange or index tensors."""

from __future__ import annotations

from typing import Any

from graphweld import ops
from graphweld.formats import recipes
from graphweld.formats.known import shape_tensor
from graphweld.formats.mil.operations.table import rule
from graphweld.formats.tables import choose
from graphweld.ir import Dim, Value, dims
from graphweld.ops.operands import axis_of

Mask = list[bool] | None


@rule("shape")
def shape(x: Value) -> Value:
    return shape_tensor(x.shape, "int32")


@rule("reshape")
def reshape(x: Value, shape: list[Dim]) -> Value:
    """0 copies the size that stands as far from the end."""
    return ops.reshape(x, [x.shape[at - len(shape)] if size == 0 else size for at, size in enumerate(shape)])


@rule("flatten2d")
def flatten2d(x: Value, axis: int = 1) -> Value:
    return ops.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@rule("transpose")
def transpose(x: Value, perm: list[int]) -> Value:
    return ops.transpose(x, perm)


@rule("expand_dims")
def expand_dims(x: Value, axes: list[int]) -> Value:
    return ops.unsqueeze(x, axes)


@rule("squeeze")
def squeeze(x: Value, axes: list[int] | None = None) -> Value:
    """As in PyTorch, an axis whose size is known not to be 1 stays."""
    if axes is None:
        return ops.squeeze(x, [axis for axis, size in enumerate(x.shape) if size == 1])
    return ops.squeeze(x, [axis for axis in axes if x.shape[axis] == 1 or not isinstance(x.shape[axis], int)])


def _several(values: Value | tuple[Value, ...]) -> tuple[Value, ...]:
    return (values,) if isinstance(values, Value) else values


@rule("concat")
def concat(values: Value | tuple[Value, ...], axis: int, interleave: bool = False) -> Value:
    parts = [x if x.rank else ops.unsqueeze(x, 0) for x in _several(values)]
    if not interleave:
        return ops.concat(parts, axis)
    sizes, axis = parts[0].shape, axis_of(axis, parts[0].rank)
    return ops.reshape(ops.stack(parts, axis + 1), (*sizes[:axis], sizes[axis] * len(parts), *sizes[axis + 1 :]))


@rule("stack")
def stack(values: Value | tuple[Value, ...], axis: int) -> Value:
    return ops.stack(_several(values), axis)


@rule("split")
def split(x: Value, axis: int, num_splits: int = 1, split_sizes: list[Dim] | None = None) -> list[Value]:
    return ops.split(x, axis, split_sizes or [x.shape[axis] // num_splits] * num_splits)


@rule("slice_by_index")
def slice_by_index(
    x: Value,
    begin: list[Dim],
    end: list[Dim],
    stride: list[int] | None = None,
    begin_mask: Mask = None,
    end_mask: Mask = None,
    squeeze_mask: Mask = None,
) -> Value:
    squeezed = [axis for axis, flag in enumerate(squeeze_mask or ()) if flag]
    for axis in range(x.rank):
        start = None if begin_mask and begin_mask[axis] else begin[axis]
        stop = None if end_mask and end_mask[axis] else end[axis]
        if axis in squeezed:
            start = start or 0
            x = ops.narrow(x, axis, start + x.shape[axis] if dims.proves(-start - 1) else start, 1)
        else:
            x = ops.slice_range(x, axis, start, stop, stride[axis] if stride else 1)
    return ops.squeeze(x, squeezed)


@rule("slice_by_size")
def slice_by_size(x: Value, begin: list[Dim], size: list[Dim]) -> Value:
    starts = [at + extent if dims.proves(-at - 1) else at for at, extent in zip(begin, x.shape, strict=True)]
    return ops.slice(x, starts, [extent - at if n == -1 else n for at, n, extent in zip(starts, size, x.shape)])


@rule("reverse")
def reverse(x: Value, axes: list[int] | None = None) -> Value:
    return ops.flip(x, range(x.rank) if axes is None else axes)


@rule("tile")
def tile(x: Value, reps: list[Dim]) -> Value:
    return ops.tile(x, reps)


@rule("pad")
def pad(x: Value, pad: list[Dim], mode: str = "constant", constant_val: float = 0.0) -> Value:
    pads = [(0, 0)] * (x.rank - len(pad) // 2) + list[Any](zip(pad[::2], pad[1::2], strict=True))
    if mode == "constant":
        return ops.pad(x, pads, constant_val)
    return recipes.pad_from_inside(x, pads, choose("mode", mode, {"reflect": True, "replicate": False}))


@rule("pixel_shuffle")
def pixel_shuffle(x: Value, upscale_factor: int) -> Value:
    (batch, channels, height, width), n = x.shape, upscale_factor
    blocks = ops.transpose(ops.reshape(x, (batch, channels // (n * n), n, n, height, width)), (0, 1, 4, 2, 5, 3))
    return ops.reshape(blocks, (batch, channels // (n * n), height * n, width * n))


# Indices are always checked, so `validate_indices` changes nothing.


@rule("gather")
def gather(x: Value, indices: Value, axis: int = 0, batch_dims: int = 0, validate_indices: bool = False) -> Value:
    return recipes.gather_batched(x, ops.wrap_index(indices, x.shape[axis_of(axis, x.rank)]), axis, batch_dims)


@rule("gather_along_axis")
def gather_along_axis(x: Value, indices: Value, axis: int = 0, validate_indices: bool = False) -> Value:
    return ops.take_along(x, ops.wrap_index(indices, x.shape[axis_of(axis, x.rank)]), axis)


@rule("gather_nd")
def gather_nd(x: Value, indices: Value, batch_dims: int = 0, validate_indices: bool = False) -> Value:
    columns = [ops.squeeze(column, -1) for column in ops.split(indices, -1, [1] * recipes.fixed(indices.shape[-1]))]
    batches = [ops.positions(indices.shape[:-1], axis) for axis in range(batch_dims)]
    return ops.gather(x, [*batches, *map(ops.wrap_index, columns, x.shape[batch_dims:])])


@rule("fill")
def fill(shape: list[Dim], value: Value | None = None) -> Value:
    return ops.full(shape, 0, "float32") if value is None else ops.broadcast(value, shape)


@rule("fill_like")
def fill_like(ref_tensor: Value, value: Value | None = None) -> Value:
    return fill(list(ref_tensor.shape), value)


@rule("range_1d")
def range_1d(start: Value, end: Value, step: Value) -> Value:
    return recipes.arange(start, end, step, start.dtype)
