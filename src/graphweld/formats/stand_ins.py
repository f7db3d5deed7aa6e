"""How a file says that its weights are made up: in its format's metadata, or else in a comment."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import replace

from graphweld.errors import StandInWarning
from graphweld.ir import Graph
from graphweld.ir.graph import STAND_INS

KEY = "graphweld.stand_ins"


def metadata(graph: Graph) -> dict[str, str]:
    return {KEY: STAND_INS} if STAND_INS in graph.notes else {}


def comment(graph: Graph, mark: str) -> str:
    """A first line for a text, if it needs one."""
    return "".join(f"{mark} {key}: {value}\n" for key, value in metadata(graph).items())


def marked(graph: Graph, given: Iterable[str]) -> Graph:
    """A file does not say which weights are made up, so all are taken to be. Some that are `given` are inputs."""
    notes = tuple(dict.fromkeys([*graph.notes, STAND_INS]))
    return replace(graph, notes=notes, stand_ins=frozenset([*graph.weight_types, *graph.missing, *given]))


def warn(source: object, stacklevel: int) -> None:
    warnings.warn(f"{source}: {STAND_INS}", StandInWarning, stacklevel + 1)
