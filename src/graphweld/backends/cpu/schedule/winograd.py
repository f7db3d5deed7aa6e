"""Winograd's F(m, 3): a 3x3 convolution of an m x m patch takes (m + 2)² products, not 9m².

Patches and filters are evaluated at a few points, multiplied there, and interpolated back. For each pair of points,
the sum over channels is an ordinary matrix product. That spreads the rounding error of a patch's largest pixel over all
of its results, so the kernel convolves a patch directly if one pixel dwarfs another or is not finite.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphweld.backends.cpu.machine import Machine
from graphweld.fusion.buffers import Address
from graphweld.fusion.contractions import Contraction, ConvSpace
from graphweld.fusion.indices import typical
from graphweld.fusion.steps import Launch, Step, buffers_of, walk
from graphweld.ir import Array, Shape, dims
from graphweld.ir.types import F32
from graphweld.ops.windows import Window
from graphweld.pages import page_out
from graphweld.system import CACHE_LINE

# Each of these is used with both signs, beside 0 and infinity. Points whose squares are 1/2 and 2 keep all
# coefficients near 1, which makes the error several times smaller than the customary 1 and 2 do.
MAGNITUDES = {2: (1.0,), 4: (math.sqrt(0.5), math.sqrt(2))}

LEAST_ENERGY, _LEAST_GAIN, _MOST_GAIN = 2.0**-124, 1.0, 2.0**60

_MEMORY_BYTES_PER_CYCLE = 6  # for one core. A model's weights seldom stay in a cache from call to call
_TRANSFORM_CYCLES = 5  # for one vector at one pair of points, its trip through the cache included
_LEAST_CHANNELS = 16
_LEAST_SAVING = 0.02  # cycles of each call, for a byte of transformed filters
_AMPLE_SAVING = 4  # cycles of all lanes, likewise. An image of 16x16 pixels is about enough
_ALLOWANCE = 128 << 20  # bytes


class Winograd(NamedTuple):
    size: int
    image: Shape  # the result's batch, height and width
    transforms: bool = True  # the kernel transforms the patches
    multiplies: bool = True  # if it does only one of the two, the transformed patches are an operand

    @property
    def points(self) -> int:
        return (self.size + 2) ** 2

    @property
    def planes(self) -> int:
        """A transformed patch has a row of channels for each point, and one more that says if it was left out."""
        return self.points + 1

    @property
    def patches(self) -> Shape:
        return self.image[0], *(dims.ceil_div(extent, self.size) for extent in self.image[1:])


def apart(rows: int, length: int) -> int:
    """The distance between the matrices of two points. An odd number of lines keeps them in different cache sets."""
    line = CACHE_LINE // F32.itemsize
    return (-(-rows * length // line) | 1) * line


class PatchSpace(ConvSpace):
    """The rows are patches. The window is two larger than a patch, and moves a whole patch at a time."""

    def __init__(self, kernel: Contraction, method: Winograd) -> None:
        super().__init__(kernel)
        self.row_shape, side = method.patches, method.size + 2
        self._set_axes(self.depth.extent, self.column.extent)
        overhangs = [count * method.size - extent for count, extent in zip(method.patches[1:], method.image[1:])]
        pads = tuple((before, after + more) for (before, after), more in zip(self.window.pads, overhangs))
        self.window = Window((side, side), (method.size, method.size), pads, (1, 1))
        self.taps = tuple(tap._replace(extent=side) for tap in self.taps)


def choose_winograd(steps: Sequence[Step], machine: Machine) -> dict[int, Winograd]:
    """The method for each launch that gains by one, by its `id`.

    Transformed filters are up to four times as large, and come on top of the plain ones. Together they may take as
    much memory as all other weights do, or a fixed allowance, and those that save most time for a byte go first. Past
    that, a filter must save very much.
    """
    launches = [step for step in walk(steps) if isinstance(step, Launch)]
    weights = {buffer: buffer.constant for x in launches for buffer in buffers_of(x) if buffer.constant is not None}
    offers, lanes = [], machine.lanes(F32)
    for launch in launches:
        if isinstance(kernel := launch.kernel, Contraction) and kernel.is_rhs_constant:
            rhs = launch.operands[1]
            assert isinstance(rhs, Address)
            offers += [(*offer, rhs.buffer, id(launch)) for offer in _offers(kernel, weights[rhs.buffer], machine)]
    room, chosen, paid = max(sum(array.nbytes for array in weights.values()), _ALLOWANCE), {}, set()
    for saving, nbytes, method, buffer, launch_id in sorted(offers, key=lambda offer: -offer[0]):
        if (cost := 0 if (buffer, method.size) in paid else nbytes) <= room or saving * lanes >= _AMPLE_SAVING:
            room, chosen[launch_id] = max(room - cost, 0), method
            paid.add((buffer, method.size))
    return chosen


def _offers(kernel: Contraction, weights: Array, machine: Machine) -> list[tuple[float, int, Winograd]]:
    """The fastest patch size unless the direct way wins, with the cycles that it saves for a byte, and its bytes."""
    window = kernel.window
    if window is None or weights.dtype != F32 or min(weights.shape[:2]) < _LEAST_CHANNELS:
        return []
    if (kernel.groups, window.sizes, window.strides, window.dilations) != (1, (3, 3), (1, 1), (1, 1)):
        return []
    (outputs, inputs), lanes, image = weights.shape[:2], machine.lanes(F32), kernel.space.row_shape

    def cycles(choice: Winograd | None) -> float:
        rows, products = typical(dims.product(choice.patches if choice else image)), choice.points if choice else 9
        arithmetic = products * max(rows, 2) * inputs * outputs / lanes / machine.fma_ports
        arithmetic += bool(choice) * products * rows * (inputs + outputs) / lanes * _TRANSFORM_CYCLES
        memory = products * inputs * outputs * F32.itemsize / _MEMORY_BYTES_PER_CYCLE
        return max(arithmetic, memory) + min(arithmetic, memory) / 4  # the two overlap, but not wholly

    best = min((Winograd(size, image) for size in MAGNITUDES), key=cycles)
    nbytes = best.points * weights.nbytes // 9
    if (saving := (cycles(None) - cycles(best)) / nbytes) < _LEAST_SAVING:
        return []
    is_finite = np.isfinite(weights.sum())
    page_out(weights)
    return [(saving, nbytes, best)] if is_finite else []


def points_of(size: int) -> list[float]:
    """The finite ones, in the order of the transformed values."""
    return [0.0, *(sign * magnitude for magnitude in MAGNITUDES[size] for sign in (1, -1))]


@functools.cache
def _filter_transform(size: int) -> Array:
    points = points_of(size)
    rows = [np.array([1, p, p * p]) / math.prod(p - q for q in points if q != p) for p in points]
    return np.kron(*[np.array([*rows, [0, 0, 1]])] * 2).astype(F32)


def channel_gains(weights: Array) -> Array:
    """How much the energy of each input channel counts in the results, in proportion to its squared weights."""
    with np.errstate(all="ignore"):  # gains that are NaN send every patch down the direct path
        gains = np.einsum("ocyx,ocyx->c", weights, weights)
        page_out(weights)
        return np.maximum(gains / gains.max() * _MOST_GAIN, _LEAST_GAIN)


def transform_filters(size: int, filters: Array, target: Array) -> None:
    """From [1, 3, 3, channels, columns] to [1, points, channels, columns]."""
    # A small product for each channel. One large one would wake BLAS's threads, which spin on the core that LLVM needs.
    by_channel = np.moveaxis(filters, -2, 0).reshape(-1, 9, filters.shape[-1])
    np.matmul(_filter_transform(size), np.ascontiguousarray(by_channel), out=target[0].swapaxes(0, 1))
