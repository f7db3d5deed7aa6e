"""Non-maximum suppression. Each box meets the survivors so far, a vector at a time, until one of them fells it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.kernels.routine import Routine
from graphweld.backends.cpu.kernels.tasks import split
from graphweld.backends.cpu.loops import Pointer, Reg
from graphweld.backends.cpu.machine import Machine
from graphweld.ir import Dim, TensorType, dims
from graphweld.ir.types import BOOL, I64


class Box(NamedTuple):
    kind: Reg
    left: Reg
    top: Reg
    right: Reg
    bottom: Reg
    area: Reg


def suppress(
    machine: Machine,
    boxes: TensorType,
    classes: TensorType,
    valid: TensorType,
    threshold: TensorType,
    *,
    inclusive: bool,
) -> Routine:
    batch, size = valid.shape
    lanes, measures = machine.lanes(boxes.dtype), len(Box._fields) - 1
    vectors = dims.ceil_div(size, lanes) + 1
    images, room = split(batch, size * vectors), vectors * lanes

    def body(operands: Sequence[Pointer], task: Dim, scratch: Pointer, frame: Pointer) -> None:
        corners, kinds, candidates, limit, kept = operands
        floats = (scratch + room * I64.itemsize).view(boxes.dtype)
        survivors = [scratch.view(I64), *(floats + at * room for at in range(measures))]
        for image in k.loop(*images.range(task)):
            count = k.Var(0)
            for at in k.loop(image * size, (image + 1) * size):
                alive = k.Var(candidates[at])
                with k.when(alive.value):
                    left, top, right, bottom = (corners[4 * at + side] for side in range(4))
                    fields = kinds[at], left, top, right, bottom, (right - left) * (bottom - top)
                    box, end = Box(*(k.splat(field, lanes) for field in fields)), k.as_index(count.value)
                    alive.value = ~_falls(box, survivors, end, k.splat(limit[0], lanes), inclusive)
                    with k.when(alive.value):
                        # Copies of the last survivor fill the last vector, which therefore needs no mask.
                        for column, field in zip(survivors, box):
                            column[end + k.lane(lanes)] = field
                        count.value += 1
                kept[at] = alive.value

    return Routine(body, images.tasks, room * (I64.itemsize + measures * boxes.dtype.itemsize))


def _falls(box: Box, survivors: Sequence[Pointer], count: Dim, threshold: Reg, inclusive: bool) -> Reg:
    fallen, lanes = k.Var(k.literal(False, BOOL)), threshold.lanes
    for vector in k.loop(dims.ceil_div(count, lanes)):
        others = Box(*(column[vector * lanes + k.lane(lanes)] for column in survivors))
        ratio = _intersection_over_union(box, others)
        close = ratio >= threshold if inclusive else ratio > threshold
        fallen.value = k.any_lane(close & k.equal(box.kind, others.kind))
        k.leave_if(fallen.value)
    return fallen.value


def _intersection_over_union(a: Box, b: Box) -> Reg:
    overlap = _shared(a.left, a.right, b.left, b.right) * _shared(a.top, a.bottom, b.top, b.bottom)
    union = a.area + b.area - overlap
    return k.select(union > 0, overlap / union, 0)


def _shared(start: Reg, stop: Reg, other_start: Reg, other_stop: Reg) -> Reg:
    """The length that two intervals have in common. A NaN may be lost here, since it reaches the union by the area."""
    length = k.select(stop < other_stop, stop, other_stop) - k.select(start > other_start, start, other_start)
    return k.maximum(length, 0)
