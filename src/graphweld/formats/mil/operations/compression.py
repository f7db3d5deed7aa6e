"""Quantised, palettised and sparse tensors.

Up to iOS 17, indices and masks are flat bytes that come with a `shape`. From iOS 18, they have types of their own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from graphweld import ops
from graphweld.errors import ReadError
from graphweld.formats import recipes
from graphweld.formats.known import known
from graphweld.formats.mil.dtypes import dtype_named
from graphweld.formats.mil.operations.table import rule
from graphweld.ir import Dim, Value, dims
from graphweld.ir.types import BOOL, F32, I64, U8, extremes
from graphweld.ops.operands import axis_of

_BAND = 1 << 21  # elements expanded at once: the wide values in between then take tens of megabytes


def _dequantised(data: Value, offset: Value | None, scale: Value) -> Value:
    wide = ops.cast(data, F32)
    shifted = wide if offset is None else wide - ops.cast(offset, F32)
    return ops.cast(shifted * ops.cast(scale, F32), scale.dtype)


def _along(parameter: Value, x: Value, axis: int | None) -> Value:
    """A scale or a zero point, which is one number or one for each position along `axis`."""
    return ops.reshape(parameter, ()) if axis is None else ops.per_channel(parameter, x.rank, axis)


@rule("quantize")
def quantize(
    input: Value, scale: Value, output_dtype: str, zero_point: Value | None = None, axis: int | None = None
) -> Value:
    dtype = dtype_named(output_dtype)
    steps = ops.round(ops.cast(input, F32) / ops.cast(_along(scale, input, axis), F32))
    shifted = steps if zero_point is None else steps + ops.cast(_along(zero_point, input, axis), F32)
    return ops.cast(recipes.clamp(shifted, *extremes(dtype)), dtype)


@rule("dequantize")
def dequantize(input: Value, scale: Value, zero_point: Value | None = None, axis: int | None = None) -> Value:
    return _dequantised(input, zero_point and _along(zero_point, input, axis), _along(scale, input, axis))


@rule("constexpr_cast")
def constant_cast(source_val: Value, output_dtype: str) -> Value:
    return ops.cast(source_val, dtype_named(output_dtype))


def _by_bands(expand: Callable[..., Value], data: Value, *per_block: Value) -> Value:
    """`expand(data, *per_block)`, made of bands of rows if it is large. Each band holds whole blocks."""
    rows, blocks = recipes.fixed(data.shape[0]), recipes.fixed(per_block[0].shape[0])
    if rows % blocks:
        raise ReadError(f"{rows} rows do not make {blocks} equal blocks")
    height = 1 if blocks == 1 else rows // blocks
    step = height * max(_BAND // (height * recipes.fixed(dims.product(data.shape[1:]))), 1)
    bands = []
    for start in range(0, rows, step):
        count = min(step, rows - start)
        parts = (x if blocks == 1 else ops.narrow(x, 0, start // height, count // height) for x in per_block)
        bands.append(expand(ops.narrow(data, 0, start, count), *parts))
    return ops.concat(bands, 0)


def _in_blocks(x: Value, counts: Sequence[Dim]) -> Value:
    """`x` with each axis split in two: which block, and where in it."""
    return ops.reshape(x, [n for extent, count in zip(x.shape, counts, strict=True) for n in (count, extent // count)])


@rule("constexpr_blockwise_shift_scale")
def blockwise_shift_scale(data: Value, scale: Value, offset: Value | None = None) -> Value:
    def expand(data: Value, scale: Value, offset: Value | None = None) -> Value:
        blocks, factors = (_in_blocks(x, scale.shape) for x in (data, scale))
        return ops.reshape(_dequantised(blocks, offset and _in_blocks(offset, scale.shape), factors), data.shape)

    return _by_bands(expand, data, *filter(None, (scale, offset)))


@rule("constexpr_affine_dequantize")
def affine_dequantize(quantized_data: Value, zero_point: Value, scale: Value, axis: int) -> Value:
    rank = quantized_data.rank
    shape = [
        max(recipes.fixed(x.type.size) for x in (scale, zero_point)) if at == axis_of(axis, rank) else 1
        for at in range(rank)
    ]
    scale, zero_point = (ops.broadcast(ops.per_channel(x, rank, axis), shape) for x in (scale, zero_point))
    return blockwise_shift_scale(quantized_data, scale, zero_point)


def _fields(packed: Value, bits: int, shape: Sequence[int], table: Value) -> Value:
    """The entries of `table` that fields of `bits` each select. The fields fill the bytes from their lowest bit."""
    count = math.prod(shape)
    if packed.dtype != U8 or packed.shape != ((count * bits + 7) // 8,):
        raise ReadError(f"{packed.type} is not the packed form of {list(shape)} fields of {bits} bits")
    width = math.lcm(bits, 8) // 8  # bytes after which a field starts on a byte again

    def expand(groups: Value, table: Value) -> Value:
        words = ops.shift_left(ops.cast(groups, I64), ops.iota(width) * 8)
        fields = ops.shift_right(ops.reduce(words, "sum", 1, keepdims=True), ops.iota(8 * width // bits) * bits)
        return ops.take(ops.squeeze(table, 0), fields & (2**bits - 1), 0)

    groups = ops.reshape(ops.pad(packed, [(0, -packed.shape[0] % width)]), [-1, width])
    found = _by_bands(expand, groups, ops.unsqueeze(table, 0))
    return ops.reshape(ops.narrow(ops.reshape(found, [-1]), 0, 0, count), shape)


@rule("constexpr_lut_to_dense")
def lut_to_dense(indices: Value, lut: Value, shape: list[int] | None = None, vector_axis: int | None = None) -> Value:
    """`lut` is [*blocks, entries, vector]: a table for each block of the indices. Vectors lie along `vector_axis`."""

    def expand(indices: Value, lut: Value) -> Value:
        *counts, _, length = lut.shape
        blocks, shared = _in_blocks(indices, counts), [axis for axis, count in enumerate(counts) if count == 1]
        tables = [ops.positions(blocks.shape, 2 * axis) for axis in range(indices.rank) if axis not in shared]
        found = ops.gather(ops.squeeze(lut, shared), [*tables, blocks])
        return _spread(ops.reshape(found, (*indices.shape, length)), vector_axis)

    if shape is None:
        return _by_bands(expand, indices, lut)
    return _fields(indices, (recipes.fixed(lut.type.size) - 1).bit_length(), shape, lut)


def _spread(vectors: Value, axis: int | None) -> Value:
    """Lays the vectors in the last axis end to end along another."""
    if axis is None:
        return ops.squeeze(vectors, -1)
    *shape, length = vectors.shape
    axis = axis_of(axis, len(shape))
    shape[axis] *= length
    return ops.reshape(ops.move_axis(vectors, -1, axis + 1), shape)


@rule("constexpr_sparse_to_dense")
def sparse_to_dense(nonzero_data: Value, mask: Value, shape: list[int] | None = None) -> Value:
    mask = ops.cast(mask, BOOL) if shape is None else _fields(mask, 1, shape, ops.constant([False, True]))
    present, count = ops.reshape(mask, [-1]), recipes.fixed(nonzero_data.type.size)
    if (flags := known(present)) is not None and flags.sum() != count:
        raise ReadError(f"the mask marks {flags.sum()} elements, but there are {count} values")
    values, used = ops.pad(nonzero_data, [(1, 0)]), ops.scalar(0, I64)  # place 0 serves the absent elements

    def expand(band: Value, values: Value) -> Value:
        nonlocal used
        ones = ops.cast(band, I64)
        places, used = used + ops.cumulate(ones, "sum", 0), used + ops.reduce(ones, "sum", 0)
        return ops.take(ops.squeeze(values, 0), ops.minimum(places, count) * ones, 0)

    return ops.reshape(_by_bands(expand, present, ops.unsqueeze(values, 0)), mask.shape)


def _marked(dense: Value, mask: Value, count: Dim) -> list[Value]:
    """The sparse form of `dense`: the mask, and the `count` elements that it marks."""
    places, _ = ops.compact(ops.cast(ops.reshape(mask, [-1]), BOOL))
    return [mask, ops.take(ops.reshape(dense, [-1]), ops.narrow(places, 0, 0, count), 0)]


@rule("constexpr_lut_to_sparse")
def lut_to_sparse(
    indices_mask: Value, indices_nonzero_data: Value, lut: Value, vector_axis: int | None = None
) -> list[Value]:
    length = lut.shape[-1]
    dense = lut_to_dense(sparse_to_dense(indices_nonzero_data, indices_mask), lut, vector_axis=vector_axis)
    mask = _spread(ops.broadcast(ops.unsqueeze(indices_mask, -1), (*indices_mask.shape, length)), vector_axis)
    return _marked(dense, mask, indices_nonzero_data.type.size * length)


@rule("constexpr_sparse_blockwise_shift_scale")
def sparse_blockwise_shift_scale(
    data_mask: Value, nonzero_data: Value, scale: Value, offset: Value | None = None
) -> list[Value]:
    dense = blockwise_shift_scale(sparse_to_dense(nonzero_data, data_mask), scale, offset)
    return _marked(dense, data_mask, nonzero_data.type.size)
