"""The launches for an operation that has a kernel of its own."""

from __future__ import annotations

import dataclasses

from graphweld import ops
from graphweld.fusion.buffers import Address, Buffer
from graphweld.fusion.steps import Launch, Opaque
from graphweld.ir import dims
from graphweld.ir.types import I64

RUN = 512  # elements, which one program sorts
_MERGED = 4  # runs at a time
_LONGEST_PLANNED = 1 << 20  # elements, for a variable length. The last merge takes all the runs that are left


def sorting_launches(launch: Launch) -> list[Launch]:
    """A `top_k` sorts runs, and then merges the best of a few at a time until there is only one."""
    kernel: Opaque = launch.kernel
    if kernel.op is not ops.top_k:
        return [launch]
    (x,), (source, *results) = kernel.types, launch.operands
    length, runs = x.shape[-1], [RUN]
    while not dims.proves(runs[-1] - length) and (isinstance(length, int) or runs[-1] < _LONGEST_PLANNED):
        runs.append(runs[-1] * _MERGED)
    launches, operands = [], [source]
    for before, after in zip([None, *runs], [*runs[:-1], None]):
        merged = [Address(Buffer(dtype, x.size)) for dtype in (x.dtype, I64)] if after else results
        stage = dataclasses.replace(kernel, attrs=(*kernel.attrs, ("before", before), ("after", after)))
        launches.append(Launch(stage, [*operands, *merged], launch.nodes))
        operands = list(merged)
    return launches
