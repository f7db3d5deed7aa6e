"""The options that commands share, in groups, and the little languages of their values."""

from __future__ import annotations

import enum
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from graphweld.backends.interface import target_names
from graphweld.errors import InputError, Origin


class Precision(enum.StrEnum):
    default = "default"
    strict = "strict"
    bfloat16 = "bfloat16"
    tf32 = "tf32"


@dataclass(frozen=True)
class Source:
    """Which graph, with which values."""

    model: Annotated[str, Argument(metavar="MODEL", help="A model's file or folder, or - for standard input.")]
    inputs: Annotated[Path | None, Option(metavar="FILE", help="Inputs, as .npz, .npy or .safetensors.")] = None
    weights: Annotated[Path | None, Option(metavar="FILE", help="Constants by name, as .npz or .safetensors.")] = None
    shape: Annotated[
        list[str] | None, Option(metavar="NAME=1x3x224x224[:DTYPE]", help="The shape of an input. Repeatable.")
    ] = None
    size: Annotated[
        list[str] | None, Option(metavar="NAME=1", help="Fixes a named dimension everywhere. Repeatable.")
    ] = None
    random: Annotated[bool, Option("--random", help="Use stand-ins for whatever is not given.")] = False
    seed: Annotated[int, Option(min=0, metavar="N", help="The seed of the stand-ins.")] = 0
    dialect: Annotated[str | None, Option(metavar="NAME", help="The format, instead of finding it by content.")] = None
    function: Annotated[str | None, Option(metavar="NAME", help="Which of the source's functions to read.")] = None
    trust: Annotated[bool, Option("--trust", help="Load a TorchScript file, which runs code from it.")] = False
    output: Annotated[
        list[str] | None, Option(metavar="NAME", help="Return this value, which may be intermediate. Repeatable.")
    ] = None
    attribute: Annotated[
        list[str] | None, Option(metavar="ID.NAME=VALUE", help="An attribute that the source omits. Repeatable.")
    ] = None


@dataclass(frozen=True)
class Machine:
    """How to compile."""

    threads: Annotated[int | None, Option(min=1, metavar="N", help="Threads to use, instead of every core.")] = None
    precision: Annotated[
        Precision,
        Option(help="strict rounds after every 16-bit operation. bfloat16 and tf32 round products' operands."),
    ] = Precision.default
    target: Annotated[
        str | None, Option(metavar="NAME", help=f"One of {', '.join(target_names())}, instead of this processor.")
    ] = None


@dataclass(frozen=True)
class Destination:
    """Where the result goes, and in what form."""

    json: Annotated[bool, Option("--json", help="Report as one JSON object.")] = False
    file: Annotated[Path | None, Option("-o", metavar="FILE", help="Write the result to this file.")] = None

    def refuse_if_unusable(self, source: Source) -> None:
        """Finds a mistake in `-o` before the work is done, rather than after."""
        if self.file is None:
            return
        where = Origin(str(self.file))
        if os.path.isdir(self.file) or not os.path.isdir(self.file.parent):
            problem = "this is a folder" if os.path.isdir(self.file) else "its folder does not exist"
            raise InputError(problem, where=where, remedy="Give -o a file in a folder that exists.")
        for what, path in {"model": source.model, "weights": source.weights, "inputs": source.inputs}.items():
            if path and os.path.realpath(path) == os.path.realpath(self.file):
                raise InputError(f"-o would replace the {what}", where=where, remedy="Give -o another file.")


class Peer(enum.StrEnum):
    onnxruntime = "onnxruntime"
    torch = "torch"


@dataclass(frozen=True)
class Other:
    """What to compare the model with."""

    b: Annotated[str | None, Argument(metavar="[B]", help="The model to compare with MODEL, which is A.")] = None
    against: Annotated[Peer | None, Option(help="Compare with this framework's run of MODEL instead.")] = None
    map: Annotated[
        list[str] | None, Option(metavar="A_NAME=B_NAME", help="Pair two inputs or two outputs. Repeatable.")
    ] = None
    weights_b: Annotated[Path | None, Option(metavar="FILE", help="As --weights, for B.")] = None
    shape_b: Annotated[list[str] | None, Option(metavar="NAME=SHAPE", help="As --shape, for B.")] = None
    function_b: Annotated[str | None, Option(metavar="NAME", help="As --function, for B.")] = None


def parse_shapes(options: Sequence[str]) -> dict[str, tuple[tuple[str, ...], str | None]]:
    """`x=2x3`, `ids=batch,128:int64`, or `step=` for a scalar."""
    shapes = {}
    for option in options:
        name, _, value = option.rpartition("=")
        text, _, dtype = value.partition(":")
        text = text.strip(" ()[]")
        sizes = tuple(size.strip() for size in _split_sizes(text)) if text else ()
        if not name or not all(re.fullmatch(r"[0-9]{1,18}", size) or size.isidentifier() for size in sizes):
            remedy = "Write it as --shape x=1x3x224x224, or --shape ids=batch,128:int64."
            raise InputError(f"--shape {option!r} is not a name and a shape", remedy=remedy)
        shapes[name.removeprefix("%")] = sizes, dtype or None
    return shapes


def parse_sizes(options: Sequence[str]) -> dict[str, int]:
    sizes = {}
    for option in options:
        if not (match := re.fullmatch(r"(.+)= *([0-9]{1,18}) *", option)):
            raise InputError(f"--size {option!r} is not a name and a number", remedy="Write it as --size batch_size=1.")
        sizes[match[1]] = int(match[2])
    return sizes


def _split_sizes(text: str) -> list[str]:
    """An x between two letters belongs to a name."""
    return text.removesuffix(",").split(",") if "," in text else re.split(r"(?<=[0-9])[x×]|[x×](?=[0-9])", text)


def parse_attributes(options: Sequence[str]) -> dict[str, dict[str, Any]]:
    """`244.iou_threshold=0.5`. A value is JSON, or else a string."""
    records: dict[str, dict[str, Any]] = {}
    for option in options:
        if not (match := re.fullmatch(r"([^=]+)\.([^.=]+)=(.+)", option)):
            remedy = "Write it as --attribute 12.axis=1. The notes of `graphweld show` list the ids and names."
            raise InputError(f"--attribute {option!r} is not ID.NAME=VALUE", remedy=remedy)
        id, name, text = match.groups()
        try:
            value = json.loads(text.lower() if text in ("True", "False") else "null" if text == "None" else text)
        except ValueError:
            value = text
        records.setdefault(id, {})[name] = value
    return records
