"""`graphweld diff`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from graphweld import terminal
from graphweld.cli.options import Destination, Machine, Other, Peer, Precision, Source
from graphweld.cli.precision import check_tolerance, describe_hazard, error_text, hazard_text
from graphweld.cli.run import RESULTS_DIFFER
from graphweld.errors import InputError, Origin

if TYPE_CHECKING:
    from graphweld.explain.diffing import Diff

_LISTED = 4  # operations and hints in the text; --json gives them all
_SAMPLED = 8  # steps in the table of drift


@dataclass(frozen=True)
class Recurrence:
    """How to run a model for many steps."""

    state: Annotated[
        list[str] | None, Option(metavar="INPUT=OUTPUT", help="Feed an output of A back as this input. Repeatable.")
    ] = None
    steps: Annotated[int | None, Option(min=1, metavar="N", help="How many steps to run.")] = None
    sequence: Annotated[Path | None, Option(metavar="FILE", help="Inputs with a first axis of steps.")] = None


def diff(
    source: Source,
    other: Other,
    recurrence: Recurrence,
    destination: Destination,
    tolerance: Annotated[
        float | None, Option(metavar="X", help="The error allowed: 1e-4, or 1e-2 if a model has 16-bit floats.")
    ] = None,
    precision: Annotated[Precision, Option(help="strict rounds after every 16-bit operation.")] = Precision.default,
    threads: Annotated[int | None, Option(min=1, metavar="N", help="Threads for --against to use.")] = None,
) -> int:
    """Run two models on the same inputs, and name the first operation that diverges. -o FILE.html draws it."""
    from graphweld.cli import comparing
    from graphweld.cli.job import Job
    from graphweld.explain import diffing, frameworks
    from graphweld.formats import hub

    check_tolerance(tolerance)
    _refuse_if_unusable(source, other, destination)
    state = comparing.parse_pairs("--state", recurrence.state, "h_in=h_out")
    sequence, steps = comparing.read_sequence(recurrence.sequence, recurrence.steps)
    job = Job(source, Machine(), destination, given={name: rows[0, ...] for name, rows in sequence.items()})
    if other.b is not None:
        shown, names = comparing.load_other(job, other.b, other)
        feed = comparing.make_feed(job, state, sequence, steps, comparing.fixed_sizes(job.graph, shown, names))
        result = diffing.diff(job.graph, shown, names, feed, tolerance, precision.value)
    else:
        file = hub.fetch(source.model) if source.model.startswith(hub.SCHEME) else Path(source.model)
        peer = frameworks.open_framework(str(other.against), file, job.graph, trust=source.trust, threads=threads)
        feed, shown = comparing.make_feed(job, state, sequence, steps, {}), job.graph
        result = frameworks.diff_against(job.graph, peer, feed, tolerance, precision.value)
    for warning in result.warnings:
        job.warn(warning)
    job.report |= {"other": other.b or other.against} | _fields(result)
    is_page = destination.file is not None and destination.file.suffix == ".html"
    if destination.file and is_page:
        from graphweld.explain.page import write_page

        write_page(destination.file, shown, f"{source.model} against {job.report['other']}", result.errors)
    job.finish(_text(result, other.against), to_file=not is_page)
    return 0 if result.ok else RESULTS_DIFFER


def _refuse_if_unusable(source: Source, other: Other, destination: Destination) -> None:
    if (other.b is None) == (other.against is None):
        remedy = "Write graphweld diff A B, or graphweld diff A --against onnxruntime."
        raise InputError("diff needs either a second model or --against", remedy=remedy)
    if other.b is not None:
        destination.refuse_if_unusable(replace(source, model=other.b, weights=other.weights_b))
        return
    changes = {
        "--weights": source.weights,
        "--output": source.output,
        "--function": source.function,
        "--map": other.map,
    }
    changes |= {"--weights-b": other.weights_b, "--shape-b": other.shape_b, "--function-b": other.function_b}
    if option := next((option for option, value in changes.items() if value), None):
        remedy = "Leave it out. Give the values of inputs with --inputs."
        raise InputError(f"{other.against} runs the file as it is, so {option} cannot apply", remedy=remedy)


def _fields(result: Diff) -> dict[str, Any]:
    found, errors = result.divergence, result.drift[result.step]
    return {
        "ok": result.ok,
        "tolerance": result.tolerance,
        "cause": result.cause,
        "results": [{"name": name, "error": error, "ok": error <= result.tolerance} for name, error in errors.items()],
        "divergence": found
        and {
            "a": [origin._asdict() for origin in found.a],
            "b": [origin._asdict() for origin in found.b],
            "error": found.error,
            "hints": found.hints,
            "near_tie": found.is_near_tie,
        },
        "hazard": result.hazard and describe_hazard(result.hazard),
        "lined_up": result.lined_up,
        "operations": result.operations,
        "step": result.step,
        "drift": [max(errors.values(), default=0.0) for errors in result.drift],
    }


def _text(result: Diff, against: Peer | None) -> str:
    count, names = len(result.drift), list(result.drift[0])
    if count == 1:
        rows = [["output", "error"], *([name, error_text(error)] for name, error in result.drift[0].items())]
    else:
        steps = sorted({result.step, *(at * (count - 1) // _SAMPLED for at in range(_SAMPLED + 1))})
        rows = [["step", *names], *([str(step), *map(error_text, result.drift[step].values())] for step in steps)]
    verdict = f"the results {'agree within' if result.ok else 'differ by more than'} {result.tolerance:g}"
    verdict += f" from step {result.step}" if count > 1 and not result.ok else ""
    lines = [f"{result.lined_up} of {result.operations} operations give a tensor that both have", verdict]
    if result.cause in ("rounding", "quantization"):
        lines.append(f"the cause is {result.cause.replace('z', 's')}: without it, both compute the same")
    elif result.cause == "fault":
        lines.append(
            f"{'but there is' if result.ok else 'the cause is'} a fault: rounding cannot explain the difference"
        )
    if result.hazard:
        lines.append(f"first {hazard_text(result.hazard)}")
    if found := result.divergence:
        lines.append(f"{'near tie' if found.is_near_tie else 'first divergence'} (error {error_text(found.error)}):")
        lines += [f"  {_span(found.a)}"] if against else [f"  A: {_span(found.a)}", f"  B: {_span(found.b)}"]
        lines += [f"  {hint}" for hint in found.hints[:_LISTED]]
    return "\n".join([terminal.table(rows), *map(terminal.printable, lines)])


def _span(places: Sequence[Origin]) -> str:
    more = f" and {len(places) - _LISTED} more" if len(places) > _LISTED else ""
    return ", ".join(map(str, places[:_LISTED])) + more if places else "has no such operation"
