"""What every back end does with a scheduled plan: print it, count its arithmetic, and lay out its weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from graphweld import system
from graphweld.backends.interface import Progress
from graphweld.constants import is_view
from graphweld.fusion.buffers import Buffer
from graphweld.fusion.steps import Branch, Define, FusedGraph, Launch, Loop, Step, buffers_of, walk
from graphweld.ir import Array, Dim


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


def weight_offsets(plan: FusedGraph) -> dict[Buffer, int]:
    """Weights lie in the order of their use, so that prefetching runs on from one kernel's into the next's."""
    offsets, end = {}, 0
    used = (buffer for step in walk(plan.steps) for buffer in buffers_of(step))
    for buffer in dict.fromkeys(buffer for buffer in used if buffer.constant is not None):
        offsets[buffer], end = end, end + system.aligned(_nbytes(buffer))
    return offsets


def _nbytes(weight: Buffer) -> int:
    assert isinstance(weight.nbytes, int)
    return weight.nbytes


def copy_weight(buffer: Buffer, target: Array) -> None:
    assert buffer.constant is not None
    target.reshape(buffer.constant.shape)[...] = buffer.constant


def gathered_weights(
    offsets: Mapping[Buffer, int], progress: Progress, fill: Callable[[Buffer, Array], None] = copy_weight
) -> Array:
    """All the weights as one array of bytes. `fill` writes one into a flat array of zeros."""
    memory = system.allocate(max((offset + _nbytes(buffer) for buffer, offset in offsets.items()), default=0))
    for done, (buffer, offset) in enumerate(offsets.items()):
        progress("packing", done, len(offsets))
        fill(buffer, memory[offset : offset + _nbytes(buffer)].view(buffer.dtype))
    return memory
