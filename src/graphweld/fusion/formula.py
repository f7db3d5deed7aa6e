"""What a fused kernel computes at one point of its loops, as plain data. Equal formulas compile once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from graphweld.fusion.buffers import Address, Buffer
from graphweld.fusion.faults import Fault
from graphweld.fusion.indices import Axis
from graphweld.ir import Dim, DType, Expr, dims

Operand = Address | Fault


class Term(NamedTuple):
    """One value. `op` is an elementwise operation's name, or one of these:

    literal      the number whose bytes are `detail`
    index        `offset` as an integer
    holds        whether the guards hold
    load         element `offset` of `operand`, which is not touched unless the guards hold
    pick         its argument, which fails with `operand` unless it is below `offset`; defines the symbol `detail`
    nonzero      its argument, which fails with `operand` if it is 0
    saturate     its first argument clamped between two literals, or a third if it is NaN
    convert      a float that fits, truncated to an integer
    after        its first argument, once the others have been checked
    reduction    its argument combined over more loops, where the guards hold; `detail` is a `Reduction`
    contraction  the element of the contraction whose epilogue this is
    entropy      its argument, or else the call's random bits, mixed with `offset`
    """

    op: str
    dtype: DType
    args: tuple[int, ...] = ()  # earlier terms
    offset: Dim = 0
    guards: tuple[Dim, ...] = ()  # each holds if it is not negative
    operand: Any = None  # a buffer or a fault while tracing, and then its number among the kernel's operands
    detail: Any = None


class Reduction(NamedTuple):
    kind: str
    axes: tuple[Axis, ...]


class Store(NamedTuple):
    operand: Any
    offset: Dim
    term: int
    kind: str = "set"  # or how to combine with what is there


@dataclass(frozen=True)
class Formula:
    axes: tuple[Axis, ...]
    terms: tuple[Term, ...]
    stores: tuple[Store, ...]

    @cached_property
    def reductions(self) -> list[Reduction]:
        return [term.detail for term in self.terms if term.op == "reduction"]

    @cached_property
    def extents(self) -> dict[str, Dim]:
        """Of every loop, those of reductions included."""
        return dict(self.axes) | {name: extent for reduction in self.reductions for name, extent in reduction.axes}

    @cached_property
    def needs(self) -> list[frozenset[str]]:
        """For each term, the loops with which it varies."""
        meaning = {name: frozenset([name]) for name in self.extents}
        needs: list[frozenset[str]] = []
        for term in self.terms:
            names = (name for dim in (term.offset, *term.guards) for name in dims.symbols(dim) if name in meaning)
            need = frozenset[str]().union(*(needs[arg] for arg in term.args), *(meaning[name] for name in names))
            if term.op == "contraction":
                need = frozenset(axis.name for axis in self.axes)
            if term.op == "pick":
                meaning[term.detail] = need
            needs.append(need - {name for name, _ in term.detail.axes} if term.op == "reduction" else need)
        return needs

    def indices(self) -> Iterator[Dim]:
        for term in self.terms:
            yield from (term.offset, *term.guards)
        yield from (store.offset for store in self.stores)

    def renamed(self, names: Mapping[str, Expr]) -> Formula:
        """The formula with other symbols for these sizes."""

        def changed(item: Any) -> Any:
            if isinstance(item, tuple):
                parts = map(changed, item)
                return item._make(parts) if hasattr(item, "_make") else tuple(parts)
            return dims.renamed(item, names) if isinstance(item, Expr) else item

        return Formula(*changed((self.axes, self.terms, self.stores)))

    def with_loops(self, change: Callable[[tuple[Axis, ...]], tuple[Axis, ...]], values: dict[str, Dim]) -> Formula:
        """The formula with each list of loops changed, given the old counters' values in terms of the new."""

        def changed(term: Term) -> Term:
            detail = Reduction(term.detail.kind, change(term.detail.axes)) if term.op == "reduction" else term.detail
            guards = tuple(dims.substitute(guard, values) for guard in term.guards)
            return term._replace(offset=dims.substitute(term.offset, values), guards=guards, detail=detail)

        stores = tuple(store._replace(offset=dims.substitute(store.offset, values)) for store in self.stores)
        return Formula(change(self.axes), tuple(map(changed, self.terms)), stores)


def extract(
    axes: Sequence[Axis], terms: Sequence[Term], stores: Sequence[Store], operands: dict[Operand, int]
) -> Formula:
    """The formula of just these stores. Its buffers and faults are numbered, and added to `operands`."""
    live = {store.term for store in stores}
    for at in reversed(range(len(terms))):
        if at in live:
            live.update(terms[at].args)
    numbers = {old: new for new, old in enumerate(sorted(live))}
    local = {axis.name for axis in axes}
    for term in (terms[at] for at in live):
        local.update([term.detail] if term.op == "pick" else dict(term.detail.axes) if term.op == "reduction" else ())

    def numbered(item: Any) -> Any:
        operand, index = item.operand, item.offset
        if isinstance(operand, Buffer):
            # The part of an offset that no loop changes moves into the pointer, so that more kernels come out equal.
            fixed = {
                atoms: n for atoms, n in dims.terms(index).items() if all(local.isdisjoint(a.symbols) for a in atoms)
            }
            operand = Address(operand, dims.from_terms(fixed))
            index -= operand.offset
        return (
            item
            if operand is None
            else item._replace(operand=operands.setdefault(operand, len(operands)), offset=index)
        )

    return Formula(
        tuple(axes),
        tuple(numbered(terms[at])._replace(args=tuple(numbers[arg] for arg in terms[at].args)) for at in numbers),
        tuple(numbered(store)._replace(term=numbers[store.term]) for store in stores),
    )
