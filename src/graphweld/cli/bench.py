"""`graphweld bench`."""

from __future__ import annotations

import functools
import statistics
from typing import Annotated

from typer import Option

from graphweld import terminal
from graphweld.cli.options import Destination, Machine, Source
from graphweld.errors import RunError
from graphweld.explain.timing import format_seconds, time_calls


def bench(
    source: Source,
    machine: Machine,
    destination: Destination,
    seconds: Annotated[float, Option(min=0, max=86400, metavar="S", help="How long to measure.")] = 1.0,
) -> int:
    """Compile a model and time its calls from Python."""
    from graphweld.backends.interface import find_backend
    from graphweld.cli.job import Job
    from graphweld.ir.arguments import match_arguments

    job = Job(source, machine, destination)
    has_state, inputs = bool(job.graph.state), job.complete()
    model = job.build()
    call = functools.partial(model, *inputs.values())

    def call_or_start_again() -> None:
        try:
            call()
        except RunError:  # a cache is full
            for name in job.given.keys() & job.graph.written:
                inputs[name][...] = job.given[name]
            call()

    samples = time_calls(call_or_start_again if has_state else call, seconds)
    median, (low, *_, high) = statistics.median(samples), statistics.quantiles(samples, n=10, method="inclusive")
    _, sizes = match_arguments(model.inputs, (), [inputs])
    stats, peak = model.stats.at(sizes), find_backend(machine.target).peak(model.threads)
    gflops = stats.flops / median / 1e9
    narrow = stats.integer_ops, stats.bfloat16_ops
    most = stats.flops / peak.seconds(stats.flops, *narrow) / 1e9 if any(narrow) else peak.gflops
    job.report["call_seconds"] = {"median": median, "min": min(samples), "p10": low, "p90": high}
    job.report |= {"samples": len(samples), "gflops": gflops, "peak_gflops": most}

    took = job.report["seconds"]
    memory = {"arena": stats.arena_bytes, "weights": stats.weight_bytes, "code": stats.code_bytes}
    rows = [
        ["call", f"{format_seconds(median)} (80% of samples from {format_seconds(low)} to {format_seconds(high)})"],
        ["arithmetic", f"{gflops:.1f} GFLOP/s, {gflops / most:.0%} of the measured peak"],
        ["threads", str(model.threads)],
        ["kernels", str(stats.kernels)],
        ["memory", ", ".join(f"{what} {format_bytes(size)}" for what, size in memory.items())],
        ["start", f"load {format_seconds(took['load'])}, compile {format_seconds(took['compile'])}"],
    ]
    job.finish(terminal.table(rows))
    return 0


def format_bytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"
