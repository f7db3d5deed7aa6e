"""`torch.fft`, the short-time Fourier transform and its windows."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from graphweld import ops
from graphweld.formats import common
from graphweld.formats.aten import special
from graphweld.formats.aten.dft import Signal, dft
from graphweld.formats.aten.scalars import Dims, Ints, element_type, promote_to_float
from graphweld.formats.aten.table import row
from graphweld.formats.aten.tensors import Complex
from graphweld.formats.aten.views import pad_by_mode
from graphweld.formats.tables import choose
from graphweld.ir import Dim, DType, Value, dims
from graphweld.ir.types import F32, F64, I64

_UNSCALED, _BY_ROOT, _BY_LENGTH = range(3)  # ATen's codes for a normalisation
_NORMS = {None: _UNSCALED, "backward": _UNSCALED, "ortho": _BY_ROOT, "forward": _BY_LENGTH}


def _signal(x: Value | Complex) -> Signal:
    return x.values if isinstance(x, Complex) else (promote_to_float(x)[0], None)


def _along(z: Signal, axis: int, length: Dim, count: Dim, sign: int, normalization: int) -> tuple[Value, Value]:
    ops.require(length - 1, "a Fourier transform needs at least one point")
    moved = ops.move_axis(z[0], axis, -1), None if z[1] is None else ops.move_axis(z[1], axis, -1)
    real, imag = (ops.move_axis(x, -1, axis) for x in dft(moved, length, count, sign))
    if z[1] is None:  # these are exactly real, and the sign of a rounding error would decide their phase
        imag = ops.select(ops.equal(ops.rem(2 * ops.positions(imag.shape, axis), length), 0), 0, imag)
    if normalization == _UNSCALED:
        return real, imag
    points = ops.scalar(length, F64)
    scale = ops.cast(1 / (ops.sqrt(points) if normalization == _BY_ROOT else points), real.dtype)
    return real * scale, imag * scale


def _to_complex(z: Signal, axes: Ints, lengths: Dims, sign: int, normalization: int, onesided: bool) -> Complex:
    for at, (axis, length) in enumerate(zip(axes[::-1], lengths[::-1], strict=True)):
        z = _along(z, axis, length, length // 2 + 1 if onesided and not at else length, sign, normalization)
    return Complex.of(z[0], ops.scalar(0, z[0].dtype) if z[1] is None else z[1])


def _to_real(z: Signal, axes: Ints, lengths: Dims, sign: int, normalization: int) -> Value:
    """The last of the axes holds half of a spectrum. Each frequency but the ends also stands for its mirror image."""
    axis, length = axes[-1], lengths[-1]
    halves = _to_complex(z, axes[:-1], lengths[:-1], sign, normalization, False).values
    real, imag = (ops.slice_range(x, axis, 0, length // 2 + 1) for x in halves)
    is_end = ops.equal(ops.rem(2 * ops.positions(real.shape, axis), dims.maximum(length, 1)), 0)
    weighted = ops.select(is_end, real, 2 * real), ops.select(is_end, 0, 2 * imag)
    return _along(weighted, axis, length, length, sign, normalization)[0]


@row("_fft_c2c")
def complex_to_complex(self: Complex, dim: Ints, normalization: int, forward: bool) -> Complex:
    return _to_complex(self.values, dim, [self.shape[at] for at in dim], -1 if forward else 1, normalization, False)


@row("_fft_r2c")
def real_to_complex(self: Value, dim: Ints, normalization: int, onesided: bool) -> Complex:
    return _to_complex((self, None), dim, [self.shape[at] for at in dim], -1, normalization, onesided)


@row("_fft_c2r")
def complex_to_real(self: Complex, dim: Ints, normalization: int, last_dim_size: Dim) -> Value:
    return _to_real(self.values, dim, [*(self.shape[at] for at in dim[:-1]), last_dim_size], 1, normalization)


def _family(name: str) -> None:
    sign = 1 if name.startswith("i") else -1

    @row(f"fft_{name}n")
    def on_axes(
        self: Value | Complex, s: Dims | None = None, dim: Ints | None = None, norm: str | None = None
    ) -> Value | Complex:
        axes = list(range(-len(self.shape if s is None else s), 0)) if dim is None else dim
        lengths = [self.shape[axis] if n == -1 else n for axis, n in zip(axes, s or [-1] * len(axes), strict=True)]
        code = choose("norm", norm, _NORMS)
        normalization = code if sign < 0 else _BY_LENGTH - code
        if name not in ("irfft", "hfft"):
            return _to_complex(_signal(self), axes, lengths, sign, normalization, name in ("rfft", "ihfft"))
        if not s or s[-1] == -1:
            lengths[-1] = 2 * (lengths[-1] - 1)
        return _to_real(_signal(self), axes, lengths, sign, normalization)

    @row(f"fft_{name}2")
    def on_two(
        self: Value | Complex, s: Dims | None = None, dim: Ints | None = None, norm: str | None = None
    ) -> Value | Complex:
        return on_axes(self, s, [-2, -1] if dim is None else dim, norm)

    @row(f"fft_{name}")
    def on_one(self: Value | Complex, n: Dim | None = None, dim: int = -1, norm: str | None = None) -> Value | Complex:
        return on_axes(self, None if n is None else [n], [dim], norm)


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    _family(_name)


def _window(name: str, formula: Callable[..., Value]) -> None:
    @row(f"{name}_window")
    def window(window_length: Dim, *options: Any, dtype: DType | None = None) -> Value:
        """`options` are `periodic` and the formula's own. TorchScript gives four more, with the dtype first."""
        if len(options) >= 4:
            options, dtype = options[:-4], None if options[-4] is None else element_type(options[-4])
        is_periodic, *parameters = options or [True]
        places = ops.cast(ops.iota(window_length), F64) / dims.maximum(window_length - (not is_periodic), 1)
        is_single = ops.equal(ops.scalar(window_length, I64), 1)
        return ops.cast(ops.select(is_single, 1, formula(places, *parameters)), dtype or F32)


def _kaiser(t: Value, beta: float = 12) -> Value:
    return special.bessel(0, 2 * beta * ops.sqrt(t * (1 - t))) / special.bessel(0, ops.scalar(beta, F64))


_window("hann", lambda t: 0.5 - 0.5 * ops.cos(math.tau * t))
_window("hamming", lambda t, alpha=0.54, beta=0.46: alpha - beta * ops.cos(math.tau * t))
_window("blackman", lambda t: 0.42 - 0.5 * ops.cos(math.tau * t) + 0.08 * ops.cos(2 * math.tau * t))
_window("bartlett", lambda t: 1 - ops.abs(2 * t - 1))
_window("kaiser", _kaiser)


def _frequencies(name: str, steps: Callable[[Dim], Value]) -> None:
    @row(name)
    def frequencies(n: Dim, d: float = 1, dtype: DType | None = None, *placement: Any) -> Value:
        return ops.cast(ops.cast(steps(n), F64) / n / d, dtype or F32)


_frequencies("fft_fftfreq", lambda n: ops.rem(ops.iota(n) + n // 2, n) - n // 2)
_frequencies("fft_rfftfreq", lambda n: ops.iota(n // 2 + 1))


def _centred(window: Value | None, win_length: int | None, n_fft: int, like: Value) -> Value:
    window = ops.full([win_length or n_fft], 1, like.dtype) if window is None else window
    spare = n_fft - window.shape[0]
    return ops.pad(window, [(spare // 2, spare - spare // 2)])


@row()
def stft(
    self: Value,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Value | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: None = None,
) -> Value | Complex:
    ops.require(self.shape[-1] - n_fft, f"a signal must be at least as long as n_fft, which is {n_fft}")
    frames = common.sliding_windows(self, self.rank - 1, n_fft, hop_length or n_fft // 4)
    windowed = ops.mul(*promote_to_float(frames, _centred(window, win_length, n_fft, self)))
    spectra = real_to_complex(windowed, [-1], _BY_ROOT if normalized else _UNSCALED, onesided is not False)
    parts = [ops.swap_axes(x) for x in spectra.values]
    return Complex.of(*parts) if return_complex else ops.stack(parts, -1)


@row("stft")
def centred_stft(
    self: Value,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Value | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: None = None,
) -> Value | Complex:
    padded = pad_by_mode(self, [n_fft // 2] * 2, pad_mode) if center else self
    return stft(padded, n_fft, hop_length, win_length, window, normalized, onesided, return_complex)


def _overlap_add(frames: Value, hop: int) -> Value:
    """Frames [..., count, size], laid `hop` apart and summed."""
    *batch, count, size = frames.shape
    places = ops.unsqueeze(ops.iota(count) * hop, 1) + ops.iota(size)
    order = [-2, -1, *range(len(batch))]
    zeros = ops.full([size + hop * (count - 1), *batch], 0, frames.dtype)
    return ops.move_axis(ops.scatter(zeros, [places], ops.transpose(frames, order), "sum"), 0, -1)


@row()
def istft(
    self: Complex,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Value | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Dim | None = None,
    return_complex: bool = False,
) -> Value:
    choose("return_complex", return_complex, {False: None})
    real, imag = (ops.swap_axes(x) for x in self.values)
    frames = _to_real((real, imag), [-1], [n_fft], 1, _BY_ROOT if normalized else _BY_LENGTH)
    frames, weights = promote_to_float(frames, _centred(window, win_length, n_fft, frames))
    squares, margin = ops.broadcast(weights * weights, frames.shape[-2:]), n_fft // 2 * center
    total, envelope = (_overlap_add(x, hop_length or n_fft // 4) for x in (frames * weights, squares))
    wanted = total.shape[-1] - 2 * margin if length is None else length
    total, envelope = (ops.slice_range(x, -1, margin, margin + wanted) for x in (total, envelope))
    ops.check(ops.abs(envelope) >= 1e-11, "the windows of istft do not overlap enough to be inverted")
    padded = pad_by_mode(total / envelope, [0, wanted - total.shape[-1]])
    return ops.relabel(padded, (*padded.shape[:-1], wanted))
