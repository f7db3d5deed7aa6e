"""`graphweld precision`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from graphweld import terminal
from graphweld.cli.options import Destination, Machine, Source
from graphweld.cli.run import RESULTS_DIFFER
from graphweld.errors import InputError

if TYPE_CHECKING:
    from graphweld.explain.hazards import Hazard
    from graphweld.explain.precision import Assessment

_LISTED = 12  # names in the text; --json and -o give them all
_CAVEAT = "This models rounding to float16 after every operation, not Apple's hardware."


def precision(
    source: Source,
    destination: Destination,
    tolerance: Annotated[float, Option(metavar="X", help="The error allowed, over an output's largest value.")] = 1e-2,
    trials: Annotated[int, Option(min=0, metavar="N", help="Runs of the model to spend on shortening the list.")] = 64,
) -> int:
    """Find where float16 breaks a model. -o FILE writes the operations to keep in float32; -o FILE.html, a page."""
    from graphweld.atomic import replacing
    from graphweld.cli.job import Job
    from graphweld.explain.precision import assess, errors_by_place

    check_tolerance(tolerance)
    job = Job(source, Machine(), destination)
    inputs = job.complete()
    with terminal.progress_bar() as progress:
        result = assess(job.graph, inputs, tolerance, trials, progress)
    for warning in result.warnings:
        job.warn(warning)
    job.report |= {
        "ok": result.ok,
        "tolerance": tolerance,
        "results": [{"name": name, "error": e, "ok": e <= tolerance} for name, e in result.outputs.items()],
        "hazards": [describe_hazard(hazard) for hazard in result.hazards],
        "keep": result.keep,
        "kept_error": result.kept_error,
        "caveat": _CAVEAT,
    }
    if destination.file and destination.file.suffix == ".html":
        from graphweld.explain.page import write_page

        write_page(destination.file, job.graph, f"{source.model} in float16", errors_by_place(job.graph, inputs))
    elif destination.file and result.keep is not None:
        with replacing(destination.file) as file:
            file.write("".join(f"{line}\n" for line in ["# Operations to keep in float32", *result.keep]).encode())
    job.finish(_text(result), to_file=False)
    return 0 if result.ok else RESULTS_DIFFER


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance {tolerance} is not a size of error", remedy="Give a number such as 1e-3.")


def describe_hazard(hazard: Hazard) -> dict[str, Any]:
    return {"kind": hazard.kind, "where": hazard.where._asdict(), "error": hazard.error, "detail": hazard.detail}


def hazard_text(hazard: Hazard) -> str:
    return terminal.printable(f"{hazard.kind} at {hazard.where}: {hazard.detail}")


def error_text(error: float) -> str:
    return f"{error:.1e}" if error < math.inf else "differs where it must be exact"


def _text(result: Assessment) -> str:
    rows = [[name, error_text(error)] for name, error in result.outputs.items()]
    lines = [terminal.table([["output", "error in float16"], *rows])]
    lines.append(f"float16 is {'within' if result.ok else 'beyond'} the tolerance of {result.tolerance:g}")
    lines += [
        f"{'worst' if hazard.kind == 'rounding' else 'first'} {hazard_text(hazard)}" for hazard in result.hazards[:1]
    ]
    if result.keep is None:
        lines.append("no list is enough: the error is beyond the tolerance even in float32")
    elif result.keep:
        share = f"{len(result.keep)} of {result.operations} operations"
        lines.append(f"keeping {share} in float32 brings the error to {result.kept_error:.1e}:")
        lines += [f"  {name}" for name in result.keep[:_LISTED]]
        lines += [f"  and {len(result.keep) - _LISTED} more, which -o FILE writes"] * (len(result.keep) > _LISTED)
    return "\n".join([*lines, _CAVEAT])
