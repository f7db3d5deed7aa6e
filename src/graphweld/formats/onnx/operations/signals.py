"""Fourier transforms, as products with their matrices. Complex numbers are pairs on the last axis."""

from __future__ import annotations

import math

import numpy as np

from graphweld import ops
from graphweld.formats.onnx.operations.table import rule
from graphweld.formats.onnx.tensors import dtype_of
from graphweld.ir import Dim, Value, dims
from graphweld.ir.types import F64
from graphweld.ops.operands import axis_of


@rule("DFT")
def dft(
    input: Value,
    dft_length: Dim | None = None,
    axis: int | None = None,
    inverse: int = 0,
    onesided: int = 0,
    *,
    opset: int,
) -> Value:
    along = axis_of((-2 if opset >= 20 else 1) if axis is None else axis, input.rank)
    x, to_real = ops.move_axis(input, along, -2), inverse and onesided
    length = dft_length or (2 * (x.shape[-2] - 1) if to_real else x.shape[-2])
    half = length // 2 + 1
    used, made = dims.minimum(x.shape[-2], half if to_real else length), half if onesided and not inverse else length
    steps = ops.positions((used, made), 0)
    turns = ops.cast(ops.rem(steps * ops.iota(made), length), F64) / length
    cos, sin = (wave(turns * (2 * math.pi if inverse else -2 * math.pi)) for wave in (ops.cos, ops.sin))
    blocks = [[cos, sin], [-sin, cos]][: 1 if x.shape[-1] == 1 else 2]
    if to_real:  # each frequency but the first and the middle one also stands for its mirror image
        copies = 2 - ops.cast(ops.equal(steps, 0) | ops.equal(2 * steps, length), F64)
        blocks = [[row[0] * copies] for row in blocks]
    matrix = ops.stack([ops.stack(row, -1) for row in blocks], 1)
    matrix = ops.cast(matrix / length if inverse else matrix, x.dtype)
    depth, parts = used * len(blocks), len(blocks[0])
    result = ops.reshape(ops.narrow(x, -2, 0, used), (*x.shape[:-2], depth)) @ ops.reshape(
        matrix, (depth, made * parts)
    )
    return ops.move_axis(ops.reshape(result, (*x.shape[:-2], made, parts)), -2, along)


@rule("STFT")
def stft(
    signal: Value, frame_step: int, window: Value | None = None, frame_length: Dim | None = None, onesided: int = 1
) -> Value:
    signal = ops.unsqueeze(signal, -1) if signal.rank == 2 else signal
    length = frame_length or (signal if window is None else window).shape[1 if window is None else 0]
    starts = ops.iota((signal.shape[1] - length) // frame_step + 1) * frame_step
    frames = ops.take(signal, ops.unsqueeze(starts, 1) + ops.iota(length), 1)
    return dft(frames if window is None else frames * ops.unsqueeze(window, 1), onesided=onesided, opset=20)


@rule("MelWeightMatrix")
def mel_weights(
    num_mel_bins: int,
    dft_length: int,
    sample_rate: int,
    lower_edge_hertz: float,
    upper_edge_hertz: float,
    output_datatype: int = 1,
) -> Value:
    low, high = (2595 * math.log10(1 + hertz / 700) for hertz in (lower_edge_hertz, upper_edge_hertz))
    mels = np.linspace(low, high, num_mel_bins + 2, endpoint=False)
    edges = (dft_length + 1) * 700 * (10 ** (mels / 2595) - 1) // sample_rate
    left, centre, right, bins = edges[:-2], edges[1:-1], edges[2:], np.arange(dft_length // 2 + 1)[:, None]
    slopes = 1 - np.abs(bins - centre) / np.maximum(np.where(bins < centre, centre - left, right - centre), 1)
    return ops.constant(np.maximum(slopes, 0), dtype_of(output_datatype))
