"""Sizes at run time: the frame's words for symbols, and `measure`, which works them out from the inputs."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence

from graphweld.backends.arena import CEILING, Arena
from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.loops import ADDRESS, Function, Pointer, Reg
from graphweld.backends.cpu.runtime.frame import Status, Word
from graphweld.errors import UnsupportedError
from graphweld.fusion.faults import Fault
from graphweld.fusion.magnitudes import LARGEST
from graphweld.fusion.steps import FusedGraph
from graphweld.ir import Dim, dims
from graphweld.ir.arguments import bound_margins
from graphweld.ir.types import BOOL, F64, I64
from graphweld.system import CACHE_LINE
from graphweld.threads import MOST_THREADS

SCRATCH = "·scratch"  # what the scratch areas are called when they are treated as a slot
_MOST_BYTES = 2**56  # more than any address space, and far from where sums of sizes overflow
_PAGE = 4096  # threads' scratch areas lie this far apart, out of reach of each other's prefetchers


class FrameLayout:
    """Numbers the symbols and the faults as the code comes to use them."""

    arena_start = dims.symbol("·arena")  # in the workspace, after the scratch areas

    def __init__(self, plan: FusedGraph) -> None:
        self.plan = plan
        self.symbols: dict[str, int] = {}
        self.faults: dict[Fault, int] = {}
        self._shape_starts = [0, *itertools.accumulate(type.rank for type in (*plan.inputs, *plan.outputs))]

    def word(self, symbol: str) -> int:
        return self.symbols.setdefault(symbol, Word.SIZES + len(self.symbols))

    def capacity(self, slot: str) -> int:
        """The word for the bytes that an elastic slot holds. It only grows."""
        return self.word(f"{slot}·capacity")

    def fault(self, fault: Fault) -> int:
        for symbol in fault.symbols or ():
            self.word(symbol)
        return self.faults.setdefault(fault, Status.FIRST_FAULT + len(self.faults))

    def open(self, frame: Pointer) -> None:
        """Lets the function being defined use any symbol, at the value that it has on entry."""
        k.draft().resolve = lambda name: k.define(name, frame[self.word(name)])

    def report_shape(self, frame: Pointer, output: int) -> None:
        first = self._shape_starts[len(self.plan.inputs) + output]
        for at, size in enumerate(self.plan.outputs[output].shape, first):
            _shapes(frame)[at] = dims.maximum(size, 0)


def _shapes(frame: Pointer) -> Pointer:
    return Pointer(frame.view(ADDRESS)[Word.SHAPES], I64)


def measure(arena: Arena, scratch: Sequence[Dim], layout: FrameLayout) -> Function:
    plan = layout.plan

    @k.function("measure", [I64], returns=I64)
    def function(frame: Pointer) -> Dim:
        layout.open(frame)
        given = _solve(frame, layout)
        elastic = set(arena.elastic.values())
        guessed = [arena.most(size) for size in dict.fromkeys(scratch) if arena.is_elastic(size)]
        certain = [arena.most(size) for size in dict.fromkeys(scratch) if not arena.is_elastic(size)]
        refuse_overflow(
            [
                *(size for size in plan.sizes if dims.symbols(size) <= given),
                *(size for slot, sizes in arena.slots.items() if slot not in elastic for size in sizes),
                *certain,
            ]
        )
        for requirement in plan.requirements:
            with k.when(~k.holds(requirement.condition)):
                k.finish(layout.fault(requirement.fault))

        def room(sizes: Iterable[Dim | Reg], unit: int) -> Reg:
            largest = functools.reduce(k.maximum, sizes, k.index(0))
            return (k.minimum(largest, _MOST_BYTES) + (unit - 1)) & -unit

        def capacity(slot: str, guesses: Sequence[Dim]) -> list[Reg]:
            ceiling = k.index(arena.limits[CEILING])
            for guess in guesses:
                capped = k.select(_magnitude([guess]) < float(LARGEST), k.minimum(ceiling, _clipped(guess)), ceiling)
                frame[layout.capacity(slot)] = k.maximum(frame[layout.capacity(slot)], capped)
            return [frame[layout.capacity(slot)]] if guesses else []

        frame[Word.SCRATCH_BYTES] = each = room([*certain, *capacity(SCRATCH, guessed)], _PAGE)
        with k.when(each > _MOST_BYTES // MOST_THREADS):
            k.finish(Status.TOO_LARGE)
        frame[layout.word(*dims.symbols(layout.arena_start))] = start = each * frame[Word.THREADS]
        end = k.index(min(arena.fixed_bytes, _MOST_BYTES))
        for slot, sizes in arena.slots.items():
            frame[layout.word(slot)] = end
            end = k.minimum(end + room(capacity(slot, sizes) if slot in elastic else sizes, CACHE_LINE), _MOST_BYTES)
        with k.when(end >= _MOST_BYTES):
            k.finish(Status.TOO_LARGE)
        frame[Word.WORKSPACE_BYTES] = start + end
        for at in range(len(plan.outputs)):
            if at not in plan.late:
                layout.report_shape(frame, at)
        return Status.DONE

    return function


def _solve(frame: Pointer, layout: FrameLayout) -> set[str]:
    """Defines the inputs' symbols, checks every dimension against them, and returns their names."""
    declared = [size for type in layout.plan.inputs for size in type.shape]
    actual = [k.as_index(_shapes(frame)[at], name="size") for at in range(len(declared))]
    solved = dims.solve(declared, actual)
    if unknown := {name for size in declared for name in dims.symbols(size)} - solved.keys():
        raise UnsupportedError(
            f"the inputs' shapes do not tell the size {', '.join(sorted(unknown))}",
            remedy="Give the model fixed shapes (shapes=, --shape).",
        )
    for name, value in solved.items():
        frame[layout.word(name)] = value
        k.define(name, k.index(value))
    fits = k.holds(*dict.fromkeys(margin for size in declared for margin in bound_margins(size)))
    for size, given in zip(declared, actual):
        fits = k.both(fits, k.equal(k.index(size), given))
    with k.when(~fits):
        k.finish(Status.MISMATCH)
    return set(solved)


def make_room(needs: Sequence[tuple[str, Dim]], layout: FrameLayout, frame: Pointer) -> None:
    """Ends the run with a request for more, unless each of these elastic slots holds the size that goes with it."""
    refuse_overflow([size for _, size in needs])
    is_short = k.literal(False, BOOL)
    for slot, size in needs:
        held, needed = frame[layout.capacity(slot)], k.index(_clipped(size))
        # Room to spare keeps a size that creeps up from starting the run again every time.
        frame[layout.capacity(slot)] = k.select(needed > held, k.maximum(needed, held + held / 2), held)
        is_short |= needed > held
    with k.when(is_short):
        k.finish(Status.GROW)


def refuse_overflow(sizes: Sequence[Dim]) -> None:
    if sizes:
        with k.when(_magnitude(sizes) >= float(LARGEST)):
            k.finish(Status.TOO_LARGE)


def _clipped(size: Dim) -> Dim:
    return min(size, LARGEST) if isinstance(size, int) else size


def _magnitude(sizes: Iterable[Dim]) -> Reg:
    """One bound on these sizes and on all that computing them passes through, in floats, which do not wrap around.

    A quotient, minimum or maximum counts with its value as an integer, which is right if its operands fit.
    """
    largest: dict[dims.Monomial, int] = {}
    values: dict[dims.Atom, Reg] = {}

    def note(size: Dim, *, is_operand: bool) -> None:
        for atoms, factor in dims.terms(size).items():
            # An operand that is one factor may be any int64, as the end is in min(end, n).
            if not (is_operand and len(atoms) == len(dims.terms(size)) == factor == 1):
                largest[atoms] = max(largest.get(atoms, 0), min(abs(factor), LARGEST))
            for atom in (atom for atom in atoms if atom not in values):
                values[atom] = abs(k.as_reg(dims.from_terms({(atom,): 1}), F64))
                for operand in (atom.a, atom.b) if isinstance(atom, dims.Call) else ():
                    note(operand, is_operand=True)

    for size in sizes:
        note(size, is_operand=False)
    total = k.literal(0, F64)
    for atoms, factor in largest.items():
        total += functools.reduce(operator.mul, map(values.__getitem__, atoms), k.literal(float(factor), F64))
    return total
