"""Matrix products and convolutions, which are one kind of kernel.

    result[batch, row, column] = sum over taps and depth of lhs[batch, row, tap, depth] * rhs[batch, tap, depth, column]

A convolution's rows are its pixels, its batches are its groups, and its depth is the channels of one group. This is an
implicit GEMM: nothing is unfolded in memory.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphweld.fusion.formula import Formula
from graphweld.fusion.indices import Axis, Guards, axes_for, unflatten, window_guards
from graphweld.ir import Array, Dim, DType, Shape, dims
from graphweld.ops.windows import Window

# For each range of columns: its start, and a formula over (batch, row, column) whose "contraction" term is the result.
Epilogue = tuple[tuple[Dim, Formula], ...]


class View(NamedTuple):
    """Where a tensor's elements are in an operand."""

    shape: Shape
    dtype: DType  # as it is stored, which may be narrower than the result
    offset: Dim  # in terms of `axes_for(shape)`

    def at(self, index: Shape) -> Dim:
        return dims.substitute(self.offset, {axis.name: at for axis, at in zip(axes_for(self.shape)[0], index)})


class BlockCodes(NamedTuple):
    """The rhs holds the codes of a `block_matmul`. Its scales and zero points are the next two operands."""

    bits: int
    rounds: bool


@dataclass(frozen=True)
class Contraction:
    """Its operands are the lhs, the rhs, and then those of the epilogue."""

    dtype: DType
    lhs: View
    rhs: View
    is_rhs_constant: bool  # if so, the rhs is the whole of its buffer's constant, which a back end may pack
    window: Window | None = None  # of a convolution
    groups: int = 1
    is_depthwise: bool = False
    blocks: BlockCodes | None = None
    epilogue: Epilogue = ()

    @property
    def space(self) -> MatmulSpace:
        return (MatmulSpace if self.window is None else DepthwiseSpace if self.is_depthwise else ConvSpace)(self)


class MatmulSpace:
    """A contraction's loops, and the elements of its operands and its result at each point of them."""

    taps: tuple[Axis, ...] = ()

    def __init__(self, kernel: Contraction) -> None:
        a, b = kernel.lhs.shape, kernel.rhs.shape
        self.batch_shape, self.row_shape = a[: len(b) - 2], a[len(b) - 2 : -1]
        self._set_axes(b[-2], b[-1])

    def _set_axes(self, depth: Dim, columns: Dim) -> None:
        self.batch = Axis("·batch", dims.product(self.batch_shape))
        self.row = Axis("·row", dims.product(self.row_shape))
        self.depth, self.column = Axis("·depth", depth), Axis("·column", columns)
        self.batches = unflatten(self.batch.counter, self.batch_shape)
        self.rows = unflatten(self.row.counter, self.row_shape)

    def lhs(self) -> tuple[Shape, Guards]:
        """Where a guard fails, the element is padding."""
        return (*self.batches, *self.rows, self.depth.counter), ()

    def rhs(self, column: Dim) -> Shape:
        return (*self.batches, self.depth.counter, column)

    def result(self) -> Shape:
        return (*self.batches, *self.rows, self.column.counter)

    def matrices(self, rhs: Array) -> Array:
        """A constant rhs as [*batch, *taps, depth, columns]."""
        return rhs

    def stride(self, offset: Dim, axis: Axis) -> Dim | None:
        """How far apart an operand's elements are along one of the loops, if that is the same everywhere."""
        stride = 1 if axis.extent == 1 else dims.coefficient(offset, axis.name)
        loops = dict([self.batch, self.row, self.depth, self.column, *self.taps])
        return stride if stride is not None and dims.symbols(stride).isdisjoint(loops) else None


def conv_matrices(weights: Array, groups: Dim) -> Array:
    """A convolution's weights as [groups, *taps, depth, columns]."""
    return np.moveaxis(weights.reshape(groups, -1, *weights.shape[1:]), (2, 1), (-2, -1))


class ConvSpace(MatmulSpace):
    def __init__(self, kernel: Contraction) -> None:
        assert kernel.window
        self.image, self.window, (outputs, inputs, *sizes) = kernel.lhs.shape, kernel.window, kernel.rhs.shape
        self.batch_shape, self.row_shape = (kernel.groups,), (self.image[0], *self.window.positions(self.image))
        self._set_axes(inputs, outputs // kernel.groups)
        self.taps = tuple(Axis(f"·tap{at}", size) for at, size in enumerate(sizes))

    def lhs(self) -> tuple[Shape, Guards]:
        source = self.window.source(self.rows[1:], [tap.counter for tap in self.taps])
        channel = self.batch.counter * self.depth.extent + self.depth.counter
        return (self.rows[0], channel, *source), window_guards(self.window, source, self.image[2:])

    def rhs(self, column: Dim) -> Shape:
        return self.batch.counter * self.column.extent + column, self.depth.counter, *(tap.counter for tap in self.taps)

    def result(self) -> Shape:
        return (self.rows[0], self.rhs(self.column.counter)[0], *self.rows[1:])

    def matrices(self, rhs: Array) -> Array:
        return conv_matrices(rhs, *self.batch_shape)


class DepthwiseSpace(ConvSpace):
    """The groups are too small to be batches. The columns are all the channels, and each reads its own group."""

    def __init__(self, kernel: Contraction) -> None:
        super().__init__(kernel)
        self.batch_shape = (1,)
        self._set_axes(self.depth.extent, kernel.rhs.shape[0])

    def lhs(self) -> tuple[Shape, Guards]:
        (image, member, *source), guards = super().lhs()
        return (image, self.column.counter - self.column.counter % self.depth.extent + member, *source), guards
