"""Fusion: each tensor to be written joins an existing kernel where it can, and otherwise starts one.

A tensor can join the kernel that makes the last of its ingredients if it needs each of that kernel's results only at
the point where the kernel has it. To find out, an index is pushed forward from the ingredient to the tensor, and the
tensor is traced back from there. A product gets its epilogue in just this way.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from graphweld import ops
from graphweld.fusion.buffers import Order, Placement, dense_strides, new_placement
from graphweld.fusion.faults import Fault
from graphweld.fusion.formula import Store, Term
from graphweld.fusion.groups import Elsewhere, Group, Part
from graphweld.fusion.indices import Axis, reshaped
from graphweld.fusion.kinds import FOLDS, is_view
from graphweld.fusion.steps import Define, Launch, buffers_of, walk
from graphweld.fusion.tracing import Scene, Tracer
from graphweld.ir import Node, Shape, Value, dims

_LARGEST_GROUP = 400  # terms; beyond this, registers spill and LLVM slows down
_SIBLING_REACH = 3  # how many steps back a tensor looks for an unrelated kernel of its own shape

Point = tuple[Part, Shape]


def axes_for(shape: Shape) -> tuple[list[Axis], Shape]:
    axes = [Axis(f"·axis{at}", size) for at, size in enumerate(shape)]
    return axes, tuple(axis.counter for axis in axes)


class Fuser:
    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self.steps: list[Any] = []  # of the open region: groups, and finished steps
        self.barrier = -1  # nothing may move to this position or before it
        self._clock = itertools.count()
        self._ready: dict[Value, int] = {}  # the position from which a sink is in its home
        self._groups: dict[Value, Group] = {}
        self._copies: dict[tuple[Value, Shape], Placement] = {}

    def now(self) -> int:
        return next(self._clock)

    def start(self, **fields: Any) -> Group:
        self.steps.append(Group(self.scene, self.now(), **fields))
        return self.steps[-1]

    def settle(self, value: Value, home: Placement, point: Point | None = None, position: int | None = None) -> None:
        """Notes that a sink is in its home: by a group's work at `point`, or else by `position` or by now."""
        self.scene.homes[value] = home
        if point:
            group = self._groups[value] = point[0].group
            group.points[value], position = point, group.position
        self._ready[value] = self.now() if position is None else position

    def write(self, value: Value, target: Placement) -> Point | None:
        """Has some kernel write a tensor. Returns where it does, unless there is nothing to write."""
        if value.type.size == 0:
            return None
        users, sinks = self._ingredients(value)
        for part, index in self._candidates(value, target, users, sinks):
            try:
                term = part.tracer.read(value, index)
            except Elsewhere:
                continue
            part.stores.append(Store(target.buffer, target.at(index), term))
            part.group.nodes |= {v.node: None for v in reversed(users) if v.node and v not in self.scene.homes}
            return part, index
        raise AssertionError("a new kernel can compute anything")

    def _ingredients(self, value: Value) -> tuple[dict[Value, Value | None], list[Value]]:
        """The values that go into one, each with a value that uses it; and those of them that this region stores."""
        users: dict[Value, Value | None] = {value: None}
        pending = [value]
        while pending:
            current = pending.pop()
            if current.node and current not in self.scene.homes:
                fresh = [operand for operand in current.node.inputs if operand not in users]
                users |= dict.fromkeys(fresh, current)
                pending += fresh
        return users, [v for v in users if v in self._ready]

    def _candidates(
        self, value: Value, target: Placement, users: dict[Value, Value | None], sinks: Sequence[Value]
    ) -> Iterator[Point]:
        latest = max((self._ready[sink] for sink in sinks), default=-1)
        is_fold = value not in self.scene.homes and value.made_by(*FOLDS) is not None
        for sink in sinks:
            group = self._groups.get(sink)
            if group and group.position == latest and self._is_open(group) and not (is_fold and group.product):
                point = _pushed(sink, group.points[sink], users)
                if point is None and not group.product and sink.shape == value.shape:
                    point = group.points[sink]
                if point and (not group.product or _is_along_columns(point, target)):
                    yield point
        for group in reversed(self.steps[-_SIBLING_REACH:]):
            if isinstance(group, Group) and group.position >= latest and self._is_open(group) and not group.product:
                (part,) = group.parts
                axes, index = axes_for(value.shape)
                first = part.stores[0].offset
                is_alike = list(part.axes) == axes and all(
                    (dims.coefficient(first, axis.name) == 1) == (stride == 1)
                    for axis, stride in zip(axes, target.strides)
                )
                # A concat's pieces are ready at a group's position without being that group's values.
                is_after = all(self._ready[sink] < group.position or sink in group.points for sink in sinks)
                if is_alike and is_after and is_fold == group.has_folds:
                    yield part, index
        axes, index = axes_for(value.shape)
        yield self.start().add_part(axes), index

    def _is_open(self, group: Group) -> bool:
        return group.position > self.barrier and not group.is_serial and group.size < _LARGEST_GROUP

    def peek(self, value: Value, index: Sequence[dims.Dim], *, may_be_narrow: bool = False) -> Term | None:
        """The load that gives an element, if reading it takes no more than that."""
        tracer = Tracer(self.scene)
        term = tracer.terms[tracer.read(value, index)]
        if may_be_narrow and term.op == "cast" and (node := value.node) and is_view(node) and term.dtype.itemsize == 4:
            term = tracer.terms[term.args[0]]
        return term if term.op == "load" and not term.guards else None

    def dense(self, value: Value, order: Order | None = None) -> Placement:
        """A tensor laid out without gaps in this order: where it already is, or else a copy."""
        strides = dense_strides(value.shape, order)
        axes, index = axes_for(value.shape)
        if load := self.peek(value, index):
            offset = load.offset - dims.dot(index, strides)
            if dims.symbols(offset).isdisjoint(axis.name for axis in axes):
                return Placement(load.operand, offset, strides)
        if (value, strides) not in self._copies:
            self._copies[value, strides] = new_placement(value.type, order)
            self.write(value, self._copies[value, strides])
        return self._copies[value, strides]

    def overwrite(self, updates: Sequence[tuple[Value, Placement]]) -> None:
        """Writes sinks over inputs, once the old values have been read and nothing can fail any more."""
        safe_from: dict[Any, int] = {}  # for each buffer the last step that reads it, and for None that may fail
        for at, step in enumerate(self.steps):
            for inner in walk([step]):
                if isinstance(inner, Group):
                    used = [term.operand for term in inner.terms() if term.operand is not None]
                    used += [address.buffer for address in inner.operands]
                else:
                    used = [*buffers_of(inner)] if isinstance(inner, Launch) else [None]
                safe_from |= {None if isinstance(item, Fault) else item: at for item in used}
        if any(isinstance(step, Define) for step in walk(self.steps)):
            safe_from[None] = len(self.steps)  # any later step may ask for more room, and start the run again
        places = {step: at for at, step in enumerate(self.steps) if isinstance(step, Group)}
        self.barrier = self.now()
        for value, target in updates:
            group = self._groups.get(value)
            if group and safe_from.get(None, -1) < places[group] >= safe_from.get(target.buffer, -1):
                part, index = group.points[value]
                store = Store(target.buffer, target.at(index), part.tracer.read(value, index))
                if _reads_only_what_it_replaces(part, store):
                    part.stores.append(store)
                    continue
            self.write(value, target)


def _pushed(value: Value, point: Point, users: dict[Value, Value | None]) -> Point | None:
    """The element of the last user that one element of `value` goes into, if that is one element for one."""
    part, index = point
    while user := users[value]:
        node = user.node
        assert node
        if node.op is ops.transpose:
            index = tuple(index[axis] for axis in node.attrs["axes"])
        elif node.op in (ops.reshape, ops.broadcast) and user.type.size == value.type.size:
            index = reshaped(index, value.shape, user.shape)
        elif node.op is ops.slice and (narrowed := _narrowed(node, part, index)):
            part, index = narrowed
        elif not isinstance(node.op, ops.Elementwise):
            return None
        value = user
    return part, index


def _narrowed(node: Node, part: Part, index: Shape) -> Point | None:
    """A slice of a product's columns is a part of its epilogue."""
    x, starts, sizes = node.inputs[0], node.attrs["starts"], node.attrs["sizes"]
    cut = [axis for axis in range(x.rank) if sizes[axis] != x.shape[axis] or starts[axis] != 0]
    if not part.group.product or len(cut) != 1 or set(node.attrs["steps"]) != {1}:
        return None
    (axis,), column = cut, part.axes[-1]
    if index[axis] != column.counter or x.shape[axis] != column.extent or column.extent == 1:
        return None
    part = part.group.columns(part.start + starts[axis], sizes[axis])
    return part, (*index[:axis], part.axes[-1].counter, *index[axis + 1 :])


def _is_along_columns(point: Point, target: Placement) -> bool:
    column = point[0].axes[-1]
    return column.extent == 1 or dims.coefficient(target.at(point[1]), column.name) == 1


def _reads_only_what_it_replaces(part: Part, store: Store) -> bool:
    group = part.group
    return all(address.buffer is not store.operand for address in group.operands) and all(
        other is part and term.offset == store.offset
        for other in group.parts
        for term in other.tracer.terms
        if term.operand is store.operand
    )
