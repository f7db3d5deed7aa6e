"""Sizes at run time: the frame's words for symbols, and `measure`, which works them out from the inputs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from graphweld import loops as k
from graphweld.errors import UnsupportedError
from graphweld.ir import Dim, dims
from graphweld.ir.arguments import bound_margins
from graphweld.ir.types import F64, I64
from graphweld.kernels.frame import Status, Word
from graphweld.loops import ADDRESS, Function, Pointer, Reg
from graphweld.schedule.arena import Arena
from graphweld.schedule.faults import Fault
from graphweld.schedule.machine import CACHE_LINE
from graphweld.schedule.steps import Plan

_MOST_BYTES = 2.0**56  # more than any address space, and far from where sums of sizes overflow
_PAGE = 4096  # threads' scratch areas lie this far apart, out of reach of each other's prefetchers


class FrameLayout:
    """Numbers the symbols and the faults as the code comes to use them."""

    arena_start = dims.symbol("·arena")  # in the workspace, after the scratch areas

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.symbols: dict[str, int] = {}
        self.faults: dict[Fault, int] = {}

    def word(self, symbol: str) -> int:
        return self.symbols.setdefault(symbol, Word.SIZES + len(self.symbols))

    def fault(self, fault: Fault) -> int:
        for symbol in fault.symbols or ():
            self.word(symbol)
        return self.faults.setdefault(fault, Status.FIRST_FAULT + len(self.faults))

    def open(self, frame: Pointer) -> None:
        """Lets the function being defined use any symbol, at the value that it has on entry."""
        k.draft().resolve = lambda name: k.define(name, frame[self.word(name)])

    def report_shape(self, frame: Pointer, output: int) -> None:
        first = sum(type.rank for type in (*self.plan.inputs, *self.plan.outputs[:output]))
        for at, size in enumerate(self.plan.outputs[output].shape, first):
            _shapes(frame)[at] = dims.maximum(size, 0)


def _shapes(frame: Pointer) -> Pointer:
    return Pointer(frame.view(ADDRESS)[Word.SHAPES], I64)


def measure(arena: Arena, scratch: Sequence[Dim], layout: FrameLayout) -> Function:
    plan = layout.plan

    @k.function("measure", [I64], returns=I64)
    def function(frame: Pointer) -> Dim:
        layout.open(frame)
        _solve(frame, layout)
        for requirement in plan.requirements:
            with k.when(~k.holds(requirement.condition)):
                k.finish(layout.fault(requirement.fault))

        def room(sizes: Sequence[Dim], unit: int) -> Reg:
            largest = k.index(0)
            for size in sizes:
                _refuse_if_huge(size)
                largest = k.maximum(largest, size)
            return (largest + (unit - 1)) & -unit

        each = room([arena.most(size) for size in dict.fromkeys(scratch)], _PAGE)
        frame[Word.SCRATCH_BYTES] = each
        frame[layout.word(*dims.symbols(layout.arena_start))] = start = each * frame[Word.THREADS]
        end = k.index(arena.fixed_bytes)
        for slot, sizes in arena.slots.items():
            frame[layout.word(slot)] = end
            end = k.minimum(end + room(sizes, CACHE_LINE), int(_MOST_BYTES))
        frame[Word.WORKSPACE_BYTES] = start + end
        for at, type in enumerate(plan.outputs):
            if at not in plan.late:
                _refuse_if_huge(type.size)
                layout.report_shape(frame, at)
        return Status.DONE

    return function


def _solve(frame: Pointer, layout: FrameLayout) -> None:
    """Defines the inputs' symbols, and checks every dimension against them."""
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


def _refuse_if_huge(size: Dim) -> None:
    if not isinstance(size, int) or size > _MOST_BYTES:
        with k.when(_magnitude(size) > _MOST_BYTES):
            k.finish(Status.TOO_LARGE)


def _magnitude(size: Dim) -> Reg:
    """A bound on a size and on all that computing it passes through, in floats, which do not wrap around."""
    total = k.literal(0, F64)
    for atoms, factor in dims.terms(size).items():
        factors = [
            _magnitude(atom.a) + _magnitude(atom.b) * float(atom.function != "//")
            if isinstance(atom, dims.Call)
            and any(len(atoms) > 1 for side in (atom.a, atom.b) for atoms in dims.terms(side))
            else abs(k.as_reg(dims.from_terms({(atom,): 1}), F64))
            for atom in atoms
        ]
        total += functools.reduce(operator.mul, factors, k.literal(float(abs(factor)), F64))
    return total
