"""A compiled graph as plain data: all that a `Model` needs, and nothing of the graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from graphweld.errors import Origin
from graphweld.fusion.faults import Fault
from graphweld.ir import dims
from graphweld.ir.serialization import deserialize, serialize
from graphweld.ir.types import Array, TensorType

Allocator = Callable[[tuple[int, ...]], tuple[Any, int]]  # from a shape to an output and its dense elements' address
# A loaded executable. Given a fallback, it returns the function that runs the model. That function serves the
# arguments that the code can use as they are, and passes any others to the fallback.
Entry = Callable[[Callable[..., Any]], Callable[..., Any]]


@dataclass(frozen=True)
class Stats:
    """The arena and the arithmetic are expressions if they depend on a variable dimension."""

    kernels: int
    arena_bytes: Any
    weight_bytes: int
    code_bytes: int
    flops: Any
    integer_ops: Any = 0  # those of `flops` that are products of quantised operands
    bfloat16_ops: Any = 0  # and of two bfloat16s

    def at(self, sizes: Mapping[str, int]) -> Stats:
        """The figures for one call. A size that is not given counts as 0."""
        return Stats(*(dims.evaluate(figure, sizes) for figure in vars(self).values()))


class Listing(NamedTuple):
    """A weight that another program of the model may borrow."""

    fingerprint: str  # of its elements
    width: int  # of its panels, or 0
    nbytes: int
    offset: int


@dataclass(frozen=True)
class Executable:
    code: bytes  # in the back end's own form, such as an object file
    weights: Array  # bytes, aligned to a cache line
    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]
    written: tuple[str, ...]  # the inputs that a call updates
    stats: Stats
    late: tuple[str, ...] = ()  # the outputs whose size depends on the data
    symbols: tuple[str, ...] = ()  # the variable sizes, in the order in which the code numbers them
    faults: tuple[Fault, ...] = ()
    is_parallel: bool = False  # whether any kernel is split among threads
    is_brief: bool = False  # a few microseconds of work, not worth releasing the interpreter's lock for
    state: tuple[str, ...] = ()  # the last of the inputs, which the model keeps
    target: str | None = None  # the least that runs the code, which may be less than it was compiled for
    directory: tuple[Listing, ...] = ()
    borrowed: Array = field(default_factory=lambda: np.zeros(0, np.uint8))  # the weights of the model's first program

    @property
    def arguments(self) -> dict[str, TensorType]:
        """The inputs that the caller passes."""
        return {name: type for name, type in self.inputs.items() if name not in self.state}

    def serialize(self) -> dict[str, Any]:
        """All but the code and the weights, for JSON."""
        fields = {name: value for name, value in vars(self).items() if name not in ("code", "weights", "borrowed")} | {
            "inputs": list(self.inputs.items()),
            "outputs": list(self.outputs.items()),
            "faults": [list(vars(fault).values()) for fault in self.faults],
            "stats": list(vars(self.stats).values()),
        }
        return {"executable": {name: serialize(value) for name, value in fields.items()}}

    @classmethod
    def deserialize(cls, data: Mapping[str, Any], code: bytes, weights: Array) -> Executable:
        fields = {name: deserialize(value) for name, value in data["executable"].items()}
        fields |= {
            "inputs": dict(fields["inputs"]),
            "outputs": dict(fields["outputs"]),
            "faults": tuple(Fault(problem, Origin(*where), *rest) for problem, where, *rest in fields["faults"]),
            "stats": Stats(*fields["stats"]),
            "directory": tuple(map(Listing._make, fields["directory"])),
        }
        return cls(code, weights, **fields)
