"""Building functions: their blocks, loops and branches. Everything is appended to the function being defined."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from graphweld.backends.cpu.loops.program import Block, Cell, Function, Instruction, Loop, Register, Statement, When
from graphweld.ir import Dim, DType, Expr, dims

# In the names of the compiler's own symbols, which keeps them apart from a graph's.
MARK = "·"


class Draft:
    """A function under construction."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.preamble = Block()
        self.blocks = [function.body]
        self.symbols: dict[str, int] = {}  # how many lanes each defined symbol has
        self.resolve: Callable[[str], None] | None = None  # defines any other symbol, in the preamble

    def append(self, statement: Statement) -> None:
        self.blocks[-1].statements.append(statement)

    def new_symbol(self, stem: str, lanes: int, low: int | None, high: Dim | None) -> Expr:
        name = f"{stem}{MARK}{len(self.symbols)}"
        self.symbols[name] = lanes
        return dims.symbol(name, low, high)

    def lanes_of(self, index: Dim) -> int:
        """How many lanes an index has. Notes its symbols as used."""
        lanes = 1
        for name in sorted(dims.symbols(index)):
            if name not in self.symbols and lane_count(name) is None:
                assert self.resolve, f"{name} is not defined in {self.function.name}"
                with self.inside(self.preamble):
                    self.resolve(name)
            lanes = max(lanes, lane_count(name) or self.symbols[name])
        return lanes

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        self.blocks.append(block)
        yield
        self.blocks.pop()
        self.blocks[-1].assigned.update(block.assigned)


_draft: ContextVar[Draft] = ContextVar("draft")


def draft() -> Draft:
    return _draft.get()


@contextmanager
def defining(name: str, params: Sequence[Register], returns: DType | None) -> Iterator[Function]:
    current = Draft(Function(name, tuple(params), returns))
    token = _draft.set(current)
    try:
        yield current.function
    finally:
        _draft.reset(token)
    current.function.body.statements[:0] = current.preamble.statements


def emit(opcode: str, result: Register | None, operands: Sequence[Register] = (), detail: Any = None) -> None:
    draft().append(Instruction(opcode, result, tuple(operands), detail))


def assign(cell: Cell, value: Register) -> None:
    emit("assign", None, [value], cell)
    draft().blocks[-1].assigned[cell] = None


_LANE = f"lane{MARK}of"


def lane(count: int) -> Dim:
    """The index that is 0, 1, ..., count - 1 across a vector. An access with it in its index is a vector access."""
    return dims.symbol(f"{_LANE}{count}", 0, count - 1) if count > 1 else 0


def lane_count(name: str) -> int | None:
    """The width of the vector, if `name` is the symbol of its lanes."""
    return int(name[len(_LANE) :]) if name.startswith(_LANE) else None


def loop(first: Dim, stop: Dim | None = None, *, below: Dim | None = None, name: str = "i") -> Iterator[Dim]:
    """`for i in loop(...)` is `range(...)` at run time. The counter is never negative, and stays under `below`."""
    start, stop = (0, first) if stop is None else (first, stop)
    if stop - start == 1:
        yield start
    elif not dims.proves(start - stop):
        current = draft()
        current.lanes_of(start), current.lanes_of(stop)
        limit = stop if below is None and isinstance(stop, int) else below
        counter = current.new_symbol(name, 1, 0, None if limit is None else limit - 1)
        statement = Loop(Block(), str(counter), start, stop, limit if isinstance(limit, int) else None)
        with current.inside(statement.body):
            yield counter
        current.append(statement)


@contextmanager
def repeat() -> Iterator[None]:
    """Runs the block again and again, until `leave_if`."""
    statement = Loop(Block())
    with draft().inside(statement.body):
        yield
    draft().append(statement)


def leave_if(condition: Register) -> None:
    """Ends the innermost loop if the condition holds."""
    emit("leave", None, [condition])


@contextmanager
def when(condition: Register) -> Iterator[None]:
    statement = When(condition, Block())
    with draft().inside(statement.then):
        yield
    draft().append(statement)


@contextmanager
def otherwise() -> Iterator[None]:
    """The other arm of the `when` that has just ended."""
    statement = draft().blocks[-1].statements[-1]
    assert isinstance(statement, When)
    with draft().inside(statement.otherwise):
        yield
