"""Branches and loops over mutable tensors.

What a body writes to outer tensors becomes further results. A loop's body is first rehearsed, in a builder that is
thrown away, to learn which results vary and what it writes, so nested loops take exponential time and are limited.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from graphweld import ops
from graphweld.errors import Error, GraphError, UnsupportedError
from graphweld.formats import common, limits
from graphweld.formats.aten.scalars import Number, convert, python_dtype
from graphweld.formats.aten.tensors import Cell, Journal, Rows, Storage, Tensor, changing, new_list, reading, undone
from graphweld.formats.common.loops import changes_size
from graphweld.formats.common.sizes import defined_sizes
from graphweld.ir import Builder, Dim, Expr, TensorType, Value, current, dims
from graphweld.ir.types import BOOL

Arm = Callable[[], Sequence[Any]]
Body = Callable[[Any, Sequence[Any]], tuple[Any, Sequence[Any]]]  # (step, carried) -> (whether to go on, carried)

UNINITIALIZED = object()  # a result of the path on which the program will not use it

# A loop that cannot stay a loop is unrolled, up to about the size at which compiling it would take minutes.
_MOST_UNROLLED = 4096
ENDLESS = 2**31 - 1  # a `while` is printed as a loop of at least this many steps

_COUNTER = TensorType((), "int64")

_depth: ContextVar[int] = ContextVar("loops", default=0)


class Raised(GraphError):
    """The program raises an exception on the path being read."""


@dataclass(frozen=True, eq=False)
class _Slot:
    """A place in a nest of results whose value differs between paths."""

    type: TensorType
    is_tensor: bool


def _slot(x: Any) -> _Slot | None:
    if isinstance(x, Tensor):
        return _Slot(x.type, True)
    if isinstance(x, int | float | Expr | Number):
        return _Slot(TensorType((), python_dtype(x)), False)
    return x if isinstance(x, _Slot) else None


class _Nest(NamedTuple):
    kind: type
    plans: list[Any]


def _plan(a: Any, b: Any) -> Any:
    """What two paths' results have in common, with a `_Slot` wherever they differ. `a` may be an earlier plan."""
    if a is b or (isinstance(a, int | float | str | Expr) and a == b):
        return a
    if a is UNINITIALIZED or b is UNINITIALIZED:
        other = b if a is UNINITIALIZED else a
        if isinstance(other, _Nest):
            return other
        if isinstance(other, list | tuple):
            return _Nest(type(other), [_plan(item, UNINITIALIZED) for item in reading(other)])
        return _slot(other) or other
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        kind, items = (a.kind, a.plans) if isinstance(a, _Nest) else (type(a), reading(a))
        if len(items) == len(reading(b)):
            return _Nest(kind, [_plan(x, y) for x, y in zip(items, reading(b))])
    elif (first := _slot(a)) and (second := _slot(b)) and first.is_tensor == second.is_tensor:
        return first
    raise UnsupportedError(
        f"a result is {a!r} on one path and {b!r} on another", remedy="Give fixed shapes, or make the paths agree."
    )


def _varying(plan: Any, result: Any) -> Iterator[tuple[_Slot, Any]]:
    if isinstance(plan, _Slot):
        yield plan, result
    elif isinstance(plan, _Nest):
        items = [result] * len(plan.plans) if result is UNINITIALIZED else reading(result)
        for inner, item in zip(plan.plans, items):
            yield from _varying(inner, item)


def _values(plan: Any, result: Any) -> list[Value]:
    def value(slot: _Slot, x: Any) -> Value:
        if x is UNINITIALIZED:
            return ops.full(slot.type.shape, 0, slot.type.dtype)
        return x.value if slot.is_tensor else convert(x, slot.type.dtype)

    return [value(slot, x) for slot, x in _varying(plan, result)]


def _filled(plan: Any, values: Iterator[Value]) -> Any:
    if isinstance(plan, _Slot):
        return (Tensor if plan.is_tensor else Number)(next(values))
    if isinstance(plan, _Nest):
        items = [_filled(inner, values) for inner in plan.plans]
        return new_list(items) if plan.kind is list else tuple(items)
    return plan


def _link(plan: Any, results: Any, sources: Any) -> None:
    """Records that each result may be the very tensor that `sources` has in its place, and so may other results."""
    for (_, result), (_, source) in zip(_varying(plan, results), _varying(plan, sources)):
        if isinstance(source, Tensor):
            result.storage.may_alias(source.storage)


def _written(*journals: Journal) -> list[Storage]:
    """The storages that were written, after spoiling those whose content became unknown."""
    changes = [change for journal in journals for change in journal.storages.items()]
    for storage, content in changes:
        if content is None:
            storage.assign(None)
    return list(dict.fromkeys(storage for storage, _ in changes if storage.content is not None))


def _assign(storages: Sequence[Storage], values: Iterator[Value]) -> None:
    for storage in storages:
        storage.assign(ops.relabel(next(values), storage.value.shape))


def branch(condition: bool | Number, then: Arm, otherwise: Arm) -> Sequence[Any]:
    if not isinstance(condition, Number):
        return then() if condition else otherwise()
    traces = []
    for arm, other, avoided in ((then, otherwise, ~condition.value), (otherwise, then, condition.value)):
        try:
            with Builder(current()) as builder, undone() as journal:
                traces.append((builder, tuple(arm()), journal))
        except Raised as raised:
            ops.check(avoided, raised.problem)
            return other()
    cells = {id(items): items for _, _, journal in traces for items, _ in journal.lists.values()}
    if not all(isinstance(cell, Cell) for cell in cells.values()):
        raise UnsupportedError("a branch that depends on data changes a list", remedy="Return tensors from it instead.")
    # The attributes that either arm assigns to are further results.
    traces = [
        (builder, (results, *(journal.lists.get(key, (cell, cell))[1][0] for key, cell in cells.items())), journal)
        for builder, results, journal in traces
    ]
    (_, first, one), (_, second, two) = traces
    plan, written = _plan(first, second), _written(one, two)

    def finished(builder: Builder, results: Sequence[Any], journal: Journal) -> list[Value]:
        with builder, undone():
            for storage, content in journal.storages.items():
                storage.assign(content)
            return [*_values(plan, results), *(storage.value for storage in written)]

    values = iter(ops.branch.join(condition.value, [trace[0] for trace in traces], [finished(*t) for t in traces]))
    results = _filled(plan, values)
    _assign(written, values)
    for sources in (first, second):
        _link(plan, results, sources)
    for cell, value in zip(cells.values(), results[1:]):
        changing(cell)[0] = value
    return results[0]


def loop(count: Dim, condition: bool | Number, initial: Sequence[Any], body: Body) -> Sequence[Any]:
    """Runs `body` while the condition holds, at most `count` times."""
    if condition is False or count == 0:
        return initial
    limits.LOOP_DEPTH.check(_depth.get() + 1, "nested loops")
    token = _depth.set(_depth.get() + 1)
    try:
        return _loop(count, condition, initial, body)
    finally:
        _depth.reset(token)


def _loop(count: Dim, condition: bool | Number, initial: Sequence[Any], body: Body) -> Sequence[Any]:
    is_fixed = condition is True and isinstance(count, int)
    try:
        shape = _LoopShape(tuple(initial), body)
    except Error:
        if not is_fixed or (results := _unrolled(count, initial, body)) is None:
            raise
        return results
    if is_fixed and shape.is_better_unrolled and (results := _unrolled(count, initial, body)) is not None:
        return results
    return shape.trace(count, condition)


def _unrolled(count: Any, initial: Sequence[Any], body: Body) -> Sequence[Any] | None:
    """The loop's results by plain repetition, or None if it is too long or its length depends on data."""

    def repeat() -> Sequence[Any] | None:
        carried = initial
        for step in range(min(count, _MOST_UNROLLED)):
            again, carried = body(step, carried)
            if isinstance(again, Number):
                return None
            if not again:
                return carried
        return carried if count <= _MOST_UNROLLED else None

    with Builder(current()), undone():
        if _MOST_UNROLLED < count < ENDLESS or repeat() is None:
            return None
    return repeat()


class _LoopShape:
    """What a loop carries, writes and appends, found by tracing it until that stops growing."""

    def __init__(self, initial: tuple[Any, ...], body: Body) -> None:
        self.initial, self.body = initial, body
        self.plan: Any = _Nest(tuple, list(initial))
        self.resized: set[tuple[_Slot, int]] = set()  # the axes whose size a step changes
        while True:
            with Builder(current()) as scratch, undone() as self.journal:
                slots, counter = [slot for slot, _ in _varying(self.plan, initial)], scratch.parameter(_COUNTER)
                parameters = [scratch.parameter(self._type_inside(slot, counter)) for slot in slots]
                self.given = _filled(self.plan, iter(parameters))
                self.again, self.following = body(Number(counter), self.given)
                self.plan = _plan(self.plan, tuple(self.following))
                pairs = list(_varying(self.plan, self.following))
            resized = set(_resized(pairs, defined_sizes(scratch)))
            if len(pairs) == len(slots) and resized <= self.resized:
                break
            self.resized |= resized
        given = [x for _, x in _varying(self.plan, self.given)]
        self.overwrites = any(isinstance(x, Tensor) and x.storage.content is not v for x, v in zip(given, parameters))
        self.appended = [(items, self._appended(items, after)) for items, after in self.journal.lists.values()]
        has_tensors = self.journal.storages or self.appended or any(slot.is_tensor for slot in slots)
        defines_sizes = any(node.op is ops.define_size for node in scratch.nodes)
        self.is_better_unrolled = self.overwrites or defines_sizes or not has_tensors

    def _type_inside(self, slot: _Slot, counter: Value) -> TensorType:
        sizes = enumerate(slot.type.shape)
        shape = [ops.define_size(counter) if (slot, axis) in self.resized else size for axis, size in sizes]
        return TensorType(shape, slot.type.dtype)

    def _appended(self, before: list[Any], after: list[Any]) -> Tensor:
        if isinstance(before, Cell):
            remedy = "Give it a fixed length, or assign to the attribute after the loop."
            raise UnsupportedError("a loop of variable length assigns to an attribute", remedy=remedy)
        last = after[-1] if len(after) == len(before) + 1 else None
        is_stable = isinstance(last, Tensor) and last.storage not in self.journal.storages and not self.overwrites
        if last is None or not is_stable or id(before) in self.journal.read_lists:
            raise UnsupportedError(
                "a loop of variable length may only append one new tensor to a list on each step",
                remedy="Give it a fixed length.",
            )
        return last

    def trace(self, count: Dim, condition: bool | Number) -> Sequence[Any]:
        plan = self.plan
        start = _values(plan, self.initial)
        if self.overwrites:  # the first step would write to the initial tensors themselves
            for _, x in _varying(plan, self.initial):
                if isinstance(x, Tensor) and x.storage.content is not None:
                    self.journal.storages[x.storage] = None
        written = _written(self.journal)
        start += [storage.value for storage in written]

        def step(index: Value, carried: list[Value]) -> tuple[Value, list[Value], list[Value]]:
            with undone():
                values = iter(carried)
                given = _filled(plan, values)
                _assign(written, values)
                _link(plan, given, self.initial)
                again, following = self.body(Number(index), given)
                state = [*_values(plan, following), *(storage.value for storage in written)]
                return convert(again, BOOL), state, [items[-1].value for items, _ in self.appended]

        is_endless = isinstance(count, int) and count >= ENDLESS
        is_counted = condition is True and self.again is True and not is_endless
        if is_counted and not self.resized:
            final, stacks = ops.scan(lambda index, carried, _: step(index, carried)[1:], dims.maximum(count, 0), start)
        else:
            limit = None if is_endless else dims.maximum(count, 0)
            final, stacks = (common.while_loop if self.resized else ops.while_loop)(
                step, convert(condition, BOOL), start, limit
            )
        values = iter(final)
        results = _filled(plan, values)
        _assign(written, values)
        for (items, row), stack in zip(self.appended, stacks):
            changing(items).append(Rows(Tensor(stack)))
            items[-1].stacked.storage.may_alias(row.storage)
        _link(plan, self.given, self.initial)
        _link(plan, results, self.following)
        if not (is_counted and dims.proves(count - 1)):
            _link(plan, results, self.initial)
        return results


def _resized(pairs: Sequence[tuple[_Slot, Any]], local: frozenset[str]) -> Iterator[tuple[_Slot, int]]:
    for slot, result in pairs:
        if isinstance(result, Tensor):
            if (slot.type.rank, slot.type.dtype) != (result.type.rank, result.dtype):
                raise UnsupportedError(f"a loop turns {slot.type} into {result.type}", remedy="Give it a fixed length.")
            sizes = enumerate(zip(slot.type.shape, result.shape))
            yield from ((slot, axis) for axis, (old, new) in sizes if changes_size(old, new, local))
