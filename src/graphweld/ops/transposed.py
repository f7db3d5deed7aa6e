"""The transposed convolution, as ordinary ones that multiply no inserted zeros.

Along an axis, the results with one remainder by the stride make a phase. Only some taps reach each phase.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from graphweld.errors import GraphError
from graphweld.ir import Dim, Shape, Value, dims
from graphweld.ops import views
from graphweld.ops.composite import composite
from graphweld.ops.contractions import conv
from graphweld.ops.elementwise import add
from graphweld.ops.samples import Sample, floats
from graphweld.ops.sources import full

_MOST_PHASES = 16  # that get a convolution each
_FEW_OUTPUTS = 8  # with fewer, one phase leaves most of a vector idle


@composite(
    Sample(floats(2, 5, 4, 3), floats(5, 7, 4, 2), strides=(2, 2), starts=(1, 0), extents=(8, 7), dilations=(1, 1)),
    Sample(floats(1, 4, 4, 3), floats(4, 3, 3, 3), strides=(2, 3), starts=(1, 2), extents=(8, 9), dilations=(1, 2)),
    Sample(floats(1, 6, 3), floats(6, 2, 25), strides=(20,), starts=(23,), extents=(40,), dilations=(1,), groups=3),
)
def conv_transpose(
    x: Value,
    weight: Value,
    *,
    strides: tuple[int, ...],
    starts: Shape,
    extents: Shape,
    dilations: tuple[int, ...],
    groups: int = 1,
) -> Value:
    """Spreads [N, C, *space] with weights [C, O / groups, *taps]. Of the whole, `extents` from `starts` are kept."""
    if not (x.rank == weight.rank > 2 and groups > 0 and weight.shape[0] % groups == 0):
        raise GraphError(f"cannot spread {x.type} with weights {weight.type} in {groups} group(s)")
    if {len(strides), len(starts), len(extents), len(dilations)} != {x.rank - 2} or min(*strides, *dilations) < 1:
        raise GraphError(
            f"spreading {x.type} needs a positive stride and dilation, a start and an extent for each axis of space, "
            f"not {strides}, {dilations}, {starts} and {extents}"
        )
    grouped = views.reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
    filters = views.merge_axes(views.swap_axes(grouped, 1, 2), 0)
    is_plain = set(dilations) == {1} and weight.type.is_static and all(isinstance(start, int) for start in starts)
    is_even = all(size % stride == 0 for size, stride in zip(weight.shape[2:], strides))
    is_narrow = not dims.proves(weight.shape[1] - _FEW_OUTPUTS)
    is_depthwise = groups > 1 and filters.shape[1] == 1
    if is_plain and (((is_even or is_narrow) and not is_depthwise) or math.prod(strides) > _MOST_PHASES):
        return _phases_as_channels(x, filters, strides, starts, extents, groups)
    return _phase_by_phase(x, filters, strides, starts, extents, dilations, groups)


def _phases_as_channels(
    x: Value, filters: Value, strides: Sequence[int], starts: Shape, extents: Shape, groups: int
) -> Value:
    """One wide convolution, in which every phase has as many taps. Taps that are left over get one of their own.

    Filling the filters up with zeros instead would spread an infinite pixel beyond its window.
    """
    (outputs, inputs, *sizes), space = filters.shape, range(len(strides))
    for at, (size, stride) in enumerate(zip(sizes, strides)):
        if (whole := size - size % stride) not in (0, size):
            later = (*starts[:at], starts[at] - whole, *starts[at + 1 :])
            parts = zip(views.split(filters, at + 2, [whole, size - whole]), (starts, later))
            first, rest = (_phases_as_channels(x, part, strides, start, extents, groups) for part, start in parts)
            return add(first, rest)
    taps = [dims.ceil_div(size, stride) for size, stride in zip(sizes, strides)]
    phases = [dims.minimum(size, stride) for size, stride in zip(sizes, strides)]
    filters = views.reshape(filters, (groups, outputs // groups, inputs, *_alternating(taps, phases)))
    filters = views.transpose(filters, (0, *(4 + 2 * at for at in space), 1, 2, *(3 + 2 * at for at in space)))
    filters = views.flip(views.reshape(filters, (outputs * dims.product(phases), inputs, *taps)), range(2, x.rank))

    counts = [dims.ceil_div(start % stride + extent, stride) for start, extent, stride in zip(starts, extents, strides)]
    pads = [
        (size - 1 - start // stride, start // stride + count - length)
        for size, start, stride, count, length in zip(taps, starts, strides, counts, x.shape[2:])
    ]
    y = cropping_conv(x, filters, None, pads, None, groups)
    y = views.reshape(y, (x.shape[0], groups, *phases, outputs // groups, *counts))
    unreached = [(0, stride - count) for stride, count in zip(strides, phases)]
    y = views.pad(y, [(0, 0), (0, 0), *unreached, *[(0, 0)] * (1 + len(space))])
    channel = 2 + len(space)
    y = views.transpose(y, (0, 1, channel, *_alternating([channel + 1 + at for at in space], [2 + at for at in space])))
    y = views.reshape(y, (x.shape[0], outputs, *(count * stride for count, stride in zip(counts, strides))))
    return views.slice(y, (0, 0, *(start % stride for start, stride in zip(starts, strides))), (*y.shape[:2], *extents))


def _alternating(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [item for pair in zip(first, second) for item in pair]


class _Phase(NamedTuple):
    """On one axis, the taps that reach one phase."""

    first: int
    size: Dim
    step: int
    dilation: int  # between the inputs that successive taps read
    before: Dim


def _phases(size: Dim, stride: int, start: int, dilation: int) -> list[_Phase]:
    common = math.gcd(stride, dilation)
    step = stride // common
    phases = [_Phase(0, 0, step, 1, 0)] * stride
    for first in range(step):
        shift, remainder = divmod(first * dilation - start, stride)
        count = dims.maximum(dims.ceil_div(size - first, step), 0)
        phases[remainder] = _Phase(first, count, step, dilation // common, shift + (count - 1) * (dilation // common))
    return phases


def _phase_by_phase(
    x: Value,
    filters: Value,
    strides: Sequence[int],
    starts: Shape,
    extents: Shape,
    dilations: Sequence[int],
    groups: int,
) -> Value:
    # Which taps make a phase depends on the start. Where that is variable, it is cropped afterwards.
    fixed = [start if isinstance(start, int) else 0 for start in starts]
    skipped = [start - known for start, known in zip(starts, fixed)]
    lengths = [dims.ceil_div(extent + more, stride) for extent, more, stride in zip(extents, skipped, strides)]
    phases = [_phases(*axis) for axis in zip(filters.shape[2:], strides, fixed, dilations, strict=True)]
    shape = (x.shape[0], filters.shape[0], *lengths)

    def interleaved(chosen: tuple[_Phase, ...]) -> Value:
        at = len(chosen)
        if at < len(phases):
            parts = [interleaved((*chosen, phase)) for phase in phases[at]]
            return parts[0] if len(parts) == 1 else views.merge_axes(views.stack(parts, at + 3), at + 2)
        if any(phase.size == 0 for phase in chosen):
            return full(shape, 0, x.dtype)
        taps, pads = filters, []
        for axis, (phase, length) in enumerate(zip(chosen, lengths), 2):
            taps = views.narrow(taps, axis, phase.first + (phase.size - 1) * phase.step, phase.size, -phase.step)
            pads.append((phase.before, length + (phase.size - 1) * phase.dilation - phase.before - x.shape[axis]))
        return views.relabel(cropping_conv(x, taps, None, pads, [phase.dilation for phase in chosen], groups), shape)

    y = interleaved(())
    crops = [(-more, more + extent - whole) for more, extent, whole in zip(skipped, extents, y.shape[2:])]
    return views.relabel(views.pad(y, [(0, 0), (0, 0), *crops]), (*shape[:2], *extents))


def cropping_conv(
    x: Value, weight: Value, strides: Any, pads: Sequence[tuple[Dim, Dim]], dilations: Any, groups: int
) -> Value:
    """A convolution whose pads may be negative."""
    crops = [[dims.minimum(amount, 0) for amount in pair] for pair in ((0, 0), (0, 0), *pads)]
    margins = [[dims.maximum(amount, 0) for amount in pair] for pair in pads]
    if strides is None and not all(dims.proves(length + sum(pair)) for length, pair in zip(x.shape, crops)):
        # One side's crop may reach into the other side's margin, so it is taken from the result.
        return views.pad(conv(x, weight, None, margins, dilations, groups), crops)
    return conv(views.pad(x, crops), weight, strides, margins, dilations, groups)
