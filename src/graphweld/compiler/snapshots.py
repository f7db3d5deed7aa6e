"""A snapshot of the graph that a model was compiled from, kept on disk if that is allowed.

Folding and packing cannot be undone, yet saving, pickling and streams need the weights as they were. The caller's
arrays will not do: they would stay resident, and they or the file that they map may change. So the model has a copy
of its own in a file, which is its cache entry, its `.gwm`, or a temporary file that has no name. Only weights that
came from files may go to the disk: any others may have been kept off it on purpose, and their copy stays in memory.
"""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple, NoReturn

import numpy as np

from graphweld import system
from graphweld.contents import map_file
from graphweld.errors import Error
from graphweld.formats.gwm.decoding import decode
from graphweld.formats.gwm.encoding import Encoding
from graphweld.ir import Array, Graph

SMALL_BYTES = 4 << 20  # constants of less stay in memory, and spare a file descriptor


class SerializedGraph(NamedTuple):
    """The two portable sections of a `.gwm`."""

    graph: Array
    constants: Array

    def decode(self, is_from_files: bool = False) -> Graph:
        return replace(decode(self.graph.tobytes(), self.constants), provenance="files" if is_from_files else "memory")


# Called only when the graph is needed, so that checking it, or failing, can wait until then.
Snapshot = Callable[[], SerializedGraph]


def take(graph: Graph, precision: str) -> Snapshot:
    """A copy of the graph as it is now."""
    try:
        encoding = Encoding(graph, precision)
    except Error as error:
        return _failing(type(error), error.problem, where=error.where, remedy=error.remedy)
    constants = _spill(encoding.nbytes, encoding.write_constants, graph.is_from_files)
    serialized = SerializedGraph(np.frombuffer(encoding.text, np.uint8), constants)
    return lambda: serialized


def absent() -> NoReturn:
    """The snapshot of a model that is only measured or checked, and never saved."""
    raise AssertionError("this model has no snapshot")


def copy(serialized: SerializedGraph) -> SerializedGraph:
    """Moves a graph that was read from a file out of the memory that it was read into."""
    constants = _spill(serialized.constants.size, lambda file: file.write(serialized.constants.data), True)
    return SerializedGraph(serialized.graph.copy(), constants)


def _spill(nbytes: int, write: Callable[[BinaryIO], object], is_from_files: bool) -> Array:
    if is_from_files and nbytes > SMALL_BYTES:
        with contextlib.suppress(OSError), system.nameless_file() as file:  # with no room on disk, memory must do
            write(file)
            file.flush()
            return np.frombuffer(map_file(file), np.uint8)
    try:
        write(memory := io.BytesIO())
        return np.frombuffer(memory.getvalue(), np.uint8)
    except MemoryError:
        raise system.out_of_memory("a copy of the weights") from None


def _failing(kind: type[Error], problem: str, **details: Any) -> Snapshot:
    """Holds the error's parts, since its traceback would hold the graph."""

    def fail() -> NoReturn:
        raise kind(problem, **details)

    return fail
