"""Rebuilds a graph's matmuls, convolutions and embeddings with integer weights."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from graphweld import ops
from graphweld.constants import is_large, viewed_literal
from graphweld.ir import Array, Node, Region, Value
from graphweld.ir.copying import copy_node, rebuild
from graphweld.ir.types import F32, F64, FLOATS, I8, I32, U8

_BLOCK = 32
_PAIRED = 64  # AVX2 adds two products of a byte and a weight in 16 bits, which larger weights would overflow
_DEEPEST = 2**31 // (255 * _PAIRED)  # terms that int32 can always sum
_MASK = 9_000  # a weight this large stands for infinity, and would round its neighbours to zero
_LEAST = 1e-30  # a scale whose reciprocal is safely finite
# The most noise, relative to the signal, that a fixed scale may add. Otherwise a matmul finds a scale for each row,
# which costs little, and a convolution reads floats, which costs much.
_MATMUL_NOISE, _CONV_NOISE = 0.012, 0.05
_NARROWEST_TABLE = 16  # columns, below which a scale for each row saves little


class Grid(NamedTuple):
    """The 256 numbers that a calibrated activation may take."""

    scale: float
    zero_point: int


class Layer:
    """An operation and its float weight, which has the output channels or the table's rows first."""

    def __init__(self, node: Node, weight: Array) -> None:
        self.node, self.weight = node, weight.T if node.op is ops.matmul else weight
        self._bytes: dict[int, tuple[Array, Array]] = {}
        self._low = self._high = self._energy = 0.0
        self._nonzeros = self._rows = 0
        self._totals: Array = 0  # of each input channel

    def observe(self, x: Array) -> None:
        """Takes note of an input, for calibration."""
        x = np.moveaxis(x, 1 if self.node.op is ops.conv else -1, -1).astype(F64)
        x = x.reshape(-1, x.shape[-1])
        self._low, self._high = min(self._low, x.min()), max(self._high, x.max())
        self._energy, self._nonzeros = self._energy + np.square(x).sum(), self._nonzeros + int(np.count_nonzero(x))
        self._totals, self._rows = self._totals + x.sum(0), self._rows + len(x)

    @property
    def grid(self) -> Grid | None:
        """The grid that spans the inputs seen so far, unless it is too coarse for them."""
        scale, limit = (self._high - self._low) / 255, _CONV_NOISE if self.node.op is ops.conv else _MATMUL_NOISE
        is_fine = scale > _LEAST and self._nonzeros * scale**2 / 12 <= limit**2 * self._energy
        return Grid(scale, round(-self._low / scale)) if is_fine else None

    def corrected(self, y: Value, most: int) -> Value:
        """The layer's result `y`, plus the bias that rounding the weights takes from it for an average input."""
        if not self._rows:
            return y
        (codes, scale), groups = self.as_bytes(most), self.node.attrs.get("groups", 1)
        taps = tuple(range(2, codes.ndim))
        lost = self.weight.astype(F32).sum(taps) - codes.sum(taps, F32) * scale[:, None]
        bias = lost.reshape(groups, -1, lost.shape[1]) @ (self._totals / self._rows).reshape(groups, -1, 1)
        return y + ops.constant(bias.reshape(-1, *[1] * len(taps)), F32)

    def as_bytes(self, most: int) -> tuple[Array, Array]:
        """Integers of magnitude up to `most`, and a scale for each channel."""
        if most not in self._bytes:
            rows = self.weight.reshape(len(self.weight), -1).astype(F32)
            scale = np.maximum(np.abs(rows).max(1) / most, _LEAST)
            self._bytes[most] = np.rint(rows / scale[:, None]).astype(I8).reshape(self.weight.shape), scale
        return self._bytes[most]

    @cached_property
    def as_nibbles(self) -> tuple[Array, Array]:
        """Packed integers from 0 to 15, of which 8 means zero, and a scale for each block."""
        padded = np.pad(self.weight.astype(F32), [(0, 0), (0, -self.weight.shape[1] % _BLOCK)])
        blocks = padded.reshape(len(padded), -1, _BLOCK)
        peak = np.take_along_axis(blocks, np.abs(blocks).argmax(2, keepdims=True), 2)
        scale = np.where(np.abs(peak) < _LEAST, _LEAST, peak / -8)  # the peak gets the one code that has no opposite
        codes = np.minimum(np.rint(blocks / scale) + 8, 15).astype(U8)
        return codes[..., ::2] | codes[..., 1::2] << 4, scale[..., 0]


def find_layers(region: Region, captured: Mapping[Value, Value] = {}) -> Iterator[Layer]:
    """Those whose weight is a moderate constant. Small convolutions count, since floats would break a run of bytes."""
    for node in region.nodes:
        for inner in node.regions.values():
            changing = (node.op is not ops.scan) + node.attrs.get("carried", 0) + node.attrs.get("scanned", 0)
            yield from find_layers(inner, {**captured, **dict(zip(inner.params[::-1], node.inputs[changing:][::-1]))})
        if node.op not in (ops.matmul, ops.linear, ops.conv, ops.gather) or "accumulator" in node.attrs:
            continue
        weight = viewed_literal(node.inputs[node.op is not ops.gather], captured)
        if weight is None or weight.dtype not in FLOATS or not weight.size:
            continue
        if node.op is ops.gather and (len(node.inputs) > 2 or weight.shape[-1] < _NARROWEST_TABLE):
            continue
        if (node.op is ops.conv or (weight.ndim == 2 and is_large(weight))) and np.abs(weight).max() < _MASK:
            yield Layer(node, weight)


def quantized(region: Region, layers: Collection[Layer], int4: bool) -> Region:
    """The region with these layers quantised."""
    chosen = {layer.node: layer for layer in layers}
    stored: dict[Value, Value] = {}  # what a convolution reads as bytes

    def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node.op is ops.add:  # a residual reads those bytes too, so that the floats are never stored
            inputs = [stored.get(x, x) for x in inputs]
        if (layer := chosen.get(node)) is None:
            return copy_node(node, inputs, **{k: quantized(r, layers, int4) for k, r in node.regions.items()})
        if node.op is ops.gather:
            codes, scale = layer.as_bytes(127)
            rows, scales = (ops.gather(ops.constant(array), inputs[1:]) for array in (codes, scale[:, None]))
            return [ops.cast(ops.cast(rows, F32) * scales, node.output.dtype)]
        x, grid = ops.cast(inputs[0], F32), layer.grid
        if node.op is not ops.conv:
            y = _by_blocks(x, layer) if int4 else _by_channels(x, layer, grid)
        else:
            if grid:
                x = _on_grid(x, grid)
                stored[inputs[0]] = ops.cast(x, inputs[0].dtype)
            most = _PAIRED if grid else 127
            y = layer.corrected(copy_node(node, [x, _dequantized(*layer.as_bytes(most), axis=0)])[0], most)
        return [ops.cast(sum((ops.cast(bias, F32) for bias in inputs[2:]), y), node.output.dtype)]

    return rebuild(region, visit).pruned()


def _on_grid(x: Value, grid: Grid) -> Value:
    parameters = ops.scalar(grid.scale, F32), ops.scalar(grid.zero_point, U8)
    return ops.dequantize(ops.quantize(x, *parameters, dtype=U8), *parameters, dtype=F32)


def _dequantized(codes: Array, scale: Array, axis: int) -> Value:
    return ops.dequantize(ops.constant(codes), ops.constant(scale), dtype=F32, axis=axis)


def _by_channels(x: Value, layer: Layer, grid: Grid | None) -> Value:
    codes, scale = layer.as_bytes(_PAIRED)
    if grid or codes.shape[1] > _DEEPEST:
        return layer.corrected((_on_grid(x, grid) if grid else x) @ _dequantized(codes.T, scale, axis=1), _PAIRED)
    # Each row is `low + steps * step`. The weights' sums carry `low` past the product, so it needs no zero point.
    low, high = (ops.reduce(x, kind, -1, keepdims=True) for kind in ("min", "max"))
    step = ops.maximum((high - low) * (1 / 255), _LEAST)
    steps = ops.quantize((x - low) * (1 / step), ops.scalar(1, F32), dtype=U8)
    sums = ops.cast(ops.matmul(steps, ops.constant(codes.T), I32), F32)
    return (sums * step + low * ops.constant(codes.sum(1, I32), F32)) * ops.constant(scale)


def _by_blocks(x: Value, layer: Layer) -> Value:
    packed, scale = layer.as_nibbles
    codes = ops.unpack(ops.constant(packed), bits=4, shape=(len(scale), scale.shape[1] * _BLOCK))
    codes = ops.narrow(codes, 1, 0, layer.weight.shape[1])
    weight = ops.dequantize(codes, ops.constant(scale), ops.scalar(8, U8), dtype=F32, blocks=(1, _BLOCK))
    return ops.linear(ops.round_blocks(x, size=_BLOCK), weight)
