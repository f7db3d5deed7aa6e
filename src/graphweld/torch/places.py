"""The places in which Python keeps values: attributes, items, global variables and closures' cells."""

from __future__ import annotations

import functools
import gc
import operator
import random
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

ABSENT: Any = object()


@dataclass(eq=False)
class Holder:
    """Something that holds values by key, and what messages call it. This one has only the fields in `keys`."""

    label: str
    owner: Any
    keys: Collection[Any] = ()
    is_ordered: ClassVar[bool] = False  # whether code could tell the order of the keys

    def getters(self) -> dict[Any, Callable[[], Any]]:
        return {key: functools.partial(getattr, self.owner, key, ABSENT) for key in self.keys}

    def views(self) -> list[Iterable[Any]]:
        """Live views that take the place of `getters`, if they are quicker. They may show more than `contents`."""
        return []

    def contents(self) -> dict[Any, Any]:
        return {key: value for key, get in self.getters().items() if (value := get()) is not ABSENT}

    def assign(self, key: Any, value: Any) -> None:
        delattr(self.owner, key) if value is ABSENT else setattr(self.owner, key, value)

    def restore(self, contents: Mapping[Any, Any]) -> None:
        now = self.contents()
        for key in now | dict(contents):
            if now.get(key, ABSENT) is not contents.get(key, ABSENT):
                self.assign(key, contents.get(key, ABSENT))

    def name(self, key: Any) -> str:
        return f"{self.label}.{key}".removeprefix(".")


class Class(Holder):
    def getters(self) -> dict[Any, Callable[[], Any]]:
        return {key: functools.partial(vars(self.owner).get, key, ABSENT) for key in self.keys}


class Cell(Holder):
    def getters(self) -> dict[Any, Callable[[], Any]]:
        return {"cell_contents": self._get}

    def _get(self) -> Any:
        try:
            return self.owner.cell_contents
        except ValueError:
            return ABSENT

    def name(self, key: Any) -> str:
        return self.label


class Globals(Holder):
    """Some keys of a dictionary whose other values change all the time."""

    def getters(self) -> dict[Any, Callable[[], Any]]:
        return {key: functools.partial(self.owner.get, key, ABSENT) for key in self.keys}

    def assign(self, key: Any, value: Any) -> None:
        operator.delitem(self.owner, key) if value is ABSENT else operator.setitem(self.owner, key, value)


@dataclass(eq=False)
class Attributes(Globals):
    """Those keys of an object's `__dict__` that matter."""

    matters: Callable[[Any], bool] = bool

    def views(self) -> list[Iterable[Any]]:
        return [self.owner.values()]

    def contents(self) -> dict[Any, Any]:
        return {key: value for key, value in self.owner.items() if self.matters(key)}


class Dictionary(Globals):
    is_ordered = True

    def views(self) -> list[Iterable[Any]]:
        kind = self._kind
        return [kind.keys(self.owner), kind.values(self.owner)]

    def contents(self) -> dict[Any, Any]:
        return dict(self._kind.items(self.owner))

    def assign(self, key: Any, value: Any) -> None:
        self._kind.pop(self.owner, key) if value is ABSENT else self._kind.__setitem__(self.owner, key, value)

    @property
    def _kind(self) -> Any:
        """A subclass's own methods might do anything."""
        return next(kind for kind in (OrderedDict, dict, MappingProxyType) if isinstance(self.owner, kind))

    def name(self, key: Any) -> str:
        table, _, last = self.label.rpartition(".")
        return f"{table}.{key}" if last in ("_modules", "_parameters", "_buffers") else f"{self.label}[{key!r}]"


class Items(Globals):
    """A list, a deque or a set."""

    def views(self) -> list[Iterable[Any]]:
        return [self.owner, [ABSENT]]  # the mark shows an item that moves to the next list

    def contents(self) -> dict[Any, Any]:
        return dict(enumerate(self.owner))

    def name(self, key: Any) -> str:
        return f"{self.label}[{key}]"

    def restore(self, contents: Mapping[Any, Any]) -> None:
        self.owner.clear()
        (self.owner.update if isinstance(self.owner, set) else self.owner.extend)(contents.values())


SOURCES = (random.Random, np.random.RandomState, np.random.Generator, Iterator)


def position(source: Any) -> Any:
    """Differs once something has been drawn from a random generator or an iterator."""
    match source:
        case random.SystemRandom():
            return None
        case random.Random():
            return source.getstate()
        case np.random.RandomState():
            return [np.asarray(part).tobytes() for part in source.get_state()]
        case np.random.Generator():
            return repr(source.bit_generator.state)
    frame = getattr(source, "gi_frame", None)
    parts = [*map(id, gc.get_referents(source))]
    return repr(source), operator.length_hint(source), parts, frame and frame.f_lasti
