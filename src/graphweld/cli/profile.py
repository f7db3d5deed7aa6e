"""`graphweld profile`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from graphweld.cli import terminal
from graphweld.cli.bench import format_bytes
from graphweld.cli.options import Destination, Machine, Source
from graphweld.explain.timing import format_seconds

if TYPE_CHECKING:
    from graphweld.explain.profiling import KernelTime
    from graphweld.runtime.peak import Peak

_WIDEST_CELL = 56


def profile(
    source: Source,
    machine: Machine,
    destination: Destination,
    seconds: Annotated[float, Option(min=0, max=86400, metavar="S", help="How long to measure.")] = 1.0,
    top: Annotated[int, Option(min=0, metavar="N", help="How many kernels the table lists; 0 is all.")] = 25,
) -> int:
    """Time each kernel of a model. -o FILE.html writes a page, and any other -o FILE a Chrome trace."""
    from graphweld.atomic import replacing
    from graphweld.backends.cpu.targets import runnable_target
    from graphweld.cli.job import Job
    from graphweld.explain.profiling import time_kernels
    from graphweld.runtime import peak
    from graphweld.runtime.compilation import Compilation

    job = Job(source, machine, destination)
    inputs = job.complete()
    with terminal.progress() as progress:
        work = Compilation(job.graph, machine.precision.value, runnable_target(machine.target), progress)
        times = time_kernels(work, inputs, machine.threads, seconds)
    limits = peak.measure(times.threads)
    kernels = [_facts(at, kernel) for at, kernel in enumerate(times.kernels)]
    job.report |= {"threads": times.threads, "kernel_seconds": times.seconds, "arena_bytes": times.arena_bytes}
    job.report |= {"peak": {name: getattr(limits, name) for name in ("gflops", "cache_gbps", "memory_gbps")}}
    job.report["kernels"] = kernels

    if destination.file and destination.file.suffix.lower() in (".html", ".htm"):
        from graphweld.explain.page import write_profile_page

        write_profile_page(destination.file, work, f"Profile of {Path(source.model).name}", times, limits)
    elif destination.file:
        with replacing(destination.file) as file:
            file.write(terminal.to_json(times.chrome_trace()).encode())

    slowest = sorted(kernels, key=lambda kernel: -kernel["seconds"])[: top or None]
    head = ["kernel", "time", "share", "GFLOP/s", "of peak", "GB/s", "of memory", "loops", "operations"]
    table = terminal.table([head, *(_row(kernel, times.seconds, limits) for kernel in slowest)])
    job.finish(
        f"{table}\n\n{len(kernels)} kernels ({len(slowest)} listed) take {format_seconds(times.seconds)} "
        f"on {times.threads} thread(s), in an arena of {format_bytes(times.arena_bytes)}.\n"
        f"This machine does {limits.gflops:.0f} GFLOP/s, and reads {limits.cache_gbps:.0f} GB/s from its cache "
        f"and {limits.memory_gbps:.0f} GB/s from memory.",
        to_file=False,
    )
    return 0


def _facts(number: int, kernel: KernelTime) -> dict[str, Any]:
    from graphweld.explain.profiling import sources
    from graphweld.schedule.printer import describe

    per_nanosecond = 1e-9 / kernel.seconds if kernel.seconds else 0.0
    return {
        "number": number,
        "loops": describe(kernel.launch.kernel),
        "launches": kernel.launches,
        "seconds": kernel.seconds,
        "flops": kernel.flops,
        "bytes": kernel.bytes,
        "gflops": kernel.flops * per_nanosecond,
        "gbps": kernel.bytes * per_nanosecond,
        "operations": [origin._asdict() for origin in sources(kernel.launch)],
    }


def _row(kernel: dict[str, Any], total: float, limits: Peak) -> list[str]:
    names = [f"{x['name']}={x['operation']}" if x["name"] else x["operation"] for x in kernel["operations"]]
    texts = kernel["loops"], ", ".join(names)
    return [
        str(kernel["number"]),
        format_seconds(kernel["seconds"]),
        f"{kernel['seconds'] / (total or 1):.1%}",
        f"{kernel['gflops']:.1f}",
        f"{kernel['gflops'] / limits.gflops:.0%}",
        f"{kernel['gbps']:.1f}",
        f"{kernel['gbps'] / limits.memory_gbps:.0%}",
        *(text if len(text) <= _WIDEST_CELL else f"{text[: _WIDEST_CELL - 3]}..." for text in texts),
    ]
