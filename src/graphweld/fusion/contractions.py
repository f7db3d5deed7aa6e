"""Which elements of a node's operands and result stand at each batch, row, tap, depth and column of its product."""

from __future__ import annotations

import numpy as np

from graphweld.backends.cpu.schedule.layouts import channels_last
from graphweld.backends.cpu.schedule.winograd import Winograd
from graphweld.fusion.buffers import Order, row_major
from graphweld.fusion.indices import Axis, unflatten
from graphweld.fusion.tracing import Guards, window_guards, window_of
from graphweld.ir import Array, Dim, Node, Shape, dims
from graphweld.ops.windows import Window


class Matmul:
    left_order: Order
    taps: tuple[Axis, ...] = ()

    def __init__(self, node: Node) -> None:
        a, b = node.inputs
        self.batch_shape, self.row_shape = a.shape[: b.rank - 2], a.shape[b.rank - 2 : -1]
        self._set_axes(b.shape[-2], b.shape[-1])
        self.left_order = row_major(a.rank)

    def _set_axes(self, depth: Dim, columns: Dim) -> None:
        self.batch, self.row = (
            Axis("·batch", dims.product(self.batch_shape)),
            Axis("·row", dims.product(self.row_shape)),
        )
        self.depth, self.column = Axis("·depth", depth), Axis("·column", columns)
        self.batches, self.rows = (
            unflatten(self.batch.counter, self.batch_shape),
            unflatten(self.row.counter, self.row_shape),
        )

    def left(self) -> tuple[Shape, Guards]:
        return (*self.batches, *self.rows, self.depth.counter), ()

    def right(self, column: Dim) -> Shape:
        return (*self.batches, self.depth.counter, column)

    def result(self) -> Shape:
        return (*self.batches, *self.rows, self.column.counter)

    def matrices(self, right: Array) -> Array:
        """A constant right operand as [*batch, *taps, depth, columns]."""
        return right


class Conv(Matmul):
    def __init__(self, node: Node) -> None:
        (self.x, weight), groups = node.inputs, node.attrs["groups"]
        self.batch_shape, self.row_shape = (groups,), (self.x.shape[0], *node.output.shape[2:])
        self._set_axes(weight.shape[1], weight.shape[0] // groups)
        self.left_order, self.window = channels_last(self.x.rank), window_of(node)
        self.taps = tuple(Axis(f"·tap{at}", size) for at, size in enumerate(weight.shape[2:]))

    def left(self) -> tuple[Shape, Guards]:
        source = self.window.source(self.rows[1:], [tap.counter for tap in self.taps])
        channel = self.batch.counter * self.depth.extent + self.depth.counter
        return (self.rows[0], channel, *source), window_guards(self.window, source, self.x.shape[2:])

    def right(self, column: Dim) -> Shape:
        return (
            self.batch.counter * self.column.extent + column,
            self.depth.counter,
            *(tap.counter for tap in self.taps),
        )

    def result(self) -> Shape:
        return (self.rows[0], self.right(self.column.counter)[0], *self.rows[1:])

    def matrices(self, right: Array) -> Array:
        return np.moveaxis(right.reshape(*self.batch_shape, -1, *right.shape[1:]), (2, 1), (-2, -1))


class Patches(Conv):
    """Winograd's method sees a window two larger than a patch, which moves a whole patch at a time."""

    def __init__(self, node: Node, method: Winograd) -> None:
        super().__init__(node)
        self.row_shape, side = method.patches, method.size + 2
        self._set_axes(self.depth.extent, self.column.extent)
        overhangs = [count * method.size - extent for count, extent in zip(method.patches[1:], method.image[1:])]
        pads = tuple((before, after + more) for (before, after), more in zip(self.window.pads, overhangs))
        self.window = Window((side, side), (method.size, method.size), pads, (1, 1))
        self.taps = tuple(tap._replace(extent=side) for tap in self.taps)


class Channels(Conv):
    """A depthwise convolution's columns are all of its channels, and its depth is that of one group."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.batch_shape = (1,)
        self._set_axes(self.depth.extent, node.output.shape[1])
