"""Time per kernel, with fusion left on."""

from __future__ import annotations

import functools
import itertools
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.host import nanoseconds
from graphweld.backends.cpu.schedule.printer import describe, kernel_arithmetic
from graphweld.compiler.compilation import Compilation
from graphweld.errors import Origin
from graphweld.explain.traffic import traffic
from graphweld.fusion.kinds import is_view
from graphweld.fusion.steps import Launch
from graphweld.ir import Array, Node, dims
from graphweld.ir.arguments import match_arguments
from graphweld.ir.types import I64
from graphweld.runtime.model import Model

_LEAST_CALLS = 3


@dataclass(frozen=True)
class KernelTime:
    """The figures are for one call of the model, in which the kernel is launched `launches` times."""

    launch: Launch
    launches: int
    seconds: float  # the median
    flops: int
    bytes: int


@dataclass(frozen=True)
class Profile:
    kernels: list[KernelTime]
    threads: int
    arena_bytes: int

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def chrome_trace(self) -> dict[str, Any]:
        """The kernels end to end, each at its median time."""
        starts = itertools.accumulate((kernel.seconds for kernel in self.kernels), initial=0.0)
        events = [
            {"name": describe(kernel.launch.kernel), "ph": "X", "pid": 0, "tid": 0, "ts": start * 1e6}
            | {"dur": kernel.seconds * 1e6, "args": {"operations": [str(x) for x in sources(kernel.launch)]}}
            for kernel, start in zip(self.kernels, starts)
        ]
        return {"traceEvents": events, "displayTimeUnit": "ns"}


def sources(launch: Launch) -> dict[Origin, Node]:
    """The source's operations in a kernel, each with the last node that it became. Views count only if alone."""
    nodes = [node for node in launch.nodes if node.inputs] or launch.nodes
    working = [node for node in nodes if not is_view(node)] or nodes
    return {node.origin._replace(operation=node.origin.operation or node.op.name): node for node in working}


def short_name(origin: Origin, width: int) -> str:
    """The end of a name, which is where it differs from its neighbours, less the operation that exporters append."""
    name = re.sub(rf"(?<=.)/{re.escape(origin.operation or '')}(_\d+)?_output_\d+$", "", origin.name or "")
    return name if len(name) <= width else f"...{name[3 - width :]}"


def time_kernels(work: Compilation, inputs: Mapping[str, Array], threads: int | None, seconds: float) -> Profile:
    """Finishes a compilation with a clock around each kernel, and runs it for about `seconds`."""
    numbers = {id(launch): at for at, launch in enumerate(work.launches)}
    totals = np.zeros((len(numbers), 2), I64)  # nanoseconds, launches

    @contextmanager
    def timed(launch: Launch, frame: k.Pointer) -> Iterator[None]:
        start = nanoseconds(time.CLOCK_MONOTONIC)
        yield
        word = k.stack(I64, 1)  # this code is never saved, so it may know an address
        word[0] = totals[numbers[id(launch)]].ctypes.data
        total = k.Pointer(word.view(k.ADDRESS)[0], I64)
        total[0] += nanoseconds(time.CLOCK_MONOTONIC) - start
        total[1] += 1

    work.driver.around_launch = timed
    model, samples = Model(work.executable(), threads), list[Array]()
    end = time.perf_counter() + seconds
    while len(samples) < _LEAST_CALLS or time.perf_counter() < end:
        totals[...] = 0
        model({name: array.copy() if name in work.graph.written else array for name, array in inputs.items()})
        samples.append(totals[:, 0].copy())
    sizes = match_arguments(model.inputs, (), [inputs])[1]
    value = functools.partial(dims.evaluate, values=sizes)  # a size that depends on the data counts as 0
    kernels = [
        KernelTime(x, count, median / 1e9, count * value(kernel_arithmetic(x.kernel)), count * traffic(x, value))
        for x, median, count in zip(work.launches, np.median(samples, axis=0).tolist(), totals[:, 1].tolist())
    ]
    return Profile(kernels, model.threads, model.stats.at(sizes).arena_bytes)
