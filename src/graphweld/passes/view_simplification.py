"""View simplification: a chain of views becomes one view, of the nearest tensor that holds the elements.

>>> show(lambda x: ops.narrow(ops.concat([ops.swap_axes(ops.swap_axes(x)), ops.exp(x)], 0), 0, 1, 1))
before: slice(concat(transpose(transpose(x)), exp(x)))
after:  slice(x)

Broadcasts move after the other views, so that what they repeat stays small and can fold.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from graphweld import ops
from graphweld.constants import literal, unbroadcast
from graphweld.ir import Dim, Node, Value, dims
from graphweld.passes.rewriter import Rules

RULES = Rules()


@RULES.on(ops.reshape, ops.broadcast)
def skip_same_view(node: Node) -> Value | None:
    inner = node.inputs[0].made_by(node.op)
    return node.op(inner.inputs[0], node.output.shape) if inner else None


@RULES.on(ops.transpose)
def join_transposes(node: Node) -> Value | None:
    inner = node.inputs[0].made_by(ops.transpose)
    return ops.transpose(inner.inputs[0], [inner.attrs["axes"][axis] for axis in node.attrs["axes"]]) if inner else None


@RULES.on(ops.slice)
def join_slices(node: Node) -> Value | None:
    inner = node.inputs[0].made_by(ops.slice)
    if inner is None:
        return None
    first, second = inner.attrs, node.attrs
    starts = [base + start * step for base, start, step in zip(first["starts"], second["starts"], first["steps"])]
    steps = [a * b for a, b in zip(first["steps"], second["steps"])]
    return ops.slice(inner.inputs[0], starts, second["sizes"], steps)


@RULES.on(ops.slice)
def slice_one_piece(node: Node) -> Value | None:
    """A slice of a concat that lies within one of its pieces."""
    inner = node.inputs[0].made_by(ops.concat)
    if inner is None:
        return None
    axis, starts = inner.attrs["axis"], ops.concat.starts(inner)
    at = bisect_left(starts, True, lo=1, key=lambda start: not dims.proves(node.attrs["starts"][axis] - start)) - 1
    piece, corner = inner.inputs[at], [starts[at] if each == axis else 0 for each in range(node.output.rank)]
    return _slice_of_part(node, piece, corner) if _lies_within(node, axis, starts[at], piece.shape[axis]) else None


@RULES.on(ops.slice)
def slice_inside_padding(node: Node) -> Value | None:
    inner = node.inputs[0].made_by(ops.pad)
    if inner is None:
        return None
    x, corner = inner.inputs[0], [before for before, _ in inner.attrs["pads"]]
    padded = [axis for axis, pair in enumerate(inner.attrs["pads"]) if pair != (0, 0)]
    inside = all(_lies_within(node, axis, corner[axis], x.shape[axis]) for axis in padded)
    return _slice_of_part(node, x, corner) if inside else None


def _lies_within(node: Node, axis: int, offset: Dim, extent: Dim) -> bool:
    start, size, step = (node.attrs[key][axis] for key in ("starts", "sizes", "steps"))
    low, high = (start, start + (size - 1) * step)[:: 1 if step > 0 else -1]
    return dims.proves(low - offset) and dims.proves(offset + extent - 1 - high)


def _slice_of_part(node: Node, part: Value, corner: Sequence[Dim]) -> Value:
    starts = [start - offset for start, offset in zip(node.attrs["starts"], corner)]
    return ops.slice(part, starts, node.attrs["sizes"], node.attrs["steps"])


@RULES.on(ops.concat)
def drop_empty_pieces(node: Node) -> Value | None:
    pieces = [piece for piece in node.inputs if piece.shape[node.attrs["axis"]] != 0]
    return ops.concat(pieces, node.attrs["axis"]) if 0 < len(pieces) < len(node.inputs) else None


@RULES.on(ops.gather)
def gather_evenly(node: Node) -> Value | None:
    """Constant indices that are evenly spaced and in range are a slice."""
    x, *indices = node.inputs
    array = literal(indices[0])
    if len(indices) > 1 or array is None or not array.size or array.min() < 0:
        return None
    places = array.ravel()
    step = int(places[1] - places[0]) if places.size > 1 else 1
    if not step or (np.diff(places) != step).any() or not dims.proves(x.shape[0] - 1 - int(places.max())):
        return None
    return ops.reshape(ops.narrow(x, 0, int(places[0]), places.size, step), node.output.shape)


@RULES.on(ops.transpose)
def transpose_before_repeating(node: Node) -> Value | None:
    if not node.inputs[0].made_by(ops.broadcast):
        return None
    return ops.broadcast(ops.transpose(_repeated(node.inputs[0]), node.attrs["axes"]), node.output.shape)


@RULES.on(ops.slice)
def slice_before_repeating(node: Node) -> Value | None:
    if not node.inputs[0].made_by(ops.broadcast):
        return None
    x = _repeated(node.inputs[0])
    ranges = zip(node.attrs["starts"], node.attrs["sizes"], node.attrs["steps"])
    starts, sizes, steps = zip(*((0, 1, 1) if size == 1 else taken for size, taken in zip(x.shape, ranges)))
    return ops.broadcast(ops.slice(x, starts, sizes, steps), node.output.shape)


@RULES.on(ops.reshape)
def reshape_before_repeating(node: Node) -> Value | None:
    """For a reshape that merges no repeated axis with another kind."""
    (wide,), shape = node.inputs, node.output.shape
    if not wide.made_by(ops.broadcast) or 0 in shape:
        return None
    runs: list[tuple[bool, Dim]] = []  # neighbouring axes that are all repeated, or all not, and their joint size
    for have, size in zip(_aligned_shape(wide), wide.shape):
        if size != 1:
            repeats = have == 1
            runs.append((repeats, size * runs.pop()[1] if runs and runs[-1][0] == repeats else size))
    small: list[Dim] = []
    covered: Dim = 1
    for size in shape:
        small.append(1 if not runs or runs[0][0] else size)
        covered *= size
        if runs and covered == runs[0][1]:
            runs, covered = runs[1:], 1
    if runs or covered != 1:
        return None
    return ops.broadcast(ops.reshape(unbroadcast(wide), small), shape)


@RULES.on(ops.gather)
def gather_before_repeating(node: Node) -> Value | None:
    """Rows that repeat are gathered once. The indexed axes keep their sizes, against which indices are checked."""
    wide, *indices = node.inputs
    shape = (*wide.shape[: len(indices)], *_aligned_shape(wide)[len(indices) :])
    if shape == wide.shape:
        return None
    return ops.broadcast(ops.gather(ops.broadcast(unbroadcast(wide), shape), indices), node.output.shape)


@RULES.on(ops.matmul)
def share_repeated_matrix(node: Node) -> Value | None:
    """A right operand that is the same for the whole batch needs no batch axes."""
    a, b = node.inputs
    if b.rank == 2 or _aligned_shape(b) != (*[1] * (b.rank - 2), *b.shape[-2:]):
        return None
    return ops.matmul(a, ops.reshape(unbroadcast(b), b.shape[-2:]), **node.attrs)


def _aligned_shape(value: Value) -> tuple[Dim, ...]:
    source = unbroadcast(value)
    return (1,) * (value.rank - source.rank) + source.shape


def _repeated(value: Value) -> Value:
    """What a broadcast repeats, at the broadcast's rank."""
    return ops.reshape(unbroadcast(value), _aligned_shape(value))
