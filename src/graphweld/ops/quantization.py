"""Affine quantisation: a real number is `(integer - zero_point) * scale`.

A scale or a zero point takes one of these forms:

- one element, for the whole tensor;
- with `axis`, a vector that has an entry for each index along that axis;
- with `blocks`, a tensor that has an entry for each block of that shape. The last block along an axis may be short;
- otherwise, a tensor that broadcasts.

Integers narrower than a byte stay packed, as in `dequantize(unpack(bytes), scale)`.
"""

from __future__ import annotations

import math

from graphweld.errors import GraphError
from graphweld.ir import DType, Value, dims
from graphweld.ir.types import F16, F32, F64, FLOATS, I8, I16, I32, INTEGERS, U8, extremes
from graphweld.ops import elementwise as ew
from graphweld.ops.composite import composite
from graphweld.ops.contractions import matmul
from graphweld.ops.indexing import gather, positions
from graphweld.ops.layers import per_channel
from graphweld.ops.operands import axis_of, same_size
from graphweld.ops.reductions import reduce
from graphweld.ops.samples import Operand, Sample, floats, ints
from graphweld.ops.slopes import differentiated_as
from graphweld.ops.views import broadcast, concat, merge_axes, narrow, pad, relabel, reshape, unsqueeze

Blocks = tuple[int, ...] | None

SMALLEST_BLOCK = 1e-36  # a block below this rounds to zeros, since its reciprocal could overflow


def aligned(parameter: Value, x: Value, axis: int | None = None, blocks: Blocks = None) -> Value:
    """A scale or a zero point in any of its forms, shaped to broadcast against `x`."""
    problem = f"the scale or zero point {parameter.type} does not fit {x.type}"
    if parameter.type.size == 1:
        return reshape(parameter, ())
    if blocks is not None:
        return _repeated(parameter, x, blocks, f"{problem} in blocks of {list(blocks)}")
    if axis is not None and parameter.rank == 1:
        same_size(parameter.shape[0], x.shape[axis_of(axis, x.rank)], f"{problem} along axis {axis}")
        return per_channel(relabel(parameter, [x.shape[axis]]), x.rank, axis)
    if parameter.rank > x.rank:
        raise GraphError(problem)
    for size, extent in zip(parameter.shape, x.shape[x.rank - parameter.rank :]):
        same_size(size, 1 if size == 1 else extent, problem)
    return parameter


def _repeated(parameter: Value, x: Value, blocks: tuple[int, ...], problem: str) -> Value:
    if not parameter.rank == x.rank == len(blocks) or min(blocks) < 1:
        raise GraphError(problem)
    for axis, (count, block, extent) in enumerate(zip(parameter.shape, blocks, x.shape)):
        same_size(count, dims.ceil_div(extent, block), problem)
        if block > 1 and count != 1:
            column = unsqueeze(parameter, axis + 1)
            repeats = broadcast(column, (*column.shape[: axis + 1], block, *column.shape[axis + 2 :]))
            parameter = narrow(merge_axes(repeats, axis), axis, 0, extent)
    return parameter


def centered(x: Value, zero_point: Value | None, axis: int) -> Value:
    """`x - zero_point`, exactly and in a narrow type: the operand of a product that sums in int32."""
    if zero_point is None:
        return x
    exact = F32 if x.dtype in FLOATS else I16 if x.dtype.itemsize == 1 else I32
    return ew.cast(x, exact) - ew.cast(aligned(zero_point, x, axis), exact)


def round_away(x: Value) -> Value:
    """To the nearest whole number, with ties away from zero."""
    whole = ew.trunc(x)
    return ew.select(ew.abs(x - whole) >= 0.5, ew.select(x < 0, whole - 1, whole + 1), whole)


def _scales(*shape: int, dtype: DType = F32) -> Operand:
    return floats(*shape, low=0.01, high=0.03, dtype=dtype)


def _bytes(*shape: int) -> Operand:
    return ints(*shape, low=0, high=256, dtype=U8)


@composite(
    Sample(floats(3, 19), _scales(), _bytes(), dtype=U8),
    Sample(floats(3, 19), _scales(3), dtype=I8, axis=0),
    Sample(floats(3, 19), _scales(3, 5), ints(3, 5, dtype=I8), dtype=I8, blocks=(1, 4)),
    Sample(floats(3, 19), _scales(19), ints(dtype=I32), dtype=I8, axis=-1, ties_away=True),
    Sample(floats(3, 19), floats(low=30, high=90), dtype=I8, limits=(-127, 127), reciprocal=True),
)
def quantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    dtype: DType,
    axis: int | None = None,
    blocks: Blocks = None,
    limits: tuple[int, ...] | None = None,
    ties_away: bool = False,
    reciprocal: bool = False,
) -> Value:
    """`round(x / scale) + zero_point`, clamped to `limits` or to the range of `dtype`. Ties round to even by default.

    With `reciprocal`, `scale` holds `1 / scale` and multiplies `x`, which rounds differently near a tie.
    """
    if dtype not in INTEGERS:
        raise GraphError(f"cannot quantize to {dtype}")
    real = F64 if scale.dtype == F64 else F32
    steps = (ew.mul if reciprocal else ew.div)(ew.cast(x, real), ew.cast(aligned(scale, x, axis, blocks), real))
    steps = round_away(steps) if ties_away else ew.round(steps)
    if zero_point is not None:
        steps += ew.cast(aligned(zero_point, x, axis, blocks), real)
    low, high = limits or extremes(dtype)
    return ew.cast(ew.minimum(ew.maximum(steps, low), high), dtype)


@composite(
    Sample(_bytes(3, 19), _scales(), _bytes(), dtype=F32),
    Sample(ints(3, 19, dtype=I8), _scales(3, dtype=F16), dtype=F16, axis=0),
    Sample(_bytes(3, 19), _scales(3, 5), _bytes(3, 5), dtype=F32, blocks=(1, 4)),
    Sample(ints(4, 18, dtype=I8), _scales(2, 3), floats(2, 3), dtype=F32, blocks=(2, 6)),
    Sample(ints(3, 19, dtype=I32), _scales(3, 1), ints(dtype=I32), dtype=F32),
)
def dequantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    dtype: DType,
    axis: int | None = None,
    blocks: Blocks = None,
) -> Value:
    """`(x - zero_point) * scale`, computed in at least float32 and rounded once to `dtype`."""
    if dtype not in FLOATS:
        raise GraphError(f"cannot dequantize to {dtype}")
    real, steps = F64 if scale.dtype == F64 else F32, x
    if zero_point is not None:
        exact = I32 if x.dtype == I32 and zero_point.dtype in INTEGERS else real  # float32 holds only 24 bits
        steps = ew.cast(x, exact) - ew.cast(aligned(zero_point, x, axis, blocks), exact)
    return ew.cast(ew.cast(steps, real) * ew.cast(aligned(scale, x, axis, blocks), real), dtype)


@composite(
    Sample(_bytes(29), bits=4, shape=(3, 19), signed=True),
    Sample(_bytes(3, 5), bits=2, shape=(3, 20)),
    Sample(_bytes(22), bits=3, shape=(3, 19)),
)
def unpack(x: Value, *, bits: int, shape: tuple[int, ...], signed: bool = False) -> Value:
    """The integers of `bits` each that fill the bytes of `x` from the lowest bit, as int8 or uint8."""
    count = math.prod(shape)
    if x.dtype != U8 or bits not in range(1, 9) or x.type.size != (count * bits + 7) // 8:
        raise GraphError(f"{x.type} is not the packed form of {list(shape)} integers of {bits} bits")
    width = math.lcm(bits, 8) // 8  # bytes after which a field starts on a byte again
    rows = dims.ceil_div(x.type.size, width)
    groups = reshape(pad(reshape(x, [x.type.size]), [(0, -x.type.size % width)]), [rows, width])
    columns = []
    for start in range(0, 8 * width, bits):
        byte, shift = divmod(start, 8)
        column = ew.shift_right(narrow(groups, 1, byte, 1), shift)
        if shift + bits > 8:
            column |= ew.shift_left(narrow(groups, 1, byte + 1, 1), 8 - shift)
        columns.append(column & (2**bits - 1))
    fields = reshape(narrow(merge_axes(concat(columns, 1), 0), 0, 0, count), shape)
    sign = 2 ** (bits - 1)
    return ew.cast(fields ^ sign, I8) - sign if signed else fields


@composite(
    Sample(ints(6, 19, low=0, high=4, dtype=U8), floats(3, 1, 4)),
    Sample(ints(19, low=0, high=8, dtype=U8), floats(1, 8, dtype=F16)),
)
def depalettize(x: Value, tables: Value) -> Value:
    """Each index's entry in a table. `tables` is [*counts, entries], for `x` cut into equal blocks along each axis."""
    *counts, _ = tables.shape
    if len(counts) != x.rank or any(count == 0 or extent % count != 0 for extent, count in zip(x.shape, counts)):
        raise GraphError(f"the tables {tables.type} do not fit the indices {x.type}")
    split = [axis for axis, count in enumerate(counts) if count != 1]
    blocks = (ew.div(positions(x.shape, axis), x.shape[axis] // counts[axis]) for axis in split)
    return gather(reshape(tables, (*(counts[axis] for axis in split), tables.shape[-1])), [*blocks, x])


@composite(Sample(floats(3, 40), size=16), Sample(floats(2, 3, 32, dtype=F16), size=32))
def round_blocks(x: Value, *, size: int) -> Value:
    """`x` with the precision of int8: each block of the last axis is rounded to 127ths of its largest magnitude.

    Gradients pass straight through, since the rounding is only a way to compute faster.
    """
    *others, length = x.shape
    count, wide = dims.ceil_div(length, size), ew.cast(x, F64 if x.dtype == F64 else F32)
    blocks = reshape(pad(wide, [*[(0, 0)] * len(others), (0, count * size - length)]), (*others, count, size))
    top = reduce(ew.abs(blocks), "max", -1, keepdims=True)
    rounded = ew.round(blocks * ew.select(top > SMALLEST_BLOCK, 127 / top, 0)) * (top / 127)
    rounded = relabel(narrow(merge_axes(rounded, x.rank - 1), x.rank - 1, 0, length), x.shape)
    return differentiated_as(ew.cast(rounded, x.dtype), x)


@composite(
    Sample(floats(7, 64), ints(64, 19, low=0, high=16, dtype=U8), _scales(2, 19), _scales(2, 19), bits=4, rounds=False),
    Sample(
        floats(7, 64),
        ints(64, 19, low=0, high=4, dtype=U8),
        floats(32),
        ints(2, 19, low=0, high=9, dtype=I32),
        bits=2,
        rounds=False,
    ),
)
def block_matmul(x: Value, codes: Value, scale: Value, zero_point: Value, *, bits: int, rounds: bool) -> Value:
    """`x` times a matrix of unsigned `codes` with a scale for each block of each column. Only lowering builds it.

    With `rounds`, `x` first goes through `round_blocks`, so that the sums can be made in integers.
    A `scale` of rank 1 holds palettes end to end instead, and then `zero_point` says where each block's starts.
    """
    size = codes.shape[0] // next((p.shape[0] for p in (scale, zero_point) if p.rank == 2), 1)
    assert isinstance(size, int)
    if scale.rank == 1:
        return matmul(x, gather(scale, [ew.cast(codes, I32) + aligned(zero_point, codes, blocks=(size, 1))]))
    weight = dequantize(codes, scale, zero_point, dtype=x.dtype, blocks=(size, 1))
    return matmul(round_blocks(x, size=size) if rounds else x, weight)


@composite(Sample(floats(3, 19), name=None))
def compressed_weight(x: Value, *, name: str | None) -> Value:
    """`x`, which `dequantize`, `depalettize` or `unpack` makes from constants, under its name."""
    return x
