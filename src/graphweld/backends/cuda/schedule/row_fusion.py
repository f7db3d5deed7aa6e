"""Kernels that work on the same rows become one: a softmax, a norm, or attention with both of its products.

A later kernel takes the earlier ones' terms in place of loading their results. If a row fits a tile, all of it stays in
registers. A longer one is computed again in each pass over it, so that attention's scores are never stored. Only index
arithmetic is consulted, so it does not matter how the source spelled the softmax or the mask.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphweld.backends.cuda.schedule.formulas import along, flattened, points, substituted, with_own_picks
from graphweld.backends.cuda.schedule.products import DEPTH
from graphweld.backends.cuda.schedule.specs import is_dot
from graphweld.fusion.buffers import Buffer
from graphweld.fusion.formula import Formula, Store
from graphweld.fusion.indices import Axis, typical
from graphweld.fusion.terms import Terms
from graphweld.ir import Dim
from graphweld.ir.types import FLOATS

LONGEST = 12  # kernels

_WIDEST_HEAD = 256  # features, which must fit one tile
_LONG_ROW, _MANY_ROWS = 1 << 14, 64  # a few rows longer than this are better shared among many programs
_MOST_TERMS = 600


def fuse_rows(
    formulas: Sequence[Formula], is_needed: Callable[[Buffer, list[int]], bool]
) -> tuple[Formula, list[int]] | None:
    """One formula for the first and some that follow, and their numbers. Any between those can run before them.

    `is_needed` says whether any kernel but those uses a buffer.
    """
    if not (group := _start(formulas[0])):
        return None
    members, is_attention = [0], _is_product(formulas[0])
    for at, formula in enumerate(formulas[1:], 1):
        if is_attention and group.is_apart_from(formula):  # a mask, or the values
            continue
        if (_is_product(formula) and not is_attention) or not (member := group.restated(formula)):
            break
        if not group.absorb(member):
            break
        members.append(at)
        if _is_product(formula):
            break
    has_softmax = any(term.op == "reduction" and not is_dot(term) for term in group.terms)
    if len(members) == 1 or not has_softmax or is_attention != _is_product(formulas[members[-1]]):
        return None
    stores = tuple(store for buffer, store in group.stores.items() if is_needed(buffer, members))
    whole = Formula(tuple(group.axes), tuple(group.terms), stores)
    dots = [whole.needs[term.args[0]] for term in whole.terms if is_dot(term)]
    return (whole, members) if stores and all(group.rows[-1].name in need for need in dots) else None


def _is_product(formula: Formula) -> bool:
    return any(map(is_dot, formula.terms))


def _is_narrow(size: Dim, formula: Formula) -> bool:
    is_plain = all(not term.guards for term in formula.terms if term.op == "after")
    return (
        is_plain and size in range(_WIDEST_HEAD + 1) and all(x.dtype in FLOATS for x in filter(is_dot, formula.terms))
    )


def _start(formula: Formula) -> _Group | None:
    if _is_product(formula):
        *rows, column = formula.axes
        if not _is_narrow(formula.extents[DEPTH], formula):
            return None
        group = _Group(rows, along(column.extent))
        first = substituted(formula, group.axes, {column.name: group.column.counter})
    else:
        lengths = {points(reduction.axes) for reduction in formula.reductions}
        count = points(formula.axes)
        if len(lengths) != 1 or (typical(*lengths) > _LONG_ROW and typical(count) < _MANY_ROWS):
            return None
        group = _Group([Axis("·row", count)], along(*lengths))
        first = flattened(formula, group.rows)
    return group if group.absorb(first) else None


class _Group(Terms):
    def __init__(self, rows: Sequence[Axis], column: Axis) -> None:
        super().__init__()
        self.rows, self.column, self.axes = rows, column, [*rows, column]
        self.stores: dict[Buffer, Store] = {}
        self._loaded: set[Buffer] = set()

    def restated(self, formula: Formula) -> Formula | None:
        """The formula over the group's axes, if it has as many points as its rows, or as all their elements."""
        if _is_product(formula):
            *rows, features = formula.axes
            fits = rows == self.rows and formula.extents[DEPTH] == self.column.extent
            if not fits or not _is_narrow(features.extent, formula):
                return None
            return formula.with_loops(
                lambda axes: tuple(self.column if axis.name == DEPTH else axis for axis in axes),
                {DEPTH: self.column.counter},
            )
        count, lengths = points(formula.axes), {points(reduction.axes) for reduction in formula.reductions}
        if count == points(self.rows) and lengths <= {self.column.extent}:
            return flattened(formula, self.rows)
        return flattened(formula, self.axes) if count == points(self.axes) and not lengths else None

    def is_apart_from(self, formula: Formula) -> bool:
        read, written = {term.operand for term in formula.terms}, {store.operand for store in formula.stores}
        return read.isdisjoint(self.stores) and written.isdisjoint(self._loaded.union(self.stores))

    def absorb(self, formula: Formula) -> bool:
        """Takes it in, if it reads the group's results only where the group has them, and overwrites nothing."""
        loads = [term for term in formula.terms if term.op == "load"]
        passed = [term for term in loads if term.operand in self.stores]
        loaded = self._loaded | {term.operand for term in loads}
        written = [store.operand for store in formula.stores]
        is_new = len(set(written)) == len(written) and loaded.union(self.stores).isdisjoint(written)
        is_local = all(term.offset == self.stores[term.operand].offset for term in passed)
        if not (is_new and is_local and (passed or not self.stores)) or len(self.terms) > _MOST_TERMS:
            return False
        formula, numbers = with_own_picks(formula, len(self.terms)), list[int]()
        for term in formula.terms:
            if term.op == "load" and term.operand in self.stores:
                numbers.append(self.stores[term.operand].term)
            else:
                numbers.append(self.put(term._replace(args=tuple(numbers[arg] for arg in term.args))))
        self.stores |= {store.operand: store._replace(term=numbers[store.term]) for store in formula.stores}
        self.axes += [axis for axis in formula.axes if axis not in self.axes]
        self._loaded = loaded
        return True
