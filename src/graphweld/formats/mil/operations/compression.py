"""Quantised, palettised and sparse tensors.

Up to iOS 17, indices and masks are flat bytes that come with a `shape`. From iOS 18, they have types of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphweld import ops
from graphweld.errors import ReadError
from graphweld.formats import common
from graphweld.formats.known import known
from graphweld.formats.mil.dtypes import dtype_named
from graphweld.formats.mil.operations.table import rule
from graphweld.ir import Dim, Value, dims
from graphweld.ir.types import BOOL, I64
from graphweld.ops.operands import axis_of

_BAND = 1 << 21  # elements expanded at once: the wide values in between then take tens of megabytes


@rule("quantize")
def quantize(
    input: Value, scale: Value, output_dtype: str, zero_point: Value | None = None, axis: int | None = None
) -> Value:
    return ops.quantize(input, scale, zero_point, dtype=dtype_named(output_dtype), axis=axis)


@rule("dequantize")
def dequantize(input: Value, scale: Value, zero_point: Value | None = None, axis: int | None = None) -> Value:
    return ops.dequantize(input, scale, zero_point, dtype=scale.dtype, axis=axis)


@rule("constexpr_cast")
def constant_cast(source_val: Value, output_dtype: str) -> Value:
    return ops.cast(source_val, dtype_named(output_dtype))


def _by_bands(expand: Callable[..., Value], data: Value, *per_block: Value) -> Value:
    """`expand(data, *per_block)`, made of bands of rows if it is large. Each band holds whole blocks."""
    rows, blocks = common.fixed(data.shape[0]), common.fixed(per_block[0].shape[0])
    if rows % blocks:
        raise ReadError(f"{rows} rows do not make {blocks} equal blocks")
    height = 1 if blocks == 1 else rows // blocks
    step = height * max(_BAND // (height * common.fixed(dims.product(data.shape[1:]))), 1)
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
    blocks = [common.fixed(extent // count) for extent, count in zip(data.shape, scale.shape, strict=True)]
    return ops.dequantize(data, scale, offset, dtype=scale.dtype, blocks=blocks)


@rule("constexpr_affine_dequantize")
def affine_dequantize(quantized_data: Value, zero_point: Value, scale: Value, axis: int) -> Value:
    zero_point, scale = (x if x.rank < 2 else ops.reshape(x, [-1]) for x in (zero_point, scale))
    return dequantize(quantized_data, scale, zero_point, axis)


@rule("constexpr_lut_to_dense")
def lut_to_dense(indices: Value, lut: Value, shape: list[int] | None = None, vector_axis: int | None = None) -> Value:
    """`lut` is [*blocks, entries, vector]: a table for each block of the indices. Vectors lie along `vector_axis`."""

    def expand(indices: Value, lut: Value) -> Value:
        *counts, _, length = lut.shape
        blocks, shared = _in_blocks(indices, counts), [axis for axis, count in enumerate(counts) if count == 1]
        tables = [ops.positions(blocks.shape, 2 * axis) for axis in range(indices.rank) if axis not in shared]
        found = ops.gather(ops.squeeze(lut, shared), [*tables, blocks])
        return _spread(ops.reshape(found, (*indices.shape, length)), vector_axis)

    if shape is not None:
        entries = common.fixed(lut.type.size)
        indices = ops.unpack(indices, bits=(entries - 1).bit_length(), shape=shape)
        lut = ops.reshape(lut, [*[1] * len(shape), entries, 1])
    if vector_axis is None:
        return ops.depalettize(indices, ops.reshape(lut, lut.shape[:-1]))
    return _by_bands(expand, indices, lut)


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
    mask = ops.cast(mask if shape is None else ops.unpack(mask, bits=1, shape=shape), BOOL)
    present, count = ops.reshape(mask, [-1]), common.fixed(nonzero_data.type.size)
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
