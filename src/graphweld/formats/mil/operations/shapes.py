"""Operations that create or rearrange tensors."""

from __future__ import annotations

from typing import Any

from graphweld import ops
from graphweld.formats import common
from graphweld.formats.known import known, shape_tensor
from graphweld.formats.mil.operations.table import rule
from graphweld.formats.mil.sizes import sizes_in
from graphweld.formats.tables import Raw, as_python, choose
from graphweld.ir import Dim, Value, dims
from graphweld.ir.types import I32, INTEGERS
from graphweld.ops.operands import axis_of


@rule("shape")
def shape(x: Value) -> Value:
    return shape_tensor(x.shape, "int32")


@rule("reshape")
def reshape(x: Value, shape: Value) -> Value:
    """0 copies the size that stands as far from the end."""
    sizes = sizes_in(shape)
    return ops.reshape(x, [x.shape[at - len(sizes)] if size == 0 else size for at, size in enumerate(sizes)])


@rule("reshape_like")
def reshape_like(x: Value, ref_tensors: Value | tuple[Value, ...], begins: Raw, ends: Raw, end_masks: Raw) -> Value:
    bounds = ([as_python("a bound", item) for item in _several(items)] for items in (begins, ends, end_masks))
    parts = zip(_several(ref_tensors), *bounds, strict=True)
    return ops.reshape(
        x, [size for y, begin, end, is_open in parts for size in y.shape[begin : None if is_open else end]]
    )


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


def _several(values: Any) -> tuple[Any, ...]:
    return values if isinstance(values, tuple) else (values,)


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


@rule("reverse")
def reverse(x: Value, axes: list[int] | None = None) -> Value:
    return ops.flip(x, range(x.rank) if axes is None else axes)


@rule("tile")
def tile(x: Value, reps: Value) -> Value:
    repeats = sizes_in(reps)
    if len(repeats) == x.rank and all(1 in pair for pair in zip(repeats, x.shape)):
        return ops.broadcast(x, [count * size for count, size in zip(repeats, x.shape)])
    return ops.tile(x, repeats)


@rule("pad")
def pad(x: Value, pad: list[Dim], mode: str = "constant", constant_val: float = 0.0) -> Value:
    pads = [(0, 0)] * (x.rank - len(pad) // 2) + list[Any](zip(pad[::2], pad[1::2], strict=True))
    if mode == "constant":
        return ops.pad(x, pads, constant_val)
    return common.pad_from_inside(x, pads, choose("mode", mode, {"reflect": "reflect", "replicate": "edge"}))


@rule("crop")
def crop(x: Value, crop_height: list[int], crop_width: list[int]) -> Value:
    for axis, (before, after) in ((-2, crop_height), (-1, crop_width)):
        x = ops.narrow(x, axis, before, x.shape[axis] - before - after)
    return x


@rule("pixel_shuffle")
def pixel_shuffle(x: Value, upscale_factor: int) -> Value:
    return common.depth_to_space(x, upscale_factor, "CRD")


@rule("depth_to_space")
def depth_to_space(x: Value, block_size: int) -> Value:
    return common.depth_to_space(x, block_size, "DCR")


@rule("pixel_unshuffle")
def pixel_unshuffle(x: Value, downscale_factor: int) -> Value:
    return common.space_to_depth(x, downscale_factor, "CRD")


@rule("space_to_depth")
def space_to_depth(x: Value, block_size: int) -> Value:
    return common.space_to_depth(x, block_size, "DCR")


@rule("space_to_batch")
def space_to_batch(x: Value, block_shape: list[int], paddings: list[list[int]]) -> Value:
    x = ops.pad(x, [(0, 0), (0, 0), *paddings])
    (batch, channels, height, width), (m, n) = x.shape, block_shape
    blocks = ops.transpose(ops.reshape(x, (batch, channels, height // m, m, width // n, n)), (3, 5, 0, 1, 2, 4))
    return ops.reshape(blocks, (m * n * batch, channels, height // m, width // n))


@rule("batch_to_space")
def batch_to_space(x: Value, block_shape: list[int], crops: list[list[int]]) -> Value:
    (batch, channels, height, width), (m, n) = x.shape, block_shape
    blocks = ops.transpose(ops.reshape(x, (m, n, batch // (m * n), channels, height, width)), (2, 3, 4, 0, 5, 1))
    return crop(ops.reshape(blocks, (batch // (m * n), channels, height * m, width * n)), *crops)


@rule("band_part")
def band_part(x: Value, lower: int = -1, upper: int = -1) -> Value:
    """Keeps that many diagonals below and above the main one, or all of them for a negative count."""
    x = x if lower < 0 else common.triangle(x, -lower, upper=True)
    return x if upper < 0 else common.triangle(x, upper, upper=False)


@rule("fill")
def fill(shape: Value, value: Value | None = None) -> Value:
    return ops.broadcast(value or ops.scalar(0, "float32"), sizes_in(shape))


@rule("fill_like")
def fill_like(ref_tensor: Value, value: Value | None = None) -> Value:
    return fill(shape(ref_tensor), value)


@rule("range_1d")
def range_1d(start: Value, end: Value, step: Value) -> Value:
    first, stop, stride = map(known, (start, end, step))
    if start.dtype not in INTEGERS:
        length = ops.cast(ops.maximum(ops.ceil((end - start) / step), 0), I32)  # rounded as the operands' type rounds
        return ops.cast(ops.iota(*sizes_in(length)), start.dtype) * step + start
    if first is not None and stop is not None and stride is not None:
        if (first, stride) == (0, 1):
            return ops.cast(ops.iota(dims.maximum(stop.item(), 0)), start.dtype)
        return common.arange(start, end, step, start.dtype)
    count = ops.define_size(ops.maximum(-common.floor_divide(start - end, step), 0))
    return ops.cast(ops.iota(count), start.dtype) * step + start
