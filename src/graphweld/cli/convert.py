"""`graphweld convert`."""

from __future__ import annotations

import enum
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import graphweld as gw
from graphweld import terminal
from graphweld.cli.options import Destination, Machine, Source
from graphweld.errors import InputError, Origin

if TYPE_CHECKING:
    from graphweld.ir import Array, TensorType


class Dialect(enum.StrEnum):
    torchscript = "torchscript"
    fx = "fx"
    mil = "mil"
    relay = "relay"
    onnx = "onnx"
    mlpackage = "mlpackage"


class Integers(enum.StrEnum):
    int8 = "int8"
    int4 = "int4"


def convert(
    source: Source,
    destination: Destination,
    to: Annotated[Dialect | None, Option(help="The dialect to write, unless the suffix of -o says so.")] = None,
    fused: Annotated[bool, Option("--fused", help="Write the fusion groups, in torchscript or relay.")] = False,
    fp16: Annotated[bool, Option("--fp16", help="Make weights and arithmetic float16.")] = False,
    keep_fp32: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help="What --fp16 leaves alone: names with commas between, or @FILE. Repeatable."),
    ] = None,
    quantize: Annotated[Integers | None, Option(help="Make the weights integers.")] = None,
    samples: Annotated[
        Path | None, Option(metavar="FILE", help="Typical inputs for --quantize, stacked along a first axis.")
    ] = None,
    tolerance: Annotated[
        float | None, Option(metavar="X", help="Keep layers in floats until the samples' error is within this.")
    ] = None,
) -> int:
    """Write a model in another dialect."""
    from graphweld.cli.job import Job
    from graphweld.formats.saving import dialect_of

    path = destination.file
    if to is None and path is None:
        raise InputError("convert needs a dialect", remedy="Name one with --to, or give -o a file such as model.onnx.")
    dialect = to.value if to else dialect_of(path or Path())
    _refuse_conflicts(dialect, fused, fp16, bool(keep_fp32))
    if quantize is None and (samples or tolerance is not None):
        raise InputError("--samples and --tolerance have no effect by themselves", remedy="Add --quantize int8.")
    if quantize and fp16:
        raise InputError("--quantize and --fp16 exclude each other", remedy="Choose one.")
    destination = _checked(destination, source, dialect)
    destination.refuse_if_unusable(replace(source, inputs=samples))
    job = Job(source, Machine(), destination)
    if source.random:
        job.use_stand_ins()
    graph = job.graph
    if fp16:
        from graphweld.passes.mixed_precision import read_keep_list, to_half

        lists = (read_keep_list(item[1:]) if item.startswith("@") else item.split(",") for item in keep_fp32 or ())
        graph = to_half(graph, [name.strip() for names in lists for name in names])
        for note in graph.notes[len(job.graph.notes) :]:
            job.warn(note)
    if quantize:
        from graphweld.explain.quantizing import quantize_and_report

        given = _read_samples(samples, graph.inputs) if samples else None
        with terminal.progress_bar() as progress:
            graph, job.report["quantization"] = quantize_and_report(graph, quantize.value, given, tolerance, progress)
        for note in graph.notes[len(job.graph.notes) :]:
            job.note(note)
    if fused:
        from graphweld.compiler.fusion_groups import with_fusion_groups

        graph = with_fusion_groups(graph, lowered=not (fp16 or quantize))
    if graph.state and dialect not in (Dialect.torchscript, Dialect.fx):
        job.warn(
            f"the model's state ({', '.join(graph.state)}) becomes inputs: start them at zero, and carry them over"
        )
    job.report |= {"dialect": dialect, "file": path and str(path), "text": None}
    if path is None:
        job.report["text"] = text = gw.dumps(graph, dialect)
        if graph.weight_types:
            job.warn("the text may name weights that it does not hold; -o FILE writes them too")
        job.finish(text.rstrip("\n"))
    else:
        gw.save(graph, path, dialect)
        job.finish(f"wrote {path}", to_file=False)
    return 0


def _refuse_conflicts(dialect: str, fused: bool, fp16: bool, keeps: bool) -> None:
    if fused and dialect not in (Dialect.torchscript, Dialect.relay):
        raise InputError(f"{dialect} has no fusion groups", remedy="Use --fused with --to torchscript or --to relay.")
    if keeps and not fp16:
        raise InputError("--keep-fp32 has no effect by itself", remedy="Add --fp16.")


def _read_samples(path: Path, inputs: dict[str, TensorType]) -> list[dict[str, Array]]:
    """Samples lie along a further first axis, or else along the first axis if the model fixes its size."""
    from graphweld.formats.weights import read_arrays
    from graphweld.ir.graph import conform

    arrays, stacks = read_arrays(path), {}
    if len(arrays) == len(inputs) == 1:
        arrays = dict(zip(inputs, arrays.values()))
    if arrays.keys() != inputs.keys():
        problem = f"the file holds {list(arrays)}, but the model takes {list(inputs)}"
        raise InputError(problem, where=Origin(str(path)), remedy="Save each array under its input's name.")
    for name, type in inputs.items():
        array, batch = arrays[name], type.shape[0] if type.rank else None
        if array.ndim <= type.rank:
            is_split = isinstance(batch, int) and array.size and array.ndim and batch and not len(array) % batch
            array = array.reshape(-1, batch, *array.shape[1:]) if is_split else array[None]
        stacks[name] = [conform(name, sample, inputs) for sample in array]
    if len(counts := {len(stack) for stack in stacks.values()}) > 1:
        problem = f"the inputs have different numbers of samples: {sorted(counts)}"
        raise InputError(problem, where=Origin(str(path)), remedy="Stack as many for each input.")
    return [dict(zip(stacks, sample)) for sample in zip(*stacks.values())]


def _checked(destination: Destination, source: Source, dialect: str) -> Destination:
    """The destination for a job to check. A Core ML model is a folder, so it may take the place of one."""
    path = destination.file
    if path is None or not os.path.isdir(path) or (dialect != Dialect.mlpackage and path.suffix != ".mlmodelc"):
        return destination
    if Path(source.model).resolve().is_relative_to(path.resolve()):
        raise InputError("-o would replace the model", where=Origin(str(path)), remedy="Give -o another folder.")
    return replace(destination, file=None)
