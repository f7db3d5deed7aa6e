"""Substitutes for operations that move or combine elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce

import numpy as np

from graphweld import ops
from graphweld.formats.writing.dialect import crops
from graphweld.formats.writing.substitutes.table import substitute
from graphweld.ir import Node, Value, dims
from graphweld.ir.copying import copy_node
from graphweld.ir.types import F32, I64, NARROW_FLOATS
from graphweld.ops.reductions import identity
from graphweld.ops.windows import Window

_COMBINE = {"sum": ops.add, "prod": ops.mul, "max": ops.maximum, "min": ops.minimum}


@substitute(ops.iota)
def _iota(node: Node) -> Value | None:
    return ops.constant(np.arange(size), I64) if isinstance(size := node.attrs["size"], int) else None


@substitute(ops.size_value)
def _size_value(node: Node) -> Value | None:
    return ops.scalar(size, node.output.dtype) if isinstance(size := node.attrs["size"], int) else None


@substitute(ops.slice)
def _slice_by_axes(node: Node, x: Value) -> Value:
    """Leaves only forward slices of one axis, and reversals of a whole one."""
    for axis, (start, size, step) in enumerate(zip(node.attrs["starts"], node.attrs["sizes"], node.attrs["steps"])):
        x = ops.narrow(x, axis, start if step > 0 else start + (size - 1) * step, size, abs(step))
        x = x if step > 0 else ops.flip(x, axis)
    return x


@substitute(ops.slice)
def _slice_by_index(node: Node, x: Value) -> Value:
    for axis, (start, size, step) in enumerate(zip(node.attrs["starts"], node.attrs["sizes"], node.attrs["steps"])):
        x = ops.narrow(x, axis, start, size, step) if step > 0 else ops.take(x, ops.iota(size) * step + start, axis)
    return x


@substitute(ops.pad)
def _pad(node: Node, x: Value, fill: Value) -> Value:
    for axis, amounts in enumerate(node.attrs["pads"]):
        before, after = (ops.broadcast(fill, (*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in amounts)
        x = ops.concat([*[before] * (amounts[0] != 0), x, *[after] * (amounts[1] != 0)], axis)
    return x


@substitute(ops.reduce)
def _axis_by_axis(node: Node, x: Value) -> Value | None:
    if len(node.attrs["axes"]) == 1:
        return None
    for axis in node.attrs["axes"]:
        x = ops.reduce(x, node.attrs["kind"], axis, keepdims=True)
    return x


@substitute(ops.reduce)
def _reduce_by_cumulating(node: Node, x: Value) -> Value | None:
    kind, (axis, *others) = node.attrs["kind"], node.attrs["axes"]
    if others:
        return None
    padded = ops.pad(x, [(int(at == axis), 0) for at in range(x.rank)], identity(kind, x.dtype))
    return ops.narrow(ops.cumulate(padded, kind, axis), axis, x.shape[axis], 1)


@substitute(ops.cumulate)
def _cumulate(node: Node, x: Value) -> Value | None:
    """Each round doubles the number of elements that every place has taken in."""
    kind, axis = node.attrs["kind"], node.attrs["axis"]
    if not isinstance(extent := x.shape[axis], int):
        return None
    for reach in (1 << n for n in range(max(extent - 1, 0).bit_length())):
        pads = [(reach, -reach) if at == axis else (0, 0) for at in range(x.rank)]
        x = _COMBINE[kind](ops.pad(x, pads, identity(kind, x.dtype)), x)
    return x


@substitute(ops.cumulate)
def _cumulate_in_a_loop(node: Node, x: Value) -> Value:
    kind, axis = node.attrs["kind"], node.attrs["axis"]
    rows = ops.move_axis(x, axis, 0)

    def step(_: Value, carried: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
        total = _COMBINE[kind](carried[0], row[0])
        return [total], [total]

    start = ops.full(rows.shape[1:], identity(kind, x.dtype), x.dtype)
    return ops.move_axis(ops.scan(step, rows.shape[0], [start], [rows])[1][0], 0, axis)


def _window(node: Node) -> Window:
    sizes = node.attrs["sizes"] if node.op is ops.pool else node.inputs[1].shape[2:]
    return Window(sizes, node.attrs["strides"], node.attrs["pads"], node.attrs["dilations"])


def _padded(node: Node, x: Value) -> Value:
    pads = node.attrs["pads"]
    return ops.pad(x, [(0, 0)] * (x.rank - len(pads)) + list(pads), identity(node.attrs.get("kind", "sum"), x.dtype))


@substitute(ops.pool)
def _pool_of_images(node: Node, x: Value) -> Value | None:
    """Dialects pool over a batch of channels, so exactly two axes come before the window's."""
    kept = x.rank - len(node.attrs["sizes"])
    if kept == 2:
        return None
    images = ops.reshape(x, (1, dims.product(x.shape[:kept]), *x.shape[kept:]))
    return ops.reshape(copy_node(node, [images])[0], node.output.shape)


@substitute(ops.pool, ops.conv)
def _padded_first(node: Node, x: Value, *weight: Value) -> Sequence[Value]:
    return copy_node(node, [_padded(node, x), *weight], pads=((0, 0),) * len(node.attrs["pads"]))


def _taps(node: Node, x: Value) -> list[Value] | None:
    """What each tap of the window reads at every position."""
    window = _window(node)
    if not all(isinstance(size, int) for size in window.sizes):
        return None
    padded, kept = _padded(node, x), x.rank - len(window.sizes)
    sizes, steps = (*x.shape[:kept], *node.output.shape[kept:]), (*[1] * kept, *window.strides)
    reaches = [range(0, size * dilation, dilation) for size, dilation in zip(window.sizes, window.dilations)]
    return [ops.slice(padded, (*[0] * kept, *tap), sizes, steps) for tap in itertools.product(*reaches)]


@substitute(ops.pool)
def _pool_by_taps(node: Node, x: Value) -> Value | None:
    return reduce(_COMBINE[node.attrs["kind"]], taps) if (taps := _taps(node, x)) else None


@substitute(ops.conv)
def _conv_as_product(node: Node, x: Value, weight: Value) -> Value | None:
    if not (taps := _taps(node, x)):
        return None
    groups, (batch, outputs, *places) = node.attrs["groups"], node.output.shape
    depth = dims.product(weight.shape[1:])
    columns = ops.reshape(ops.stack(taps, 2), (batch, groups, depth, dims.product(places)))
    return ops.reshape(ops.reshape(weight, (groups, outputs // groups, depth)) @ columns, node.output.shape)


@substitute(ops.mean, ops.layer_norm, ops.group_norm, ops.batch_norm, ops.softmax, ops.log_softmax)
def _in_single(node: Node, *operands: Value) -> Value | None:
    """Taken apart in 16 bits, its sums would overflow and its epsilon vanish."""
    if node.output.dtype not in NARROW_FLOATS:
        return None
    return ops.cast(copy_node(node, [ops.cast(x, F32) for x in operands])[0], node.output.dtype)


def cropped_afterwards(node: Node, x: Value, weight: Value) -> Value | None:
    """For a dialect that has the transposed convolution, but not with these crops."""
    cuts = crops(node)
    if all(pair == (0, 0) for pair in cuts):
        return None
    extents = tuple(extent + sum(pair) for extent, pair in zip(node.attrs["extents"], cuts))
    (whole,) = copy_node(node, [x, weight], starts=(0,) * len(cuts), extents=extents)
    pads = [(0, 0), (0, 0), *((-before, -after) for before, after in cuts)]
    return ops.relabel(ops.pad(whole, pads), node.output.shape)


def _flat_index(x: Value, indices: Sequence[Value]) -> tuple[Value, Value]:
    """`x` with its indexed axes merged, and the one index into that."""
    flat = indices[0]
    for size, index in zip(x.shape[1:], indices[1:]):
        flat = flat * size + index
    return ops.reshape(x, (dims.product(x.shape[: len(indices)]), *x.shape[len(indices) :])), flat


@substitute(ops.gather)
def gather_rows(node: Node, x: Value, *indices: Value) -> Value:
    rows, flat = _flat_index(x, indices)
    return ops.gather(rows, [flat])


@substitute(ops.scatter)
def scatter_rows(node: Node, x: Value, updates: Value, *indices: Value) -> Value:
    rows, flat = _flat_index(x, indices)
    listed = ops.reshape(updates, (flat.type.size, *rows.shape[1:]))
    return ops.reshape(ops.scatter(rows, [ops.reshape(flat, [flat.type.size])], listed, node.attrs["kind"]), x.shape)


@substitute(ops.scatter)
def _scatter_elements(node: Node, x: Value, updates: Value, *indices: Value) -> Value:
    rows, flat = _flat_index(x, indices)
    if rows.rank > 1:
        width = dims.product(rows.shape[1:])
        flat = ops.unsqueeze(flat, -1) * width + ops.iota(width)
    vector, places, listed = (ops.reshape(part, [part.type.size]) for part in (x, flat, updates))
    return ops.reshape(ops.scatter(vector, [places], listed, node.attrs["kind"]), x.shape)


@substitute(ops.top_k)
def _by_sorting(node: Node, x: Value) -> list[Value]:
    return [ops.narrow(part, -1, 0, node.attrs["k"]) for part in copy_node(node, [x], k=x.shape[-1])]


@substitute(ops.suppress)
def _suppress(node: Node, boxes: Value, classes: Value, valid: Value, threshold: Value) -> Value:
    """One step for each box, in which it strikes out the later ones if it is still there itself."""
    count = boxes.shape[1]
    corners = [ops.squeeze(ops.narrow(boxes, 2, at, 1), 2) for at in range(4)]
    areas = (corners[2] - corners[0]) * (corners[3] - corners[1])
    order = ops.iota(count)

    def step(at: Value, carried: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        *best, area, kind = (ops.unsqueeze(row, 1) for row in rows)
        width, height = (
            ops.maximum(ops.minimum(corners[n + 2], best[n + 2]) - ops.maximum(corners[n], best[n]), 0) for n in (0, 1)
        )
        overlap = width * height
        union = area + areas - overlap
        ratio = ops.select(union > 0, overlap / union, 0)
        is_close = ratio >= threshold if node.attrs["inclusive"] else ratio > threshold
        is_there = ops.unsqueeze(ops.take(carried[0], at, 1), 1)
        return [carried[0] & ~(is_there & (order > at) & is_close & ops.equal(classes, kind))], []

    return ops.scan(step, count, [valid], [ops.swap_axes(x) for x in (*corners, areas, classes)])[0][0]
