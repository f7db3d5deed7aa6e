"""The most that a GPU computes and reads, measured with the largest kernels that this back end makes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from graphweld import ops
from graphweld.backends.cuda.runtime.device import Device
from graphweld.backends.interface import Backend, Peak
from graphweld.fusion.planner import fuse
from graphweld.ir import Builder, DType, Graph, TensorType, Value
from graphweld.ir.types import BF16, F32, I8, I32, I64

_SIDE, _CACHE_BYTES, _MEMORY_BYTES = 4096, 8 << 20, 256 << 20
_TRIALS = 5


def measure(backend: Backend, device: Device, is_brief: bool) -> Peak:
    """With `is_brief`, the sizes are such as the interpreter can finish."""
    side, cache, memory = (_SIDE, _CACHE_BYTES, _MEMORY_BYTES) if not is_brief else (64, 4096, 4096)

    def nanoseconds(function: Callable[[Value], Value], type: TensorType) -> int:
        with Builder() as builder:
            graph = Graph(builder.finish([function(builder.parameter(type))]), ("x",), ("y",))
        program = backend.schedule(fuse(graph, backend.layouts), graph, "default", lambda *_: None)
        totals = np.zeros((len(program.launches), 2), I64)
        allocators = [lambda shape: (device.memory.empty(shape, graph.outputs["y"].dtype), 0)]
        run = backend.load(program.executable(totals), 1, allocators, lambda name, _, make: make())(print)
        inputs, times = device.memory.zeros([type]), []
        for _ in range(_TRIALS):
            totals[...] = 0
            run(*inputs)
            times.append(int(totals[:, 0].sum()))
        return min(times)

    def computing(dtype: DType, accumulator: DType) -> float:
        square = TensorType((side, side), dtype)
        return 2 * side**3 / nanoseconds(lambda x: ops.matmul(x, ops.swap_axes(x), accumulator), square)

    def moving(nbytes: int) -> float:
        return 2 * nbytes / nanoseconds(ops.neg, TensorType((nbytes // F32.itemsize,), F32))

    return Peak(computing(F32, F32), moving(cache), moving(memory), computing(I8, I32), computing(BF16, F32))
