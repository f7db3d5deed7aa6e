"""`graphweld show`."""

from __future__ import annotations

import enum
from typing import Annotated

from typer import Option

import graphweld as gw
from graphweld.cli.options import Destination, Machine, Source


class Stage(enum.StrEnum):
    read = "read"
    optimized = "optimized"
    fused = "fused"
    loops = "loops"
    llvm = "llvm"
    asm = "asm"


def show(
    source: Source,
    machine: Machine,
    destination: Destination,
    stage: Annotated[Stage, Option(help="How far to take the model.")] = Stage.read,
) -> int:
    """Print a model as it stands after a stage of the compiler."""
    from graphweld.cli.job import Job, describe

    job = Job(source, machine, destination, all_notes=True)
    for field in ("inputs", "outputs", "missing"):
        job.report[field] = [describe(name, t.shape, t.dtype) for name, t in getattr(job.graph, field).items()]
    is_portable = stage in (Stage.read, Stage.optimized)
    if source.random or not is_portable:
        job.use_stand_ins()
    if is_portable:
        text = str(gw.optimize(job.graph) if stage is Stage.optimized else job.graph)
    else:
        from graphweld.compiler import pipeline

        text = pipeline.show(job.graph, stage.value, machine.precision.value, machine.target)
    job.report |= {"stage": stage.value, "text": text}
    job.finish(text.rstrip("\n"))
    return 0
