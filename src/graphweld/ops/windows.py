"""The geometry of a sliding window, shared by convolution and pooling."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphweld.errors import GraphError
from graphweld.ir import Array, Dim, Shape, dims
from graphweld.ir.types import as_shape


class Window(NamedTuple):
    """Each field has one entry for each of a tensor's last axes."""

    sizes: tuple[Any, ...]
    strides: tuple[int, ...]
    pads: tuple[tuple[Any, ...], ...]
    dilations: tuple[int, ...]

    @classmethod
    def of(
        cls,
        sizes: Sequence[Dim],
        strides: Sequence[int] | None = None,
        pads: Sequence[Sequence[Dim]] | None = None,
        dilations: Sequence[int] | None = None,
    ) -> Window:
        """A checked window, with defaults filled in."""
        count = len(sizes)
        window = cls(
            as_shape(sizes),
            tuple(map(int, strides or [1] * count)),
            tuple(as_shape(pair) for pair in pads or [(0, 0)] * count),
            tuple(map(int, dilations or [1] * count)),
        )
        if any(len(field) != count for field in window) or any(len(pair) != 2 for pair in window.pads):
            raise GraphError(f"a window over {count} axes needs a stride, a dilation and two pads for each: {window}")
        least = [n - 1 for n in (*window.sizes, *window.strides, *window.dilations)] + list(sum(window.pads, ()))
        if any(dims.proves(-margin - 1) for margin in least):
            raise GraphError(f"sizes, strides and dilations must be positive, and pads not negative: {window}")
        return window

    @property
    def attrs(self) -> dict[str, Any]:
        return {"strides": self.strides, "pads": self.pads, "dilations": self.dilations}

    def positions(self, shape: Sequence[Dim]) -> Shape:
        """How many places the window takes along each axis."""
        if len(shape) < len(self.sizes):
            raise GraphError(f"a window over {len(self.sizes)} axes does not fit the shape {list(shape)}")
        extents = shape[len(shape) - len(self.sizes) :]
        return tuple(
            (extent + sum(pair) - (size - 1) * dilation - 1) // stride + 1
            for extent, size, stride, pair, dilation in zip(extents, *self)
        )

    def trimmed(self, shape: Sequence[Dim]) -> Window:
        """Without the last taps, if they see only padding. A global pool is often written as a vast window."""
        sizes, pads = list(self.sizes), list(self.pads)
        for at, (extent, dilation) in enumerate(zip(shape[len(shape) - len(sizes) :], self.dilations)):
            before, after = pads[at]
            if all(isinstance(n, int) for n in (extent, sizes[at], before, after)) and extent != 0:
                idle = min(max(sizes[at] - 1 - (extent + before - 1) // dilation, 0), after // dilation)
                sizes[at], pads[at] = sizes[at] - idle, (before, after - idle * dilation)
        return self._replace(sizes=tuple(sizes), pads=tuple(pads))

    def source(self, position: Sequence[Dim], tap: Sequence[Dim]) -> Shape:
        """The index in the unpadded tensor that one tap of the window reads at one position."""
        return tuple(
            at * stride + offset * dilation - before
            for at, offset, stride, (before, _), dilation in zip(position, tap, self.strides, self.pads, self.dilations)
        )

    def taps(self, x: Array, fill: Any) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Each tap, with what it reads at every position."""
        counts: Any = self.positions(x.shape)
        if any(map(any, self.pads)):
            x = np.pad(x, [(0, 0)] * (x.ndim - len(self.sizes)) + list(self.pads), constant_values=fill)
        for tap in itertools.product(*map(range, self.sizes)):
            steps = zip(tap, self.dilations, counts, self.strides)
            yield tap, x[(..., *(slice(t * d, t * d + n * stride, stride) for t, d, n, stride in steps))]


def same_pads(
    extents: Sequence[Dim], sizes: Sequence[Dim], strides: Sequence[int], dilations: Sequence[int], lower: bool = False
) -> list[tuple[Dim, Dim]]:
    """Pads that give ceil(extent / stride) positions. An odd element goes after, or before if `lower`."""
    pads = []
    for extent, size, stride, dilation in zip(extents, sizes, strides, dilations, strict=True):
        total = dims.maximum((dims.ceil_div(extent, stride) - 1) * stride + (size - 1) * dilation + 1 - extent, 0)
        pads.append((total - total // 2, total // 2) if lower else (total // 2, total - total // 2))
    return pads
