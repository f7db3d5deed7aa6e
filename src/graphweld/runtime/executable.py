"""A compiled graph as plain data: all that a `Model` needs, and nothing of the graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from graphweld.ir.types import Array, TensorType
from graphweld.schedule.faults import Fault


@dataclass(frozen=True)
class Stats:
    """A figure that depends on a variable dimension is None."""

    kernels: int
    arena_bytes: int | None
    weight_bytes: int
    code_bytes: int
    flops: int | None


@dataclass(frozen=True)
class Executable:
    code: bytes  # an object file that exports `measure` and `run`
    weights: Array  # bytes, aligned to a cache line
    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]
    written: tuple[str, ...]  # the inputs that a call updates
    late: tuple[str, ...]  # the outputs whose size depends on the data, which `run` leaves in the workspace
    symbols: tuple[str, ...]  # the frame's words from SIZES on
    faults: tuple[Fault, ...]
    is_parallel: bool  # whether it ever calls PARALLEL
    is_brief: bool  # a few microseconds of work, not worth releasing the interpreter's lock for
    stats: Stats
