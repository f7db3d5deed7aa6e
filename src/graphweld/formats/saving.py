"""`dumps` and `save`: hand a graph to a dialect's writer."""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping
from pathlib import Path

from graphweld.errors import InputError
from graphweld.formats.writing.files import Contents, Written, write_all
from graphweld.ir import Graph
from graphweld.ops.state import from_zeros

TEXTS = ("torchscript", "fx", "mil", "relay")
DIALECTS = (*TEXTS, "onnx", "mlpackage")

_KEEPING_STATE = ("torchscript", "fx")  # they can write to a weight
_SUFFIXES = {f".{dialect}": dialect for dialect in DIALECTS} | {".ts": "torchscript", ".mlmodelc": "mil"}


def dumps(graph: Graph, dialect: str) -> str:
    """The graph as text: "torchscript", "fx", "mil" or "relay". `save` also writes the weights that the text names."""
    if dialect in DIALECTS and dialect not in TEXTS:
        raise InputError(f"{dialect} is not text", remedy="Write it to a file, with gw.save or -o.")
    text = _write(graph, dialect, None).text
    assert text is not None
    return text


def save(graph: Graph, path: str | os.PathLike[str], dialect: str | None = None) -> None:
    """Writes the graph with its weights: as one of the texts of `dumps`, as "onnx" or as "mlpackage".

    Without a dialect, the path's suffix names it. Its files are replaced all at once, or not at all.
    """
    write_all(files_of(graph, path, dialect))


def files_of(graph: Graph, path: str | os.PathLike[str], dialect: str | None) -> Mapping[Path, Contents]:
    if not isinstance(path, str | os.PathLike) or not Path(path).name or "\0" in str(path):
        raise InputError(f"{path!r} is not the path of a file", remedy="Call gw.save(graph, path, dialect).")
    return _write(graph, dialect or dialect_of(Path(path)), Path(path)).files


def dialect_of(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in _SUFFIXES:
        remedy = f"Name one with dialect= or --to, or end the path in one of {', '.join(_SUFFIXES)}."
        raise InputError(f"the name {path.name!r} does not say which dialect to write", remedy=remedy)
    return _SUFFIXES[suffix]


def _write(graph: Graph, dialect: str, path: Path | None) -> Written:
    if not isinstance(graph, Graph):
        raise InputError(f"only a graph can be written, not a {type(graph).__name__}", remedy="Pass one from gw.load.")
    if dialect not in DIALECTS:
        raise InputError(f"there is no writer for {dialect!r}", remedy=f"Choose one of {', '.join(DIALECTS)}.")
    if dialect not in _KEEPING_STATE:
        graph = from_zeros(graph).exposed()
    return importlib.import_module(f"graphweld.formats.{dialect}.writer").write(graph, path)
