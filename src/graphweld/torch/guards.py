"""Guards on the Python values that a trace assumes: whether they still hold, and which the traced code changes."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch

from graphweld.formats.aten import live
from graphweld.torch.places import ABSENT, Holder, Items, position
from graphweld.torch.reachability import PLAIN, Reachability

_ITEMS = tuple.__basicsize__  # where a tuple's items begin


@dataclass(frozen=True)
class Change:
    holder: Holder
    key: Any
    old: Any
    new: Any

    @property
    def name(self) -> str:
        return self.holder.name(self.key)

    @property
    def is_assignment(self) -> bool:
        """Whether assigning `new` again would do the same, which is not so for a list that grows."""
        is_resized = self.old is ABSENT or self.new is ABSENT
        return not (isinstance(self.holder, Items) and (is_resized or isinstance(self.holder.owner, set)))


class Guards:
    """All within reach of `roots`. Of a tensor only the type is assumed, and `tensors` are the present ones."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._reach = Reachability(roots)
        self._pinned: dict[int, bytes] = {}  # by their places among `tensors`
        self._assumed, self.tensors = self._look()
        self.is_volatile = self._reach.is_volatile

    def replace(self, old: Any, new: Any) -> None:
        """Puts `new` in all places that hold `old`."""
        for holder in self._reach.holders:
            for key, value in holder.contents().items():
                if value is old:
                    holder.assign(key, new)

    def pin(self, tensor: torch.Tensor) -> None:
        """Assumes a tensor's elements too."""
        self._pinned |= {at: _elements(x) for at, x in enumerate(self.tensors) if x is tensor}

    def difference(self) -> str | None:
        """The name of a value that is no longer as it was."""
        now, tensors = self._look()
        if now != self._assumed:
            holder, key = next(at for at in now | self._assumed if now.get(at) != self._assumed.get(at))
            return holder.name(key) if holder else key
        if any(_elements(tensors[at]) != elements for at, elements in self._pinned.items()):
            return "a tensor that is read as Python numbers"
        self.tensors = tensors
        return None

    def _look(self) -> tuple[dict[Any, Any], list[torch.Tensor]]:
        numbers: dict[torch.Tensor, int] = {}
        facts: dict[Any, Any] = {
            (holder, key): (_fact(value, numbers), holder.is_ordered and at)
            for holder in self._reach.holders
            for at, (key, value) in enumerate(holder.contents().items())
        }
        facts |= {(None, name): (x.shape, x.dtype, x.tobytes()) for name, x in self._reach.arrays.items()}
        return facts, list(numbers)

    def tripwire(self, others: Iterable[Holder]) -> Callable[[], bool]:
        """A quick test that nothing at all has changed from now on, in `others` either."""
        empty, views, getters = list[Any](), list[Any](), list[Any]()
        for holder in (*self._reach.holders, *others):
            if not (own := holder.views()):
                getters += holder.getters().values()
            elif holder.owner:
                views += own
            else:
                empty.append(holder.owner)
        dumps = [x.tobytes for x in self._reach.arrays.values()]
        dumps += [partial(_elements, self.tensors[at]) for at in self._pinned]
        elements = [dump() for dump in dumps]

        flatten, call = chain.from_iterable, operator.call
        seen = (*flatten(views), *map(call, getters))
        identities = ctypes.c_char * (len(seen) * tuple.__itemsize__)  # a tuple's items, to compare all at once
        expected = identities.from_address(id(seen) + _ITEMS).raw

        def is_intact() -> bool:
            now = (*flatten(views), *map(call, getters))
            if len(now) != len(seen) or identities.from_address(id(now) + _ITEMS).raw != expected or any(empty):
                return False
            return not dumps or elements == [*map(call, dumps)]

        return is_intact

    def trial(self) -> Trial:
        return Trial(self._reach)


class Trial(AbstractContextManager["Trial"]):
    """Undoes whatever is assigned inside it, since a trace is not a call."""

    def __init__(self, reach: Reachability) -> None:
        self._before = [(holder, holder.contents()) for holder in reach.holders]
        self._sources = [(name, source, position(source)) for name, source in reach.sources]
        self._arrays = [(name, x, x.copy()) for name, x in reach.arrays.items()]

    def changes(self) -> Sequence[Change]:
        found = []
        for holder, before in self._before:
            now = holder.contents()
            pairs = ((key, before.get(key, ABSENT), now.get(key, ABSENT)) for key in before | now)
            found += [Change(holder, key, old, new) for key, old, new in pairs if old is not new]
        return found

    def unrepeatable(self) -> str | None:
        """Something that has happened, and that compiled code could not do again."""
        deeds = [f"draws from {name}" for name, source, start in self._sources if position(source) != start]
        deeds += [f"writes to the array {name}" for name, x, copy in self._arrays if x.tobytes() != copy.tobytes()]
        deeds += [f"changes the items of {each.holder.label}" for each in self.changes() if not each.is_assignment]
        return next(iter(deeds), None)

    def __exit__(self, *error: object) -> None:
        changed = {change.holder for change in self.changes()}
        for holder, before in self._before:
            if holder in changed:
                holder.restore(before)
        for _, x, copy in self._arrays:
            if x.tobytes() != copy.tobytes():
                x[...] = copy


def _elements(tensor: torch.Tensor) -> bytes:
    return live.array_of(tensor).tobytes()


def _fact(value: Any, numbers: dict[torch.Tensor, int]) -> Any:
    """Equal for values that give the same trace. Tensors are numbered, so that it shows which of them are one."""
    if isinstance(value, torch.Tensor):
        shape = None if value.is_nested or torch.nn.parameter.is_lazy(value) else value.shape
        return numbers.setdefault(value, len(numbers)), type(value), shape, value.dtype, value.requires_grad
    if isinstance(value, tuple):
        return type(value), [_fact(item, numbers) for item in value]
    return (type(value), repr(value)) if isinstance(value, PLAIN) else id(value)  # `Reachability` keeps it alive
