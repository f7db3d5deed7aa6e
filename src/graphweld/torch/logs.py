"""Lists and counters that a forward pass adds to but never reads. A graph can do without them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from graphweld.errors import UnsupportedError
from graphweld.ir import Graph
from graphweld.torch.guards import Change
from graphweld.torch.purity import guards_of


class _Log:
    """Takes the place of one. It can be added to, and any other use is an error."""

    def __init__(self) -> None:
        self.was_read = False  # in case the error is caught

    def _add(self, *_: Any) -> None:
        pass

    def _sum(self, other: Any) -> Any:
        return self if isinstance(other, int | float | list) else self._read()

    def _read(self, *_: Any) -> Any:
        self.was_read = True
        raise TypeError("a log is read")

    append = appendleft = extend = add = _add
    __add__ = __radd__ = _sum
    __bool__ = __eq__ = __len__ = __iter__ = __getitem__ = __index__ = __float__ = __lt__ = __gt__ = __mod__ = _read
    __hash__ = __str__ = _read


def without_logs(module: torch.nn.Module, trace: Callable[[], object], read: Callable[[], Graph]) -> Graph:
    """What `read` gives. If it refuses, it is tried again with a `_Log` for all that `trace` adds to."""
    try:
        return read()
    except UnsupportedError:
        guards, log = guards_of(module), _Log()
        changes: list[Change] = []
        with suppress(UnsupportedError), guards.trial():
            with (
                guards.trial() as trial,
                module.register_forward_hook(lambda *_: changes.extend(trial.changes())),
            ):
                trace()
            grown = [change.holder.owner for change in changes if not change.is_assignment]
            counts = [change for change in changes if {type(change.old), type(change.new)} <= {int, float}]
            for change in counts:
                change.holder.assign(change.key, log)
            for items in grown:
                guards.replace(items, log)
            if grown or counts:
                graph = read()
                if not log.was_read:
                    return graph
        raise
