"""A scheduled graph: the steps that its driver takes, and the kernels that they launch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from graphweld.backends.cpu.schedule.nests import Nest
from graphweld.backends.cpu.schedule.tiles import Tiling
from graphweld.backends.cpu.schedule.winograd import Winograd
from graphweld.fusion.buffers import Address, Buffer
from graphweld.fusion.faults import Fault
from graphweld.fusion.formula import Formula, Operand
from graphweld.fusion.indices import Axis, Blocks
from graphweld.ir import Dim, DType, Node, Op, TensorType


@dataclass(frozen=True)
class Left:
    """Where a product's left operand has the run of `depth` elements for one batch, row and tap."""

    offset: Dim
    guards: tuple[Dim, ...]  # where one fails, the run is zeros
    step: Dim


@dataclass(frozen=True)
class Right:
    """A product's right operand, for one batch: packed panels, or contiguous rows or columns `stride` apart."""

    form: Literal["panels", "rows", "columns"]
    dtype: DType
    offset: Dim
    stride: Dim


class Depthwise(NamedTuple):
    """How a depthwise convolution's window moves along a line."""

    taps: int
    stride: int
    dilation: int
    before: Dim  # padding
    inputs: Dim
    outputs: Dim
    pixel_step: int  # in the input
    group: int  # channels that read one another


@dataclass(frozen=True)
class Product:
    """A kernel for a matrix product or a convolution. Its operands start with the left, the right and a run of zeros.

    The epilogue has a formula over (batch, row, column) for each range of columns, with that range's start.
    """

    dtype: DType
    batch: Axis
    row: Axis
    columns: Dim
    taps: tuple[Axis, ...]
    depth: Dim
    left: Left
    right: Right
    tiling: Tiling
    epilogue: tuple[tuple[Dim, Formula], ...] = ()
    far: frozenset[int] = frozenset()  # the epilogue's operands that are too large to be in a near cache
    method: Winograd | Depthwise | None = None  # these two have rows and taps of their own kind


@dataclass(frozen=True)
class Opaque:
    """A kernel that does one operation on dense operands: the node's inputs, then its outputs."""

    op: Op
    types: tuple[TensorType, ...]
    attrs: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Link:
    """One kernel of a chain, and the numbers of its operands among the chain's."""

    kernel: Nest | Product
    operands: tuple[int, ...]


@dataclass(frozen=True)
class Local:
    """An operand that lives in a thread's scratch area, and holds one block of rows at a time."""

    dtype: DType
    start: Dim  # in bytes
    offset: Dim
    row_length: Dim


@dataclass(frozen=True)
class Chain:
    """Kernels that run one after another on each block of rows. `locals` are numbered after the launch's operands."""

    batches: Dim
    blocks: Blocks
    links: tuple[Link, ...]
    locals: tuple[Local, ...]
    local_bytes: Dim


Kernel: TypeAlias = Nest | Product | Opaque | Chain


@dataclass
class Launch:
    kernel: Kernel
    operands: Sequence[Operand]
    nodes: Sequence[Node]  # those that it computes


@dataclass
class Require:
    condition: Dim
    fault: Fault


@dataclass
class Check:
    flag: Address
    fault: Fault


@dataclass
class Define:
    """Gives a symbol the value of an integer in memory, which must lie between 0 and `bound`."""

    symbol: str
    count: Address
    bound: Dim | None
    fault: Fault


@dataclass
class Branch:
    flag: Address
    then: list[Any]
    otherwise: list[Any]


@dataclass
class Loop:
    """Runs its body `limit` times, or until `flag` is false. Afterwards `counter` is the number of steps taken."""

    counter: str
    limit: Dim | None
    body: list[Any]
    flag: Address | None = None
    stacks_rows: bool = False


Step: TypeAlias = Launch | Require | Check | Define | Branch | Loop


@dataclass
class Plan:
    inputs: Sequence[TensorType]
    outputs: Sequence[TensorType]
    requirements: list[Require] = field(default_factory=list)  # on the inputs' sizes alone
    sizes: Sequence[Dim] = ()  # each call checks that these do not overflow
    steps: list[Step] = field(default_factory=list)
    late: dict[int, Buffer] = field(default_factory=dict)  # the outputs whose size depends on the data, by position


def bodies(step: Any) -> list[list[Any]]:
    return [step.then, step.otherwise] if isinstance(step, Branch) else [step.body] if isinstance(step, Loop) else []


def walk(steps: Sequence[Any]) -> Iterator[Any]:
    for step in steps:
        yield step
        for body in bodies(step):
            yield from walk(body)


def buffers_of(step: Step) -> list[Buffer]:
    """Those that the step itself touches, not counting its bodies."""
    items = step.operands if isinstance(step, Launch) else vars(step).values()
    return [item.buffer for item in items if isinstance(item, Address)]
