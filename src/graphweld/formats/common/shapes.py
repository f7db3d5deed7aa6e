"""Padding, masking and rearranging the elements of a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from graphweld import ops
from graphweld.formats.tables import choose
from graphweld.ir import Dim, Value


def pad_from_inside(x: Value, pads: Sequence[Sequence[Dim]], reflect: bool) -> Value:
    """Pads with a mirror image that leaves out the edge, or else with copies of the edge."""
    for axis, (extent, (before, after)) in enumerate(zip(x.shape, pads, strict=True)):
        if (before, after) == (0, 0):
            continue
        if reflect:
            head, tail = ops.narrow(x, axis, before, before, -1), ops.narrow(x, axis, extent - 2, after, -1)
        else:
            head, tail = (
                ops.broadcast(ops.narrow(x, axis, edge, 1), (*x.shape[:axis], count, *x.shape[axis + 1 :]))
                for edge, count in ((0, before), (extent - 1, after))
            )
        x = ops.concat([head, x, tail], axis)
    return x


def triangle(x: Value, diagonal: Value | Dim, upper: bool) -> Value:
    """The matrices on the last two axes, with zeros below a diagonal if `upper`, and otherwise above it."""
    offset = ops.positions(x.shape, -1) - ops.positions(x.shape, -2)
    return ops.select(offset >= diagonal if upper else offset <= diagonal, x, 0)


def depth_to_space(x: Value, n: int, mode: str) -> Value:
    """Channels become blocks of `n` by `n` pixels. The modes are ONNX's, and "CRD" is a pixel shuffle."""
    batch, channels, height, width = x.shape
    depth = channels // (n * n)
    layouts = {"DCR": ((n, n, depth), (0, 3, 4, 1, 5, 2)), "CRD": ((depth, n, n), (0, 1, 4, 2, 5, 3))}
    parts, order = choose("mode", mode, layouts)
    blocks = ops.transpose(ops.reshape(x, (batch, *parts, height, width)), order)
    return ops.reshape(blocks, (batch, depth, height * n, width * n))


def space_to_depth(x: Value, n: int, mode: str) -> Value:
    batch, depth, height, width = x.shape
    order = choose("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    blocks = ops.transpose(ops.reshape(x, (batch, depth, height // n, n, width // n, n)), order)
    return ops.reshape(blocks, (batch, depth * n * n, height // n, width // n))
