"""Padding, masking and rearranging the elements of a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from graphweld import ops
from graphweld.formats.tables import choose
from graphweld.ir import Dim, Value


def pad_from_inside(x: Value, pads: Sequence[Sequence[Dim]], mode: str) -> Value:
    """Pads with elements of `x`, in one of NumPy's modes. No pad but an "edge" may be longer than its axis."""
    for axis, (extent, (before, after)) in enumerate(zip(x.shape, pads, strict=True)):
        # Where the elements before and after start, and the step between them.
        first, last, step = {
            "edge": (0, extent - 1, 0),
            "reflect": (before, extent - 2, -1),
            "symmetric": (before - 1, extent - 1, -1),
            "wrap": (extent - before, 0, 1),
        }[mode]
        head, tail = ([_run(x, axis, at, n, step)] if n != 0 else [] for at, n in ((first, before), (last, after)))
        x = ops.concat([*head, x, *tail], axis)
    return x


def _run(x: Value, axis: int, start: Dim, count: Dim, step: int) -> Value:
    if step:
        return ops.narrow(x, axis, start, count, step)
    return ops.broadcast(ops.narrow(x, axis, start, 1), (*x.shape[:axis], count, *x.shape[axis + 1 :]))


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
