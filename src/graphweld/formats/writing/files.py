"""What a writer gives back, and how it reaches the disk."""

from __future__ import annotations

import contextlib
import json
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from graphweld.atomic import making, replacing, replacing_all
from graphweld.formats import stand_ins
from graphweld.formats.weights import weights_path
from graphweld.ir import Array, Graph
from graphweld.ir.types import BF16, BOOL

HEADER_KEY = "__metadata__"  # no weight in a .safetensors file can have this name

Contents = bytes | Iterable[Any]  # a large file comes in pieces, each with the buffer protocol


@dataclass(frozen=True)
class Written:
    """`text` is what `dumps` returns, if anything. `files` is all that `save` writes, the model's own last."""

    text: str | None = None
    files: Mapping[Path, Contents] = field(default_factory=dict)


def write_all(files: Mapping[Path, Contents]) -> None:
    """Replaces all of the files, or none."""
    pieces: list[Any] = [[contents] if isinstance(contents, bytes) else contents for contents in files.values()]
    with contextlib.ExitStack() as stack:
        for path in files:
            stack.enter_context(making(path.parent))
        if len(files) == 1:
            stack.enter_context(replacing(*files)).writelines(*pieces)
            return
        for draft, contents in zip(stack.enter_context(replacing_all(list(files))), pieces):
            with draft.open("wb") as file:
                file.writelines(contents)


def weights_beside(graph: Graph, text: str, weights: Mapping[str, Array], path: Path | None) -> Written:
    """A text whose weights, by their names in it, go into a file of their own."""
    if path is None:
        return Written(text)
    beside = weights_path(path)
    is_needed = bool(weights) or beside.exists()  # an earlier model's weights must not pass for this one's
    files = {beside: _safetensors(weights, stand_ins.metadata(graph))} if is_needed else {}
    return Written(text, {**files, path: text.encode()})


def raw(array: Array) -> Array:
    """The bytes of an array in row-major order, copied only if they lie otherwise."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _safetensors(weights: Mapping[str, Array], metadata: Mapping[str, str]) -> Iterator[Any]:
    """The file in pieces. The library's own writer would hold a second copy of all the weights."""
    ordered = sorted(weights.items(), key=lambda item: -item[1].itemsize)  # which aligns each
    header: dict[str, Any] = {HEADER_KEY: metadata} if metadata else {}
    end = 0
    for name, array in ordered:
        code = {BOOL: "BOOL", BF16: "BF16"}.get(array.dtype, f"{array.dtype.kind.upper()}{array.itemsize * 8}")
        header[name] = {"dtype": code, "shape": array.shape, "data_offsets": (end, end + array.nbytes)}
        end += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield struct.pack("<Q", len(text)) + text
    yield from (raw(array) for _, array in ordered)
