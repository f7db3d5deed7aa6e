"""DequantizePacked, which decodes the blocks of GGUF's quantised tensors. A block is a row of bytes here."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from graphweld import ops
from graphweld.errors import GraphError
from graphweld.formats.onnx.operations.table import rule
from graphweld.formats.onnx.tensors import dtype_of
from graphweld.formats.tables import choose
from graphweld.ir import Value
from graphweld.ir.types import F16, F32, I8, I32, U8

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FLOAT4 = tuple(sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))


def _half(blocks: Value, at: int) -> Value:
    low, high = (ops.cast(ops.narrow(blocks, 1, at + byte, 1), "uint16") for byte in (0, 1))
    return ops.cast(ops.bitcast(low | ops.shift_left(high, 8), F16), F32)


def _fields(blocks: Value, start: int, count: int, bits: int, run: int) -> Value:
    """The fields of `count` bytes. Each `run` of bytes gives all its lowest fields, then all the next, and so on."""
    runs = ops.reshape(ops.narrow(blocks, 1, start, count), (blocks.shape[0], count // run, 1, run))
    planes = ops.shift_right(runs, ops.constant([[shift] for shift in range(0, 8, bits)], U8)) & 2**bits - 1
    return ops.cast(ops.reshape(planes, (blocks.shape[0], count * 8 // bits)), I32)


def _signed(blocks: Value, start: int, count: int) -> Value:
    return ops.bitcast(ops.narrow(blocks, 1, start, count), I8)


def _scaled(codes: Value, scale: Value, steps: Value | None = None) -> Value:
    """`codes` times the block's scale, and times the step of each equal part of the block."""
    if steps is None:
        return ops.cast(codes, F32) * scale
    parts = ops.reshape(ops.cast(codes, F32), (*steps.shape, codes.shape[1] // steps.shape[1]))
    return ops.merge_axes(parts * ops.unsqueeze(ops.cast(steps, F32) * scale, 2), 1)


def _less_minima(y: Value, scale: Value, minima: Value) -> Value:
    return y - _scaled(ops.full(y.shape, 1, F32), scale, minima)


def _looked_up(table: tuple[int, ...], codes: Value) -> Value:
    return ops.take(ops.constant(table, F32), codes, 0)


def _linear(bits: int, has_offset: bool, blocks: Value) -> Value:
    start = 4 if has_offset else 2
    codes = _fields(blocks, start + 4 * (bits == 5), 16, 4, 16)
    codes = codes + 16 * _fields(blocks, start, 4, 1, 1) if bits == 5 else codes
    y = _scaled(codes if has_offset else codes - 2 ** (bits - 1), _half(blocks, 0))
    return y + _half(blocks, 2) if has_offset else y


def _q2_k(blocks: Value) -> Value:
    steps, minima = ops.split(_fields(blocks, 0, 16, 4, 16), 1, [16, 16])
    return _less_minima(_scaled(_fields(blocks, 16, 64, 2, 32), _half(blocks, 80), steps), _half(blocks, 82), minima)


def _q3_k(blocks: Value) -> Value:
    codes = _fields(blocks, 32, 64, 2, 32) + 4 * _fields(blocks, 0, 32, 1, 32) - 4
    return _scaled(codes, _half(blocks, 108), _fields(blocks, 96, 8, 4, 8) + 16 * _fields(blocks, 104, 4, 2, 4) - 32)


def _q4_or_5_k(bits: int, blocks: Value) -> Value:
    """Twelve bytes hold eight steps and eight minima of 6 bits. The last four of each are in two pieces."""
    heads, tails = ops.cast(ops.narrow(blocks, 1, 4, 8), I32), _fields(blocks, 12, 4, 4, 4)
    early, late = heads & 63, tails + 16 * ops.shift_right(heads, 6)
    steps, minima = (ops.concat([ops.narrow(x, 1, at, 4) for x in (early, late)], 1) for at in (0, 4))
    codes = _fields(blocks, 48 if bits == 5 else 16, 128, 4, 32)
    codes = codes + 16 * _fields(blocks, 16, 32, 1, 32) if bits == 5 else codes
    return _less_minima(_scaled(codes, _half(blocks, 0), steps), _half(blocks, 2), minima)


def _q6_k(blocks: Value) -> Value:
    codes = _fields(blocks, 0, 128, 4, 64) + 16 * _fields(blocks, 128, 64, 2, 32) - 32
    return _scaled(codes, _half(blocks, 208), _signed(blocks, 192, 16))


def _iq4_xs(blocks: Value) -> Value:
    steps = _fields(blocks, 4, 4, 4, 1) + 16 * _fields(blocks, 2, 2, 2, 1) - 32
    return _scaled(_looked_up(_NONLINEAR, _fields(blocks, 8, 128, 4, 16)), _half(blocks, 0), steps)


def _mxfp4(blocks: Value) -> Value:
    scale = ops.take(ops.constant([2.0 ** (power - 128) for power in range(256)], F32), ops.narrow(blocks, 1, 0, 1), 0)
    return _looked_up(_DOUBLED_FLOAT4, _fields(blocks, 1, 16, 4, 16)) * scale


# For each format: the numbers in a block, its bytes, and how to decode it.
_FORMATS: dict[str, tuple[int, int, Callable[[Value], Value]]] = {
    "gguf:q4_0": (32, 18, partial(_linear, 4, False)),
    "gguf:q4_1": (32, 20, partial(_linear, 4, True)),
    "gguf:q5_0": (32, 22, partial(_linear, 5, False)),
    "gguf:q5_1": (32, 24, partial(_linear, 5, True)),
    "gguf:q8_0": (32, 34, lambda x: _scaled(_signed(x, 2, 32), _half(x, 0))),
    "gguf:q8_1": (32, 36, lambda x: _scaled(_signed(x, 4, 32), _half(x, 0))),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, partial(_q4_or_5_k, 4)),
    "gguf:q5_k": (256, 176, partial(_q4_or_5_k, 5)),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:iq4_nl": (32, 18, lambda x: _looked_up(_NONLINEAR, _fields(x, 2, 16, 4, 16)) * _half(x, 0)),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:mxfp4": (32, 17, _mxfp4),
}


@rule("DequantizePacked")
def dequantize_packed(x: Value, *, format: str, shape: list[int], output_dtype: int = 1) -> Value:
    numbers, size, decode = choose("format", format, _FORMATS)
    count = math.prod(shape) // numbers
    if x.dtype != U8 or x.rank != 1 or not shape or min(shape) < 0 or shape[-1] % numbers:
        raise GraphError(f"{x.type} cannot hold a tensor of {shape} in {format}, whose blocks have {numbers} numbers")
    y = decode(ops.reshape(x, (count, size)))
    return ops.cast(ops.reshape(y, shape), dtype_of(output_dtype))
