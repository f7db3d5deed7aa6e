"""Time per kernel, with fusion left on."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from graphweld import loops as k
from graphweld.backends.cpu.host import nanoseconds
from graphweld.backends.cpu.targets import find_target
from graphweld.ir import Array, Graph, dims
from graphweld.ir.arguments import match_arguments
from graphweld.ir.types import I64
from graphweld.runtime.compilation import Compilation
from graphweld.runtime.model import Model
from graphweld.schedule.printer import kernel_arithmetic
from graphweld.schedule.steps import Launch


class KernelTime(NamedTuple):
    launch: Launch
    seconds: float  # in one call of the model, the median
    flops: int  # in one call of the model


def time_kernels(
    graph: Graph,
    inputs: Mapping[str, Array],
    threads: int | None = None,
    seconds: float = 1.0,
    target: str | None = None,
) -> list[KernelTime]:
    """Compiles the graph with a clock around each kernel, and runs it for about `seconds`."""
    work = Compilation(graph, "default", find_target(target))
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
    while len(samples) < 3 or time.perf_counter() < end:
        totals[...] = 0
        model(inputs)
        samples.append(totals[:, 0].copy())
    sizes = match_arguments(graph.inputs, (), [inputs])[1]

    def flops(launch: Launch) -> int:
        count = kernel_arithmetic(launch.kernel)
        return int(dims.substitute(count, {name: sizes.get(name, 0) for name in dims.symbols(count)}))  # type: ignore[arg-type]

    return [
        KernelTime(launch, float(median) / 1e9, flops(launch) * int(count))
        for launch, median, count in zip(work.launches, np.median(samples, axis=0), totals[:, 1])
    ]
