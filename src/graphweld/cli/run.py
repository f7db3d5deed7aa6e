"""`graphweld run`."""

from __future__ import annotations

import math
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Option

from graphweld.cli.options import Destination, Machine, Source
from graphweld.errors import InputError

if TYPE_CHECKING:
    from graphweld.explain.checking import Difference, Verdict

_LISTED = 4  # near ties in the text; --json gives them all

RESULTS_DIFFER = 1


def run(
    source: Source,
    machine: Machine,
    destination: Destination,
    check: Annotated[bool, Option("--check", help="Also compare with the interpreter.")] = False,
) -> int:
    """Compile a model, run it once and summarise its outputs. -o FILE.npz saves them."""
    from graphweld.cli import arrays
    from graphweld.cli.job import Job
    from graphweld.explain import checking

    job = Job(source, machine, destination)
    inputs = job.complete()
    graph = job.graph
    if destination.file and destination.file.suffix.lower() == ".npy" and len(graph.output_names + graph.written) != 1:
        problem = f"a .npy file holds one array, and the model gives {[*graph.output_names, *graph.written]}"
        raise InputError(problem, remedy="Give -o a .npz file, or choose one with --output NAME.")
    model = job.build()
    started = time.perf_counter()
    results = checking.run_on_copies(graph, model, inputs)
    job.report["seconds"]["first_call"] = time.perf_counter() - started

    outputs = dict(zip(graph.output_names, results))
    written = dict(zip(graph.written, results[len(outputs) :]))
    job.report["outputs"] = [arrays.summarise(*item) for item in outputs.items()]
    job.report["written"] = [arrays.summarise(*item) for item in written.items()]
    text = arrays.summary_table(job.report["outputs"], job.report["written"])
    if destination.file:
        arrays.save(destination.file, outputs | {f"&{n}" if n in outputs else n: a for n, a in written.items()})

    verdict = checking.check(graph, inputs, results, job.compile, machine.precision.value) if check else None
    job.report["check"] = verdict and {
        "ok": verdict.ok,
        "results": [asdict(difference) | {"ok": difference.ok} for difference in verdict.differences],
        "near_ties": [origin._asdict() for origin in verdict.near_ties],
        "unfolded": verdict.unfolded,
    }
    for warning in verdict.warnings if verdict else ():
        job.warn(warning)
    job.finish(f"{text}\n{_conclusion(verdict)}" if verdict else text, to_file=False)
    return RESULTS_DIFFER if verdict and not verdict.ok else 0


def _conclusion(verdict: Verdict) -> str:
    if not verdict.ok:
        lines = (f"  {_complaint(difference)}" for difference in verdict.differences if not difference.ok)
        return "\n".join(["check: the results differ from the interpreter's", *lines])
    errors = [difference.error for difference in verdict.differences if difference.error is not None]
    if not errors:
        return "check: there was nothing to compare"
    text = f"check: agrees with the interpreter, within {max(errors):.1e} of each result's largest value"
    if excused := sum(difference.by_float64 for difference in verdict.differences):
        text += f"\n  allowing for rounding in {excused} result(s), about as near to float64 as the interpreter's"
    if verdict.unfolded:
        text += "\n  folding alone gave some results, so generated code was also checked with their constants as inputs"
    text += "".join(f"\n  allowing for a near tie at {origin}" for origin in verdict.near_ties[:_LISTED])
    return text + f"\n  and for {len(verdict.near_ties) - _LISTED} more" * (len(verdict.near_ties) > _LISTED)


def _complaint(difference: Difference) -> str:
    if difference.error == math.inf:
        return f"{difference.name!r} differs in its shape, or where it must be exact: an integer, zeros, NaN, infinity"
    return f"{difference.name!r} is off by {difference.error:.1e} of its largest value (limit {difference.tolerance:g})"
