"""The operators with which ONNX Runtime's Whisper exporter works out when each word is spoken."""

from __future__ import annotations

import math

from graphweld import ops
from graphweld.formats.onnx.operations.table import rule
from graphweld.formats.tables import only
from graphweld.ir import Value
from graphweld.ir.types import I32, I64
from graphweld.ops.operands import axis_of

_Step = tuple[list[Value], list[Value]]


@rule("com.microsoft.UnfoldTensor")
def unfold(input: Value, *, size: int, dim: int = -1, step: int = 1) -> Value:
    axis = axis_of(dim, input.rank)
    ops.require(input.shape[axis] - size, f"{input.type} is shorter than the window of {size}")
    starts = ops.iota((input.shape[axis] - size) // step + 1) * step
    return ops.move_axis(ops.take(input, ops.unsqueeze(starts, 1) + ops.iota(size), axis), axis + 1, -1)


@rule("com.microsoft.DynamicTimeWarping")
def dynamic_time_warping(input: Value) -> Value:
    """The rows and the columns of a cheap path through the costs. Any tie goes to the step from the left."""
    only("the rank of the costs", input.rank, 2, 3)
    costs = ops.reshape(input, input.shape[-2:])
    (rows, columns), endless = costs.shape, ops.scalar(math.inf, costs.dtype)

    def cell(_: Value, carried: list[Value], given: list[Value]) -> _Step:
        (above,), (cost, diagonal, left) = carried, given
        is_diagonal, is_above = (diagonal < above) & (diagonal < left), (above < diagonal) & (above < left)
        total = ops.select(is_diagonal, diagonal, ops.select(is_above, above, left)) + cost
        return [total], [total, ops.stack([is_diagonal | is_above, ~is_above], 0)]

    def column(at: Value, carried: list[Value], given: list[Value]) -> _Step:
        (left,), corner = carried, ops.select(ops.equal(at, 0), 0, endless)
        diagonal = ops.narrow(ops.pad(left, [(1, 0)], corner), 0, 0, rows)
        totals, moves = ops.scan(cell, rows, [endless], [given[0], diagonal, left])[1]
        return [totals], [moves]

    _, (moves,) = ops.scan(column, columns, [ops.broadcast(endless, [rows])], [ops.swap_axes(costs)])

    def retreat(_: Value, carried: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        (place,) = carried
        before = place - ops.cast(ops.gather(moves, [ops.take(place, ops.constant(at), 0) for at in (1, 0)]), I64)
        return ops.reduce(before, "min") >= 0, [before], [ops.cast(place, I32)]

    last = ops.stack([ops.scalar(size - 1, I64) for size in costs.shape], 0)
    _, (path,) = ops.while_loop(retreat, ops.reduce(last, "min") >= 0, [last], rows + columns)
    return ops.swap_axes(ops.flip(path, 0))
