"""A snapshot of the graph that a model was compiled from.

Saving, pickling and streams need the weights as they were. The caller's arrays will not do: they would stay resident,
and they or the file that they map may change. Most are copied back out of the packed weights when they are needed, and
the snapshot holds only the rest. Only weights that came from files may go to the disk: any others may have been kept
off it on purpose.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from graphweld import system
from graphweld.errors import Error
from graphweld.ir import Array, Graph

SECTIONS = "graph", "constants", "recipe"

# It gives those sections of a `.gwm`. It is called only when they are needed, so that checking or failing can wait.
Snapshot = Callable[[], Mapping[str, Array]]


class Pending:
    """A snapshot that is taken at its first call, and holds the graph until then."""

    def __init__(self, graph: Graph, precision: str, weights: Array) -> None:
        self._held: Any = graph, precision, weights

    def take(self) -> Snapshot:
        """Threads that race here each do the work, so a fork cannot inherit a lock."""
        if isinstance(held := self._held, tuple):
            self._held = held = _take(*held)
        return held

    def __call__(self) -> Mapping[str, Array]:
        return self.take()()


def _take(graph: Graph, precision: str, weights: Array) -> Snapshot:
    from graphweld.formats.gwm.encoding import Encoding
    from graphweld.formats.gwm.recipes import condensed

    try:
        with system.needing_memory("a copy of the weights"):
            encoding = Encoding(graph, precision)
            sections = condensed(encoding.constants, weights, may_use_disk=graph.is_from_files)
    except Error as error:
        return _failing(type(error), error.problem, where=error.where, remedy=error.remedy)
    sections = {"graph": np.frombuffer(encoding.text, np.uint8), **sections}
    return lambda: sections


def absent() -> NoReturn:
    """The snapshot of a model that is never saved, such as one that is only measured."""
    raise AssertionError("this model has no snapshot")


def _failing(kind: type[Error], problem: str, **details: Any) -> Snapshot:
    """Holds the error's parts, since its traceback would hold the graph."""

    def fail() -> NoReturn:
        raise kind(problem, **details)

    return fail
