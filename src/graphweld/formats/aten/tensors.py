"""Mutable, aliasing tensors on top of pure values.

A `Tensor` is a `Storage` seen through a chain of views, each remembered as the node that first computed it. Reading
replays the chain on the storage's current value. Writing runs it backwards and gives the storage a new value, which
every alias then sees.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from graphweld import ops
from graphweld.errors import GraphError, UnsupportedError
from graphweld.formats.aten import layout
from graphweld.ir import Dim, DType, Node, Shape, Value, current
from graphweld.ir.copying import copy_node

_VIEWS = (ops.reshape, ops.transpose, ops.slice, ops.broadcast, ops.gather, ops.stop_gradient)
_clock = itertools.count()

# A view and those before it. Aliases share their links, so a long chain of views costs linear time and memory.
_Link = tuple[Node, "_Link"] | None


class Storage:
    """A block of memory. Its content is None once a write to one of its `possible_aliases` has made that unknown."""

    def __init__(self, value: Value) -> None:
        self.content: Value | None = value
        self.born = next(_clock)
        self.possible_aliases: list[Storage] = []

    @property
    def value(self) -> Value:
        if self.content is None:
            raise UnsupportedError(
                "whether an in-place write reaches this tensor depends on the path taken through a branch or loop, "
                "or on a view as another type",
                remedy="Clone the tensor before the branch, loop or view, or write out of place.",
            )
        return self.content

    def assign(self, content: Value | None) -> None:
        for journal in _journals.get():
            if self.born < journal.opened:
                journal.storages.setdefault(self, self.content)
        self.content = content

    def may_alias(self, other: Storage) -> None:
        for alias in (other, *other.possible_aliases):
            if alias is not self and alias not in self.possible_aliases:
                self.possible_aliases.append(alias)
                alias.possible_aliases.append(self)


class Tensor:
    """What a PyTorch program holds. A `wrapped` one is a Python number that a tracer recorded as a tensor."""

    def __init__(self, value: Value, strides: Shape | None = None, *, wrapped: bool = False) -> None:
        self.storage = Storage(value)
        self._last_view: _Link = None
        self.type = value.type
        self.strides: Shape | None = strides or layout.dense(value.shape)
        self.wrapped = wrapped
        self._home = current()
        self._seen = value, value  # a content of the storage, and this view of it

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def is_view(self) -> bool:
        return self._last_view is not None

    @property
    def views(self) -> list[Node]:
        views, link = [], self._last_view
        while link:
            view, link = link
            views.append(view)
        return views[::-1]

    @property
    def value(self) -> Value:
        content, value = self._seen
        if content is not self.storage.value:
            value = _replay(self.storage.value, self.views)[-1]
            if current() is self._home:  # a value made in a nested region is of no use outside it
                self._seen = self.storage.value, value
        return value

    def view(self, source: Value, result: Value) -> Tensor:
        """An alias whose value is `result`, which views have just made from `source`, this tensor's value."""
        chain = _chain(source, result)
        alias = Tensor(result)
        alias.storage, alias._last_view, alias.strides = self.storage, self._last_view, self.strides
        alias._seen = self.storage.value, result
        for node in chain:
            alias._last_view, alias.strides = (node, alias._last_view), layout.after(node, alias.strides)
        return alias

    def standing_for(self, *originals: Tensor) -> Tensor:
        """This copy, in place of a view that no chain expresses. A write to either side makes the other unreadable."""
        for original in originals:
            self.storage.may_alias(original.storage)
        return self

    def become(self, alias: Tensor) -> None:
        """Changes this handle's shape in place, as `unsqueeze_` does."""
        if current() is not self._home:
            raise UnsupportedError("a branch or loop reshapes an outer tensor in place", remedy="Do it out of place.")
        vars(self).update(vars(alias))

    def write(self, value: Value) -> None:
        value = ops.broadcast(ops.cast(value, self.dtype), self.shape)
        content = _put_back(self.storage.value, self.views, value)
        self.storage.assign(content)
        for alias in self.storage.possible_aliases:
            alias.assign(None)
        if current() is self._home:
            self._seen = content, value

    def __repr__(self) -> str:
        return str(self.type)


@dataclass(frozen=True, eq=False)
class Complex:
    """A complex tensor. Its parts may be views of one real tensor."""

    real: Tensor
    imag: Tensor

    @staticmethod
    def of(real: Value, imag: Value) -> Complex:
        shape = ops.broadcast_shape(real.shape, imag.shape)
        return Complex(Tensor(ops.broadcast(real, shape)), Tensor(ops.broadcast(imag, shape)))

    @property
    def shape(self) -> Shape:
        return self.real.shape

    @property
    def values(self) -> tuple[Value, Value]:
        return self.real.value, self.imag.value

    def __repr__(self) -> str:
        return f"complex {self.real}"


def with_view_replaced(base: Value, view: Value, value: Value) -> Value:
    """`base`, with `value` in the places that `view` was just taken from."""
    return _put_back(base, _chain(base, view), ops.broadcast(ops.cast(value, base.dtype), view.shape))


def _chain(source: Value, result: Value) -> list[Node]:
    chain = []
    while result is not source and result is not current().captured.get(source):
        node = result.made_by(*_VIEWS)
        assert node is not None, "a view's row may only rearrange its first operand"
        chain.append(node)
        result = node.inputs[0]
    return chain[::-1]


def _replay(base: Value, views: Sequence[Node]) -> list[Value]:
    values = [base]
    for view in views:
        values += copy_node(view, [values[-1], *view.inputs[1:]])
    return values


def _put_back(base: Value, views: Sequence[Node], value: Value) -> Value:
    for view, source in reversed(list(zip(views, _replay(base, views[:-1])))):
        if view.op is ops.transpose:
            value = ops.transpose(value, layout.inverse(view.attrs["axes"]))
        elif view.op is ops.gather:
            value = ops.scatter(source, view.inputs[1:], value)
        elif view.op is ops.slice:
            value = _put_slice(source, value, view.attrs["starts"], view.attrs["steps"])
        elif view.op is ops.reshape or source.type.size == value.type.size:
            value = ops.reshape(value, source.shape)
        else:
            raise GraphError("a write to an expanded tensor gives one element several values", remedy="Clone it first.")
    return value


def _put_slice(whole: Value, part: Value, starts: Sequence[Dim], steps: Sequence[int]) -> Value:
    cut = [axis for axis in range(whole.rank) if (starts[axis], part.shape[axis]) != (0, whole.shape[axis])]
    if not cut:
        return part
    axis, start, size, step = cut[0], starts[cut[0]], part.shape[cut[0]], steps[cut[0]]
    if len(cut) > 1:
        inner_starts = [0 if at == axis else first for at, first in enumerate(starts)]
        part = _put_slice(ops.narrow(whole, axis, start, size, step), part, inner_starts, steps)
    if step != 1:
        moved = [ops.move_axis(x, axis, 0) for x in (whole, part)]
        return ops.move_axis(ops.scatter(moved[0], [ops.iota(size) * step + start], moved[1]), 0, axis)
    before, _, after = ops.split(whole, axis, [start, size, whole.shape[axis] - start - size])
    joined = ops.concat([x for x in (before, part, after) if x is part or x.shape[axis] != 0], axis)
    return ops.relabel(joined, whole.shape)


@dataclass(frozen=True)
class Rows:
    """An item of a list that stands for all that a loop appended: the rows of one tensor."""

    stacked: Tensor

    def each(self) -> list[Tensor]:
        whole, count = self.stacked.value, self.stacked.shape[0]
        if not isinstance(count, int):
            raise UnsupportedError(
                f"a list of {count} tensors can only be stacked", remedy=f"Give {count} a fixed size."
            )
        return [self.stacked.view(whole, ops.squeeze(ops.narrow(whole, 0, at, 1), 0)) for at in range(count)]


class Cell(list[Any]):
    """The value of an attribute, in a list so that branches and loops notice a change."""


@dataclass
class Journal:
    """What a stretch of program did to the storages and lists that it found."""

    opened: int = field(default_factory=lambda: next(_clock))
    storages: dict[Storage, Value | None] = field(default_factory=dict)
    lists: dict[int, tuple[list[Any], list[Any]]] = field(default_factory=dict)  # id -> the list, and a copy
    new_lists: dict[int, list[Any]] = field(default_factory=dict)
    read_lists: set[int] = field(default_factory=set)


_journals: ContextVar[tuple[Journal, ...]] = ContextVar("journals", default=())


@contextmanager
def undone() -> Iterator[Journal]:
    """Takes back the mutations made inside. Afterwards the journal holds the contents that they had led to."""
    journal = Journal()
    token = _journals.set((*_journals.get(), journal))
    try:
        yield journal
    finally:
        _journals.reset(token)
        for storage, before in journal.storages.items():
            journal.storages[storage], storage.content = storage.content, before
        for items, copy in journal.lists.values():
            items[:], copy[:] = copy[:], items[:]


def new_list(items: list[Any]) -> list[Any]:
    """Marks a list as made here, so that changing it is no effect of the enclosing branches and loops."""
    for journal in _journals.get():
        journal.new_lists[id(items)] = items
    return items


def changing(items: list[Any]) -> list[Any]:
    """Announces a change to a list."""
    for journal in _journals.get():
        if id(items) not in journal.new_lists:
            journal.lists.setdefault(id(items), (items, items[:]))
    return items


def reading(items: Sequence[Any]) -> Sequence[Any]:
    """Announces a look at a list's items, and returns them one by one."""
    for journal in _journals.get():
        journal.read_lists.add(id(items))
    if not any(isinstance(item, Rows) for item in items):
        return items
    return [row for item in items for row in (item.each() if isinstance(item, Rows) else [item])]


def is_tentative() -> bool:
    """Whether what is being built may be undone, as a loop's body or a branch on data is."""
    return bool(_journals.get())


def editing(items: list[Any]) -> list[Any]:
    """Announces a change that depends on the positions of a list's items."""
    changing(items)[:] = reading(items)
    return items
