"""What every back end does with a scheduled plan: print it, and count its arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from graphweld.constants import is_view
from graphweld.fusion.steps import Branch, Define, FusedGraph, Launch, Loop, Step, walk
from graphweld.ir import Dim


def format_plan(plan: FusedGraph, describe: Callable[[Launch], str]) -> str:
    numbers = {id(step): at for at, step in enumerate(s for s in walk(plan.steps) if isinstance(s, Launch))}
    steps = [*plan.requirements, *plan.steps]
    return "\n".join(_lines(steps, lambda launch: f"{numbers[id(launch)]}: {describe(launch)}", "")) + "\n"


def _lines(steps: Sequence[Step], label: Callable[[Launch], str], margin: str) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Launch):
            yield f"{margin}kernel {label(step)}"
            for node in step.nodes:
                if node.inputs and not is_view(node):
                    yield f"{margin}    {node.op}: {node.outputs[0].type}" + f"  # {node.origin}" * any(node.origin)
        elif isinstance(step, Branch):
            for head, body in (("if:", step.then), ("else:", step.otherwise)):
                yield margin + head
                yield from _lines(body, label, margin + "    ")
        elif isinstance(step, Loop):
            yield margin + ("while a flag holds:" if step.flag else f"{step.limit} times:")
            yield from _lines(step.body, label, margin + "    ")
        else:
            yield margin + (f"define {step.symbol}" if isinstance(step, Define) else f"unless {step.fault.problem}")


def arithmetic(steps: Sequence[Step], count: Callable[[Any], Dim]) -> Dim:
    """Operations. A branch counts as both arms, and a `while` as one step."""
    total: Dim = 0
    for step in steps:
        if isinstance(step, Launch):
            total += count(step.kernel)
        elif isinstance(step, Branch):
            total += arithmetic(step.then, count) + arithmetic(step.otherwise, count)
        elif isinstance(step, Loop):
            total += arithmetic(step.body, count) * (1 if step.flag or step.limit is None else step.limit)
    return total
