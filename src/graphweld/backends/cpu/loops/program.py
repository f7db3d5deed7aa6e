"""The loop IR's data: functions of structured statements over scalar and vector registers.

Indices are not registers but `Dim` expressions of loop counters, so that they simplify by algebra and the back end
can place each part in the outermost loop that knows it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from graphweld.ir import Dim, DType

ADDRESS = np.dtype(object)  # the dtype of a register that holds a pointer


class Register:
    """An immutable scalar (one lane) or vector. A constant has a `literal`, which is the same in every lane."""

    __slots__ = ("dtype", "lanes", "literal")

    def __init__(self, dtype: DType, lanes: int = 1, literal: Any = None) -> None:
        self.dtype, self.lanes, self.literal = dtype, lanes, literal


class Cell:
    """A register that can be assigned. The back end turns cells into phi nodes."""

    __slots__ = ("dtype", "lanes")

    def __init__(self, dtype: DType, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes


@dataclass(slots=True)
class Instruction:
    opcode: str
    result: Register | None
    operands: tuple[Register, ...]
    detail: Any = None  # what is not a register: an index, a cell, a callee, a shuffle's lanes


@dataclass(slots=True)
class Block:
    statements: list[Statement] = field(default_factory=list)
    assigned: dict[Cell, None] = field(default_factory=dict)  # in nested blocks too, in a repeatable order


@dataclass(slots=True)
class Loop:
    """Counts from `start` up to `stop`. Without a counter, it runs until a "leave" instruction."""

    body: Block
    counter: str | None = None
    start: Dim = 0
    stop: Dim = 0
    most: int | None = None  # steps, if that is known


@dataclass(slots=True)
class When:
    condition: Register
    then: Block
    otherwise: Block = field(default_factory=Block)


Statement: TypeAlias = Instruction | Loop | When


@dataclass(eq=False)
class Function:
    name: str
    params: tuple[Register, ...]
    returns: DType | None
    body: Block = field(default_factory=Block)
    callees: dict[Function, None] = field(default_factory=dict)
    is_cold: bool = False  # it is compiled in half the time, and runs somewhat slower


@dataclass(frozen=True)
class External:
    """A function of the C library or of the host, found by name when the code is linked."""

    name: str
    returns: DType | None = None


def intrinsics(*roots: Function) -> Iterator[str]:
    """The processor's own instructions in these functions, and in all that they call."""
    blocks = [function.body for function in reachable(*roots)]
    while blocks:
        for statement in blocks.pop().statements:
            if not isinstance(statement, Instruction):
                blocks += [statement.body] if isinstance(statement, Loop) else [statement.then, statement.otherwise]
            elif statement.opcode == "intrinsic":
                yield statement.detail
            elif isinstance(statement.detail, External) and statement.detail.name.startswith("llvm."):
                yield statement.detail.name.removeprefix("llvm.")


def reachable(*roots: Function) -> Iterator[Function]:
    """The functions and all that they call, each once."""
    seen, pending = set(roots), list(reversed(roots))
    while pending:
        function = pending.pop()
        yield function
        fresh = [callee for callee in function.callees if callee not in seen]
        seen.update(fresh)
        pending += reversed(fresh)
