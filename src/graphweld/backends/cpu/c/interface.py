"""What a C library offers, as plain data from which both its header and its entry points are made."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from graphweld.backends.cpu.targets import Target
from graphweld.ir.types import TensorType

_LONGEST_IDENTIFIER = 48  # with a prefix and a number, within the 63 characters that C promises to tell apart


class Code(IntEnum):
    """What a function returns. Programs hold these numbers, so they never change."""

    OK = 0
    ERROR_CPU = 1
    ERROR_SIZES = 2
    ERROR_TOO_LARGE = 3
    ERROR_WORKSPACE = 4
    ERROR_NULL = 5
    ERROR_OVERLAP = 6
    ERROR_MAXIMUM = 7
    ERROR_MODEL = 32  # this and above: one for each of the model's own faults


class Role(Enum):
    INPUT = auto()
    WRITTEN = auto()  # an input that a call updates
    STATE = auto()  # an input that is a field of the state
    OUTPUT = auto()
    LATE = auto()  # an output whose size depends on the data, which is left in the workspace


@dataclass(frozen=True)
class Tensor:
    name: str
    identifier: str
    type: TensorType
    role: Role

    @property
    def length(self) -> int:
        """As an array in C, which cannot be empty."""
        assert isinstance(self.type.size, int)
        return max(self.type.size, 1)


@dataclass(frozen=True)
class Size:
    """A variable size of the inputs."""

    name: str
    identifier: str
    low: int
    high: int | None


@dataclass(frozen=True)
class Interface:
    name: str  # begins every identifier
    target: Target
    threads: int
    tensors: tuple[Tensor, ...]  # in the frame's order
    sizes: tuple[Size, ...]
    faults: tuple[str, ...]  # the messages from ERROR_MODEL on
    has_stand_ins: bool = False

    def having(self, *roles: Role) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.role in roles]

    @property
    def parameters(self) -> list[Tensor]:
        return self.having(Role.INPUT, Role.WRITTEN, Role.OUTPUT, Role.LATE)

    @property
    def variable_outputs(self) -> list[Tensor]:
        return [tensor for tensor in self.having(Role.OUTPUT) if not tensor.type.is_static]

    @property
    def state(self) -> dict[Tensor, range]:
        """The bytes of each field, as C lays out a struct."""
        fields, end = {}, 0
        for tensor in self.having(Role.STATE):
            itemsize = tensor.type.dtype.itemsize
            start = end + -end % itemsize
            end = start + tensor.length * itemsize
            fields[tensor] = range(start, end)
        return fields

    @property
    def state_bytes(self) -> int:
        return max((field.stop for field in self.state.values()), default=0)

    @property
    def messages(self) -> Mapping[int, str]:
        return {
            Code.OK: "no error",
            Code.ERROR_CPU: f"this processor cannot run code for {self.target.name}",
            Code.ERROR_SIZES: "a size is out of its range",
            Code.ERROR_TOO_LARGE: "the sizes are too large for any memory",
            Code.ERROR_WORKSPACE: "the workspace is too small",
            Code.ERROR_NULL: "a pointer is null",
            Code.ERROR_OVERLAP: "memory that the call writes overlaps another argument",
            Code.ERROR_MAXIMUM: "a size has outgrown the maximum that the library was built with",
            **dict(enumerate(self.faults, Code.ERROR_MODEL)),
        }


def as_identifier(name: str) -> str:
    """The letters and digits of a name, joined by single underscores. It may be empty, or begin with a digit."""
    return "_".join(re.findall(r"[A-Za-z0-9]+", name))[:_LONGEST_IDENTIFIER].rstrip("_")


def identifiers(prefix: str, names: Iterable[str]) -> dict[str, str]:
    """A distinct identifier for each name. The prefix keeps them clear of keywords, and of other headers' macros."""
    chosen: dict[str, str] = {}
    for at, name in enumerate(names):
        identifier = f"{prefix}_{as_identifier(name) or at}"
        while identifier in chosen.values():
            identifier += f"_{at}"
        chosen[name] = identifier
    return chosen
