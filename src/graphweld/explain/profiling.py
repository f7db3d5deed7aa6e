"""Time per kernel, with fusion left on."""

from __future__ import annotations

import itertools
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphweld.backends.interface import Backend, Program
from graphweld.compiler.driver import CompiledGraph
from graphweld.constants import is_view
from graphweld.errors import Origin
from graphweld.fusion.steps import Launch
from graphweld.ir import Array, Node
from graphweld.ir.arguments import match_arguments
from graphweld.ir.types import I64
from graphweld.runtime.model import Model

_LEAST_CALLS = 3


@dataclass(frozen=True)
class KernelTime:
    """The figures are for one call of the model, in which the kernel is launched `launches` times."""

    launch: Launch
    description: str
    launches: int
    seconds: float  # the median
    flops: int
    integer_ops: int  # among `flops`
    bfloat16_ops: int  # likewise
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
            {"name": kernel.description, "ph": "X", "pid": 0, "tid": 0, "ts": start * 1e6}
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


def time_kernels(
    program: Program, backend: Backend, inputs: Mapping[str, Array], threads: int | None, seconds: float
) -> Profile:
    """Compiles a program with a clock around each kernel, and runs it for about `seconds`."""
    totals = np.zeros((len(program.launches), 2), I64)  # nanoseconds, launches
    executable = program.executable(timings=totals)
    model, samples = Model(CompiledGraph(executable, backend), threads), list[Array]()
    end = time.perf_counter() + seconds
    while len(samples) < _LEAST_CALLS or time.perf_counter() < end:
        totals[...] = 0
        model({name: array.copy() if name in executable.written else array for name, array in inputs.items()})
        samples.append(totals[:, 0].copy())
    sizes = match_arguments(model.inputs, (), [inputs])[1]
    kernels = []
    for launch, median, count in zip(program.launches, np.median(samples, axis=0).tolist(), totals[:, 1].tolist()):
        costs = (count * cost for cost in program.cost(launch, sizes))  # a size that depends on the data counts as 0
        kernels.append(KernelTime(launch, program.describe(launch), count, median / 1e9, *costs))
    return Profile(kernels, model.threads, model.stats.at(sizes).arena_bytes)
