"""Restating formulas over fewer axes. Until a kernel is finished, its formula names buffers and not operands."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from graphweld.fusion.buffers import Address
from graphweld.fusion.formula import Formula, Operand, Reduction, Term
from graphweld.fusion.indices import Axis, typical, unflatten
from graphweld.ir import Dim, dims


def with_buffers(formula: Formula, operands: Sequence[Operand]) -> Formula:
    """The inverse of `extract`."""

    def resolved(item: Any) -> Any:
        if item.operand is None:
            return item
        if isinstance(operand := operands[item.operand], Address):
            return item._replace(operand=operand.buffer, offset=operand.offset + item.offset)
        return item._replace(operand=operand)

    return Formula(formula.axes, tuple(map(resolved, formula.terms)), tuple(map(resolved, formula.stores)))


def along(length: Dim) -> Axis:
    """The axis of all reductions of this length, and of the rows that they reduce. Sharing it lets them share loops."""
    return Axis(f"·along {length}", length)


def counters(axes: Sequence[Axis], flat: Dim) -> dict[str, Dim]:
    """The place on these axes of the point whose number is `flat`."""
    return dict(zip(dict(axes), unflatten(flat, [axis.extent for axis in axes])))


def flat_index(axes: Iterable[Axis]) -> Dim:
    index: Dim = 0
    for axis in axes:
        index = index * axis.extent + axis.counter
    return index


def points(axes: Iterable[Axis]) -> Dim:
    return dims.product(axis.extent for axis in axes)


def substituted(formula: Formula, axes: Sequence[Axis], values: Mapping[str, Dim]) -> Formula:
    changed = formula.with_loops(lambda same: same, dict(values))
    return Formula(tuple(axes), changed.terms, changed.stores)


def with_own_picks(formula: Formula, number: int) -> Formula:
    """Gives the picks names that no formula with another number has."""
    picks = {term.detail: Axis(f"{term.detail}.{number}", term.offset) for term in formula.terms if term.op == "pick"}
    terms = tuple(
        term._replace(detail=picks[term.detail].name) if term.op == "pick" else term for term in formula.terms
    )
    values = {old: new.counter for old, new in picks.items()}
    return substituted(Formula((), terms, formula.stores), formula.axes, values)


def in_memory_order(formula: Formula, axes: Sequence[Axis] | None = None) -> list[Axis]:
    """The axes as the first result lies, outermost first."""
    axes = formula.axes if axes is None else axes
    return sorted((x for x in axes if x.extent != 1), key=lambda x: -abs(stride(formula.stores[0].offset, x)))


def flattened(formula: Formula, axes: Sequence[Axis]) -> Formula:
    """The formula over other axes with as many points, and with one axis for each reduction."""
    values = counters(in_memory_order(formula), flat_index(axes))
    for reduction in formula.reductions:
        values |= counters(reduction.axes, along(points(reduction.axes)).counter)

    def merged(term: Term) -> Term:
        if term.op != "reduction":
            return term
        return term._replace(detail=Reduction(term.detail.kind, (along(points(term.detail.axes)),)))

    return substituted(Formula((), tuple(map(merged, formula.terms)), formula.stores), axes, values)


def stride(offset: Dim, axis: Axis) -> int:
    """How far an axis's first step moves an offset, at typical sizes."""
    start = {name: 0 if name.startswith("·") else typical(dims.symbol(name)) for name in dims.symbols(offset)}
    return dims.evaluate(offset, start | {axis.name: 1}) - dims.evaluate(offset, start)
