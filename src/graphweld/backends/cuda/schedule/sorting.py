"""The launches for an operation that has a kernel of its own."""

from __future__ import annotations

import dataclasses

from graphweld import ops
from graphweld.fusion.buffers import Address, Buffer
from graphweld.fusion.steps import Launch, Opaque
from graphweld.ir import dims
from graphweld.ir.types import I64

RUN = 512  # elements, which one program sorts


def sorting_launches(launch: Launch) -> list[Launch]:
    """A `top_k` sorts runs, and then merges the best of each unless there is only one."""
    kernel: Opaque = launch.kernel
    if kernel.op is not ops.top_k or dims.proves(RUN - kernel.types[0].shape[-1]):
        return [launch]
    (x,), (source, *results) = kernel.types, launch.operands
    runs = [Address(Buffer(dtype, x.size)) for dtype in (x.dtype, I64)]
    stages = ("runs", [source, *runs]), ("merge", [*runs, *results])
    return [
        Launch(dataclasses.replace(kernel, attrs=(*kernel.attrs, ("stage", stage))), operands, launch.nodes)
        for stage, operands in stages
    ]
