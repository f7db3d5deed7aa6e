"""`graphweld profile`."""

from __future__ import annotations

import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from graphweld import terminal
from graphweld.cli.bench import format_bytes
from graphweld.cli.options import Destination, Machine, Source
from graphweld.errors import Origin
from graphweld.explain.timing import format_seconds

if TYPE_CHECKING:
    from graphweld.backends.interface import Peak
    from graphweld.explain.profiling import KernelTime

_OPERATIONS_WIDTH, _NAME_WIDTH, _LEAST_LOOPS_WIDTH = 26, 30, 16  # characters
_PIPED_WIDTH = 160


def profile(
    source: Source,
    machine: Machine,
    destination: Destination,
    seconds: Annotated[float, Option(min=0, max=86400, metavar="S", help="How long to measure.")] = 1.0,
    top: Annotated[int, Option(min=0, metavar="N", help="How many kernels the table lists; 0 is all.")] = 25,
) -> int:
    """Time each kernel of a model. -o FILE.html writes a page, and any other -o FILE a Chrome trace."""
    from graphweld.atomic import replacing
    from graphweld.backends.interface import runnable_backend
    from graphweld.cli.job import Job
    from graphweld.compiler.pipeline import to_program
    from graphweld.explain.profiling import time_kernels

    job = Job(source, machine, destination)
    inputs, backend = job.complete(), runnable_backend(machine.target)
    limits = backend.peak(machine.threads)  # and again afterwards, in case the machine is busy now
    with terminal.progress_bar() as progress:
        program = to_program(job.graph, machine.precision.value, backend, progress)
        times = time_kernels(program, backend, inputs, machine.threads, seconds)
    limits = limits.better(backend.peak(times.threads))
    kernels = [_facts(at, kernel, limits) for at, kernel in enumerate(times.kernels)]
    job.report |= {"threads": times.threads, "kernel_seconds": times.seconds, "arena_bytes": times.arena_bytes}
    job.report |= {"peak": vars(limits), "kernels": kernels}

    if destination.file and destination.file.suffix.lower() in (".html", ".htm"):
        from graphweld.explain.page import write_profile_page

        write_profile_page(destination.file, program, f"Profile of {Path(source.model).name}", times, limits)
    elif destination.file:
        with replacing(destination.file) as file:
            file.write(terminal.to_json(times.chrome_trace()).encode())

    slowest = sorted(kernels, key=lambda kernel: -kernel["seconds"])[: top or None]
    table = _table(slowest, times.seconds, limits)
    job.finish(
        f"{table}\n\n{len(kernels)} kernels ({len(slowest)} listed) take {format_seconds(times.seconds)} "
        f"on {times.threads} thread(s), in an arena of {format_bytes(times.arena_bytes)}.\n"
        f"This machine does {limits.gflops:.0f} GFLOP/s, {limits.bfloat16_gflops:.0f} in bfloat16, "
        f"and {limits.integer_gops:.0f} GOP/s in integers. "
        f"It reads {limits.cache_gbps:.0f} GB/s from its cache and {limits.memory_gbps:.0f} GB/s from memory."
        + "".join(f"\n{remark}" for remark in _remarks(slowest, limits)),
        to_file=False,
    )
    return 0


def _facts(number: int, kernel: KernelTime, limits: Peak) -> dict[str, Any]:
    from graphweld.explain.profiling import sources

    per_nanosecond = 1e-9 / kernel.seconds if kernel.seconds else 0.0
    return {
        "number": number,
        "loops": kernel.description,
        "launches": kernel.launches,
        "seconds": kernel.seconds,
        "flops": kernel.flops,
        "integer_ops": kernel.integer_ops,
        "bfloat16_ops": kernel.bfloat16_ops,
        "bytes": kernel.bytes,
        "share_of_peak": limits.seconds(kernel.flops, kernel.integer_ops, kernel.bfloat16_ops) * 1e9 * per_nanosecond,
        "gflops": kernel.flops * per_nanosecond,
        "gbps": kernel.bytes * per_nanosecond,
        "operations": [origin._asdict() for origin in sources(kernel.launch)],
    }


def _table(kernels: list[dict[str, Any]], total: float, limits: Peak) -> str:
    """The loops come last, in whatever room the terminal has left."""
    head = ["kernel", "time", "share", "GFLOP/s", "of peak", "GB/s", "of memory", "operations", "first of them"]
    rows = [head, *(_row(kernel, total, limits) for kernel in kernels)]
    used = max(map(len, terminal.table(rows).split("\n"))) + 2
    if (room := shutil.get_terminal_size((_PIPED_WIDTH, 0)).columns - used) >= _LEAST_LOOPS_WIDTH:
        loops = ["loops", *(_clipped(kernel["loops"], room) for kernel in kernels)]
        rows = [[*row, cell] for row, cell in zip(rows, loops)]
    return terminal.table(rows)


def _remarks(kernels: list[dict[str, Any]], limits: Peak) -> Iterator[str]:
    if any("Winograd" in kernel["loops"] and kernel["gflops"] > limits.gflops for kernel in kernels):
        yield "Winograd's method counts as the direct convolution that it replaces, so it can exceed the peak."
    if any(kernel["gbps"] > limits.memory_gbps for kernel in kernels):
        yield "A kernel that is faster than memory found its data in a cache."


def _clipped(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def _row(kernel: dict[str, Any], total: float, limits: Peak) -> list[str]:
    from graphweld.explain.profiling import short_name

    origins = [Origin(**origin) for origin in kernel["operations"]] or [Origin()]
    counts = Counter(origin.operation or "" for origin in origins)
    operations = ", ".join(name if count == 1 else f"{count} {name}" for name, count in counts.items())
    line = f"line {origins[0].line}: " if origins[0].line else ""
    return [
        str(kernel["number"]),
        format_seconds(kernel["seconds"]),
        f"{kernel['seconds'] / (total or 1):.1%}",
        f"{kernel['gflops']:.1f}",
        f"{kernel['share_of_peak']:.0%}",
        f"{kernel['gbps']:.1f}",
        f"{kernel['gbps'] / limits.memory_gbps:.0%}",
        _clipped(operations, _OPERATIONS_WIDTH),
        (line + short_name(origins[0], _NAME_WIDTH - len(line))).removesuffix(": "),
    ]
