"""The portable graph of a compiled model, kept where it takes no memory if that is allowed.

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

from graphweld.backends.cpu import system
from graphweld.backends.cpu.targets import Target
from graphweld.errors import Error
from graphweld.formats.gwm.decoding import decode
from graphweld.formats.gwm.encoding import Encoding
from graphweld.ir import Array, Graph

SMALL_BYTES = 4 << 20  # constants of less stay in memory, and spare a file descriptor


class Stored(NamedTuple):
    """The two portable sections of a `.gwm`."""

    graph: Array
    constants: Array

    def decode(self, is_from_files: bool = False) -> Graph:
        return replace(decode(self.graph.tobytes(), self.constants), provenance="files" if is_from_files else "memory")


# Called only when the graph is needed, so that checking it, or failing, can wait until then.
Original = Callable[[], Stored]


class Recipe(NamedTuple):
    """All that an executable was made from."""

    original: Original
    precision: str
    target: Target
    is_from_files: bool = False


def keep(graph: Graph, precision: str) -> Original:
    """A copy of the graph as it is now."""
    try:
        encoding = Encoding(graph, precision)
    except Error as error:
        return _failing(type(error), error.problem, where=error.where, remedy=error.remedy)
    constants = _set_aside(encoding.nbytes, encoding.write_constants, graph.is_from_files)
    stored = Stored(np.frombuffer(encoding.text, np.uint8), constants)
    return lambda: stored


def copy(stored: Stored) -> Stored:
    """Of one that was read from a file, and no longer in the memory that it was read into."""
    constants = _set_aside(stored.constants.size, lambda file: file.write(stored.constants.data), True)
    return Stored(stored.graph.copy(), constants)


def _set_aside(nbytes: int, write: Callable[[BinaryIO], object], is_from_files: bool) -> Array:
    if is_from_files and nbytes > SMALL_BYTES:
        with contextlib.suppress(OSError), system.nameless_file() as file:  # with no room on disk, memory must do
            write(file)
            file.flush()
            return system.map_file(file)
    try:
        write(memory := io.BytesIO())
        return np.frombuffer(memory.getvalue(), np.uint8)
    except MemoryError:
        raise system.out_of_memory("a copy of the weights") from None


def _failing(kind: type[Error], problem: str, **details: Any) -> Original:
    """Holds the error's parts, since its traceback would hold the graph."""

    def fail() -> NoReturn:
        raise kind(problem, **details)

    return fail
