"""Quantised, palettised and sparse tensors.

Up to iOS 17, indices and masks are flat bytes that come with a `shape`. From iOS 18, they have types of their own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from graphweld import ops
from graphweld.errors import ReadError
from graphweld.formats import recipes
from graphweld.formats.known import known
from graphweld.formats.mil.dtypes import dtype_named
from graphweld.formats.mil.operations.table import rule
from graphweld.ir import Dim, Value
from graphweld.ir.types import BOOL, F32, I32, U8, extremes
from graphweld.ops.operands import axis_of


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


@rule("constexpr_affine_dequantize")
def affine_dequantize(quantized_data: Value, zero_point: Value, scale: Value, axis: int) -> Value:
    return dequantize(quantized_data, scale, zero_point, axis)


def _in_blocks(x: Value, counts: Sequence[Dim]) -> Value:
    """`x` with each axis split in two: which block, and where in it."""
    return ops.reshape(x, [n for extent, count in zip(x.shape, counts, strict=True) for n in (count, extent // count)])


@rule("constexpr_blockwise_shift_scale")
def blockwise_shift_scale(data: Value, scale: Value, offset: Value | None = None) -> Value:
    counts = scale.shape
    result = _dequantised(_in_blocks(data, counts), offset and _in_blocks(offset, counts), _in_blocks(scale, counts))
    return ops.reshape(result, data.shape)


def _unpacked(packed: Value, bits: int, shape: Sequence[int]) -> Value:
    """Fields of `bits` each, which fill the bytes from their lowest bit."""
    count = math.prod(shape)
    if packed.dtype != U8 or packed.shape != ((count * bits + 7) // 8,):
        raise ReadError(f"{packed.type} is not the packed form of {list(shape)} fields of {bits} bits")
    if bits == 8:
        return ops.reshape(packed, shape)
    places = np.arange(8, dtype=U8)
    stream = ops.reshape(ops.shift_right(ops.unsqueeze(packed, 1), ops.constant(places)) & 1, [-1])
    digits = ops.reshape(ops.narrow(stream, 0, 0, count * bits), [*shape, bits])
    return ops.reduce(ops.shift_left(digits, ops.constant(places[:bits])), "sum", -1)


@rule("constexpr_lut_to_dense")
def lut_to_dense(indices: Value, lut: Value, shape: list[int] | None = None, vector_axis: int | None = None) -> Value:
    """`lut` is [*blocks, entries, vector]: a table for each block of the indices. Vectors lie along `vector_axis`."""
    if shape is not None:
        return ops.take(lut, _unpacked(indices, (recipes.fixed(lut.type.size) - 1).bit_length(), shape), 0)
    *counts, _, length = lut.shape
    blocks = _in_blocks(indices, counts)
    tables = [ops.positions(blocks.shape, 2 * axis) for axis, count in enumerate(counts) if count != 1]
    found = ops.gather(ops.squeeze(lut, [axis for axis, count in enumerate(counts) if count == 1]), [*tables, blocks])
    return _spread(ops.reshape(found, (*indices.shape, length)), vector_axis)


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
    mask = mask if shape is None else _unpacked(mask, 1, shape)
    present = ops.cast(ops.cast(ops.reshape(mask, [-1]), BOOL), I32)
    count = recipes.fixed(nonzero_data.type.size)
    if (flags := known(present)) is not None and flags.sum() != count:
        raise ReadError(f"the mask marks {flags.sum()} elements, but there are {count} values")
    places = ops.minimum(ops.cumulate(present, "sum", 0), count) * present  # from 1, which leaves 0 for the absent
    return ops.reshape(ops.take(ops.pad(nonzero_data, [(1, 0)]), places, 0), mask.shape)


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
