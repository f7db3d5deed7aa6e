"""A compiled graph as the runtime takes it: kernels, and steps that name memory by numbers."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple, TypeAlias

from graphweld.ir import Dim, DType

LAST_FAULT = 1 << 30  # a kernel reports this minus its fault's number, so that the first of several is the largest


class Base(IntEnum):
    """What an argument is an offset from. The call's tensors follow these, and then the arena's slots."""

    ZERO = 0
    ENTROPY = 1
    STATUS = 2
    WEIGHTS = 3
    ARENA = 4
    TENSORS = 5


class Argument(NamedTuple):
    base: int
    offset: Dim  # in bytes


class Kernel(NamedTuple):
    name: str
    text: str
    types: tuple[str, ...]  # of its parameters, in Triton's words
    aligned: tuple[int, ...]  # the parameters that are multiples of 16
    warps: int
    stages: int
    cubin: bytes = b""
    shared_bytes: int = 0


class Launch(NamedTuple):
    kernel: int
    programs: Dim
    arguments: tuple[Argument, ...]
    number: int  # among the program's launches


class Require(NamedTuple):
    condition: Dim
    fault: int


class Repeat(NamedTuple):
    counter: str
    times: Dim
    body: tuple[Launch | Require | Repeat, ...]


class Segment(NamedTuple):
    """Steps that the host can list without asking the device, and which so become one CUDA graph."""

    steps: tuple[Launch | Require | Repeat, ...]
    symbols: tuple[str, ...]  # that they depend on
    slots: tuple[Argument, ...]  # how far each must reach


class Scalar(NamedTuple):
    """A number in device memory that the host must wait for."""

    place: Argument
    dtype: DType


class Define(NamedTuple):
    symbol: str
    size: Scalar
    bound: Dim | None
    fault: int


class Branch(NamedTuple):
    flag: Scalar
    then: tuple[Step, ...]
    otherwise: tuple[Step, ...]


class Loop(NamedTuple):
    counter: str
    limit: Dim | None
    flag: Scalar | None
    body: tuple[Step, ...]


Step: TypeAlias = Segment | Define | Branch | Loop


class Image(NamedTuple):
    kernels: tuple[Kernel, ...]
    steps: tuple[Step, ...]
    sizes: tuple[Dim, ...]  # which must not overflow
    arena_bytes: int  # not counting the slots, whose sizes vary
    slots: int
    late: dict[int, Argument]  # where the outputs are left whose size depends on the data
    may_fail: bool  # whether any kernel can report a fault
    timings: int = 0  # the address of a table to which each launch adds its nanoseconds and 1
