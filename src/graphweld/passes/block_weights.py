"""Constant weights with a scale for each block, a palette, or fewer bits than a byte stay packed where they are used.

>>> w = lambda: ops.dequantize(ops.constant([[3] * 80] * 64, I8), weight(2, 80), dtype=F32, blocks=(32, 1))
>>> show(lambda x: x @ w(), (2, 64))
before: matmul(x, dequantize([64x80], [2x80]))
after:  block_matmul(x, [64x80], [2x80], 128)

An embedding gathers rows of its table, and dequantizes only those.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from graphweld import ops, rearranging
from graphweld.constants import evaluate, is_large, viewed
from graphweld.ir import Array, Node, Value
from graphweld.ir.copying import copy_node
from graphweld.ir.types import F32, I8, I16, I32, U8
from graphweld.ops.quantization import aligned
from graphweld.passes.rewriter import Rules

RULES = Rules()

_LEAST_BLOCK = 16
_WIDEST_VECTOR = 16  # a kernel may load this many entries of a palette at once


class _Weight(NamedTuple):
    """A large dequantized constant. Its scale and its zero point have an entry for each block."""

    codes: Array
    scale: Array
    zero_point: Array
    blocks: tuple[int, ...]
    bits: int
    palettes: Array | None = None  # end to end. With these, a zero point is where its block's palette starts

    @classmethod
    def of(cls, value: Value) -> _Weight | None:
        node = value.made_by(ops.dequantize, ops.depalettize)
        if not node or node.inputs[0].dtype not in (I8, U8):
            return None
        codes, scale, zero_point, *_ = *map(evaluate, node.inputs), np.zeros((), U8)
        if codes is None or scale is None or zero_point is None or not is_large(codes):
            return None
        if node.op is ops.depalettize:
            *counts, entries = scale.shape
            starts = np.arange(0, scale.size, entries, dtype=I32).reshape(counts)
            blocks = tuple(extent // count for extent, count in zip(codes.shape, counts))
            is_sound = codes.dtype == U8 and codes.max() < entries
            return cls(codes, scale, starts, blocks, _bits(node), scale.reshape(-1)) if is_sound else None
        axis, blocks = node.attrs["axis"], node.attrs["blocks"]

        def shaped(x: Array) -> Array:
            after = codes.ndim - 1 - axis % codes.ndim if axis is not None and x.ndim == 1 else 0
            return x.reshape(() if x.size == 1 else (*x.shape, *[1] * after))

        _, scale, zero_point = np.broadcast_arrays(np.ones([1] * codes.ndim), shaped(scale), shaped(zero_point))
        sizes = zip(codes.shape, scale.shape, blocks or [1] * codes.ndim)
        blocks = tuple(extent if count == 1 else size for extent, count, size in sizes)
        return cls(codes, scale, zero_point, blocks, _bits(node))

    def unsigned(self) -> tuple[Array, Array]:
        """The codes counted from 0, and their zero points, which are one number if they are all alike."""
        if self.palettes is not None:
            return self.codes, _collapsed(self.zero_point)
        shift = 2 ** (self.bits - 1) if self.codes.dtype == I8 else 0
        zeros = self.zero_point.astype(F32) + F32.type(shift)
        zeros = zeros.astype(U8) if ((zeros >= 0) & (zeros <= 255) & (zeros % 1 == 0)).all() else zeros
        return rearranging.offset(self.codes, shift, U8), _collapsed(zeros)


def _collapsed(array: Array) -> Array:
    return np.asarray(array.flat[0]) if (array == array.flat[0]).all() else array


def _bits(node: Node) -> int:
    packed = viewed(node.inputs[0]).made_by(ops.unpack)
    return next(bits for bits in (2, 4, 8) if bits >= (packed.attrs["bits"] if packed else 8))


def packed_rows(codes: Array, bits: int) -> Array:
    """Each row of codes as bytes. Of the codes that share four bytes, code d is field d // 4 of byte d % 4."""
    whole = rearranging.padded(codes, [(0, 0), (0, -codes.shape[1] % (32 // bits))])
    fields = np.moveaxis(whole.reshape(len(codes), -1, 8 // bits, 4), 2, 0)
    return rearranging.reshaped(rearranging.packed(fields, bits), (len(codes), -1))


def signed(codes: Array) -> Array:
    """Bytes as int8. Unsigned ones become 128 less."""
    return rearranging.offset(codes, 128 * (codes.dtype == U8), I8)


@RULES.on(ops.transpose)
def transpose_indices(node: Node) -> Value | None:
    if not (inner := node.inputs[0].made_by(ops.depalettize)):
        return None
    (indices, tables), axes = inner.inputs, node.attrs["axes"]
    return ops.depalettize(ops.transpose(indices, axes), ops.transpose(tables, [*axes, len(axes)]))


@RULES.on(ops.gather)
def gather_codes(node: Node) -> Value | None:
    table, index, *others = node.inputs
    if others or not (w := _Weight.of(table)):
        return None
    if w.bits == 8 and w.palettes is None and w.blocks[-1] in (1, table.shape[-1]):
        rows = ops.gather(ops.constant(signed(w.codes)), [index])
        zeros = _collapsed(w.zero_point - I16.type(128 * (w.codes.dtype == U8)))
    else:  # laid out as for `block_matmul`, so that a tied table is stored once
        codes, zeros = w.unsigned()
        packed = ops.gather(ops.constant(packed_rows(rearranging.reshaped(codes, (len(codes), -1)), w.bits)), [index])
        words = ops.reshape(packed, (*index.shape, packed.shape[-1] // 4, 1, 4))
        fields = ops.shift_right(words, ops.constant(np.arange(0, 8, w.bits, dtype=U8)[:, None])) & 2**w.bits - 1
        rows = ops.narrow(ops.reshape(fields, (*index.shape, packed.shape[-1] * 8 // w.bits)), -1, 0, codes[0].size)
    block = index if w.blocks[0] == 1 else ops.div(index, w.blocks[0])
    rows, blocks = ops.reshape(rows, node.output.shape), (*[1] * index.rank, *w.blocks[1:])

    def gathered(x: Array) -> Value:
        return ops.gather(ops.constant(x), [block]) if x.size > 1 else ops.constant(x)

    if w.palettes is not None:
        return ops.gather(
            ops.constant(w.palettes), [ops.cast(rows, I32) + aligned(gathered(zeros), rows, None, blocks)]
        )
    return ops.dequantize(rows, gathered(w.scale), gathered(zeros), dtype=table.dtype, blocks=blocks)


@RULES.on(ops.matmul, ops.conv)
def multiply_by_blocks(node: Node) -> Value | None:
    return by_blocks(node) if node.output.dtype == F32 else None


def by_blocks(node: Node) -> Value | None:
    """A matrix product or a 1x1 convolution as a `block_matmul`. Others may still be computed on bytes."""
    (x, weight), is_conv = node.inputs, node.op is ops.conv
    inner = weight.made_by(ops.dequantize, ops.depalettize)
    if not inner or "accumulator" in node.attrs or not (_is_pointwise(node) if is_conv else weight.rank == 2):
        return None
    if inner.op is ops.dequantize and inner.inputs[0].made_by(ops.depalettize):
        return _by_scaled_palettes(node, inner)
    wants_packing = _bits(inner) < 8 and not x.made_by(ops.dequantize)  # else an integer kernel is much faster
    wants_packing |= inner.op is ops.depalettize
    if not (wants_packing or inner.attrs["blocks"]) or not (w := _Weight.of(weight)):
        return None
    size, across = w.blocks[1::-1] if is_conv else w.blocks
    depth, columns = w.codes.shape[1::-1] if is_conv else w.codes.shape
    if size % _LEAST_BLOCK if size < depth else not wants_packing and w.zero_point.dtype.kind != "f":
        return None
    size = size if size < depth else depth + -depth % _LEAST_BLOCK
    spare = [(0, -depth % size)]

    def matrix(array: Array) -> Array:
        return array.reshape(array.shape[:2]).T if is_conv else array

    def by_column(array: Array) -> Array:
        return array if not array.ndim else matrix(array)[:, np.arange(columns) // across if across > 1 else ...]

    codes, zeros = w.unsigned()
    codes = rearranging.padded(matrix(codes), [*spare, (0, 0)])
    rounding = None if is_conv else x.made_by(ops.round_blocks)
    rounds = bool(rounding and rounding.attrs["size"] == size and w.bits <= 4 and w.palettes is None)
    x = ops.move_axis(x, 1, -1) if is_conv else rounding.inputs[0] if rounding and rounds else x
    x = ops.pad(ops.cast(x, F32), [(0, 0)] * (x.rank - 1) + spare)
    scale = by_column(w.scale) if w.palettes is None else np.pad(w.palettes.astype(F32), (0, _WIDEST_VECTOR))
    constants = map(ops.constant, (codes, scale, by_column(zeros)))
    result = ops.cast(ops.block_matmul(x, *constants, bits=w.bits, rounds=rounds), node.output.dtype)
    return ops.move_axis(result, -1, 1) if is_conv else result


def _by_scaled_palettes(product: Node, scaling: Node) -> Value | None:
    """A scale for each output channel applies to the result, and leaves a plain palette."""
    (entries, scale, *zero_point), is_conv = scaling.inputs, product.op is ops.conv
    scale = aligned(scale, entries, scaling.attrs["axis"], scaling.attrs["blocks"])
    channel, sizes = 0 if is_conv else 1, enumerate(scale.shape, entries.rank - scale.rank)
    if zero_point or entries.dtype != product.output.dtype or any(size != 1 for at, size in sizes if at != channel):
        return None
    (result,) = copy_node(product, [product.inputs[0], entries])
    return result * ops.reshape(ops.cast(scale, result.dtype), (-1, *[1] * (result.rank - 2) * is_conv))


def _is_pointwise(conv: Node) -> bool:
    sizes = conv.attrs["groups"], *conv.attrs["strides"], *conv.inputs[1].shape[2:]
    return set(sizes) == {1} and all(pads == (0, 0) for pads in conv.attrs["pads"])
