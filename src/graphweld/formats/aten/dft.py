"""The discrete Fourier transform along the last axis, as matrix products.

A short transform is one product. A longer one is split into its factors (Cooley-Tukey). A length without small
factors, or a variable one, becomes a convolution of a length that has them (Bluestein).
"""

from __future__ import annotations

import math

import numpy as np

from graphweld import ops
from graphweld.ir import Dim, DType, Value, dims
from graphweld.ir.types import F64

Signal = tuple[Value, Value | None]  # the real part, and the imaginary part if there is one
Spectrum = tuple[Value, Value]

_LONGEST_DIRECT = 512  # up to here one large product is faster than several small ones
_RADIX = 64  # the fixed factor of a convolution's length


def dft(z: Signal, length: Dim, count: Dim, sign: int) -> Spectrum:
    """The first `count` sums of `z[j] * exp(sign * 2 pi i j k / length)`. `z` is cut or padded to `length`."""
    if isinstance(length, int) and length <= _LONGEST_DIRECT:
        return _direct(_resized(z, dims.minimum(z[0].shape[-1], length)), length, count, sign)
    z, factor = _resized(z, length), _factor(length)
    real, imag = _chirp(z, length, sign) if factor == 1 else _split(z, factor, length // factor, sign)
    return ops.narrow(real, -1, 0, count), ops.narrow(imag, -1, 0, count)


def _factor(length: Dim) -> int:
    """The largest divisor up to the square root."""
    return next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0) if isinstance(length, int) else 1


def _resized(z: Signal, length: Dim) -> Signal:
    def resize(x: Value) -> Value:
        pads = [*[(0, 0)] * (x.rank - 1), (0, length - x.shape[-1])]
        return ops.relabel(ops.pad(x, pads), (*x.shape[:-1], length))

    return resize(z[0]), None if z[1] is None else resize(z[1])


def _roots(rows: Dim, columns: Dim, length: Dim, sign: int, dtype: DType) -> Spectrum:
    """The matrix of `exp(sign * 2 pi i row column / length)`."""
    if isinstance(rows, int) and isinstance(columns, int) and isinstance(length, int):
        turns = np.outer(np.arange(rows), np.arange(columns)) % length / length
        # Exact zeros keep the phase of a real frequency, such as the highest, from jumping between pi and -pi.
        cos = np.where(turns % 0.5 == 0.25, 0, np.cos(2 * np.pi * turns))
        sin = np.where(turns % 0.5 == 0, 0, sign * np.sin(2 * np.pi * turns))
        return ops.constant(cos.astype(dtype)), ops.constant(sin.astype(dtype))
    return _turned(ops.unsqueeze(ops.iota(rows), 1) * ops.iota(columns), length, sign, dtype)


def _turned(steps: Value, period: Dim, sign: int, dtype: DType) -> Spectrum:
    angles = ops.cast(ops.rem(steps, period), F64) / period * (sign * 2 * math.pi)
    return ops.cast(ops.cos(angles), dtype), ops.cast(ops.sin(angles), dtype)


def _times(z: Signal, w: Spectrum) -> Spectrum:
    real, imag = z
    return (real * w[0], real * w[1]) if imag is None else (real * w[0] - imag * w[1], real * w[1] + imag * w[0])


def _direct(z: Signal, length: Dim, count: Dim, sign: int) -> Spectrum:
    real, imag = z
    cos, sin = _roots(real.shape[-1], count, length, sign, real.dtype)
    return (real @ cos, real @ sin) if imag is None else (real @ cos - imag @ sin, real @ sin + imag @ cos)


def _split(z: Signal, first: Dim, second: Dim, sign: int) -> Spectrum:
    """Transforms of length `first` down the columns of a matrix, and then of length `second` along its rows."""

    def stage(z: Signal, length: Dim) -> Spectrum:
        z = ops.swap_axes(z[0]), None if z[1] is None else ops.swap_axes(z[1])
        return (dft if isinstance(length, int) else _direct)(z, length, length, sign)

    whole = z[0].shape
    shape = (*whole[:-1], first, second)
    columns = stage((ops.reshape(z[0], shape), None if z[1] is None else ops.reshape(z[1], shape)), first)
    real, imag = stage(_times(columns, _roots(second, first, whole[-1], sign, z[0].dtype)), second)
    return ops.reshape(ops.swap_axes(real), whole), ops.reshape(ops.swap_axes(imag), whole)


def _chirp(z: Signal, length: Dim, sign: int) -> Spectrum:
    """Uses `2 j k = j^2 + k^2 - (k - j)^2`."""
    blocks = dims.ceil_div(2 * length, _RADIX)
    blocks = 1 << (blocks - 1).bit_length() if isinstance(blocks, int) else blocks
    whole, dtype = _RADIX * blocks, z[0].dtype
    steps, gaps = ops.iota(length), ops.minimum(ops.iota(whole), whole - ops.iota(whole))
    chirp = _turned(steps * steps, 2 * length, sign, dtype)
    signal = _split(_resized(_times(z, chirp), whole), _RADIX, blocks, -1)
    kernel = _split(_turned(gaps * gaps, 2 * length, -sign, dtype), _RADIX, blocks, -1)
    real, imag = (ops.narrow(x, -1, 0, length) / whole for x in _split(_times(signal, kernel), _RADIX, blocks, 1))
    return _times((real, imag), chirp)
