"""A kernel under construction: the values that it computes, and the point of its loops at which it has each."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from graphweld.fusion.buffers import Address, Buffer
from graphweld.fusion.contractions import Contraction
from graphweld.fusion.formula import Operand, Store, Term, extract
from graphweld.fusion.indices import Axis, Guards
from graphweld.fusion.steps import Launch, Map
from graphweld.fusion.tracing import Environment, Tracer
from graphweld.ir import Dim, Node, Shape, Value, dims


class Elsewhere(Exception):
    """A kernel would need one of its own results from another point of its loops."""


class Part:
    """One loop nest of a group. A contraction has one for each range of columns that its epilogue treats alike."""

    def __init__(self, group: Group, axes: Sequence[Axis], start: Dim = 0) -> None:
        self.group, self.axes, self.start = group, tuple(axes), start
        self.tracer = Tracer(group.env, self._is_local)
        self.stores: list[Store] = []

    def point_of(self, value: Value) -> Shape:
        """The element of one of the group's values that this part has at hand."""
        owner, index = self.group.points[value]
        if owner is self:
            return index
        column = {owner.axes[-1].name: self.axes[-1].counter + self.start - owner.start}
        return tuple(dims.substitute(at, column) for at in index)

    def _is_local(self, value: Value, index: Shape, guards: Guards) -> bool:
        if value in self.group.points and (guards or index != self.point_of(value)):
            raise Elsewhere
        return value in self.group.points


@dataclass(eq=False)
class Group:
    env: Environment
    position: int  # in the order of execution
    contraction: Contraction | None = None
    operands: Sequence[Address] = ()  # the contraction's own
    is_serial: bool = False
    ordered: int = 0  # how many leading axes must run in order
    parts: list[Part] = field(default_factory=list)
    points: dict[Value, tuple[Part, Shape]] = field(default_factory=dict)
    nodes: dict[Node, None] = field(default_factory=dict)

    def add_part(self, axes: Sequence[Axis], start: Dim = 0) -> Part:
        self.parts.append(Part(self, axes, start))
        self.parts[-1].tracer.contraction = self.parts[0].tracer.contraction
        return self.parts[-1]

    def columns(self, start: Dim, count: Dim) -> Part:
        """The part of a contraction's epilogue for this range of columns."""
        for part in self.parts:
            if (part.start, part.axes[-1].extent) == (start, count):
                return part
        return self.add_part([*self.parts[0].axes[:-1], Axis(f"·column{len(self.parts)}", count)], start)

    def terms(self) -> Iterator[Term]:
        return (term for part in self.parts for term in part.tracer.terms)

    @property
    def size(self) -> int:
        return sum(len(part.tracer.terms) for part in self.parts)

    @property
    def has_reductions(self) -> bool:
        return any(term.op == "reduction" for term in self.terms())

    def finish(self, read_later: Collection[Buffer]) -> Launch | None:
        """The kernel, without the stores that nothing needs. None if that is all of them."""
        # A contraction's own operands keep their numbers even if two are one address.
        operands: dict[Operand, int] = {
            Address(Buffer(own.buffer.dtype, 0)): at for at, own in enumerate(self.operands)
        }
        formulas = [
            (part.start, extract(part.axes, part.tracer.terms, stores, operands))
            for part in self.parts
            if (stores := [store for store in part.stores if store.operand.is_pinned or store.operand in read_later])
        ]
        if not formulas:
            return None
        listed = [*self.operands, *list(operands)[len(self.operands) :]]
        if self.contraction:
            return Launch(dataclasses.replace(self.contraction, epilogue=tuple(formulas)), listed, list(self.nodes))
        return Launch(Map(formulas[0][1], self.is_serial, self.ordered), listed, list(self.nodes))
