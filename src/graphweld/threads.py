"""Threads that help while a model is read or compiled."""

from __future__ import annotations

import sys
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any


def helpers(count: int = 1) -> Executor:
    """More threads, unless memory is limited: starting one could then hang or abort, or take the room that is left."""
    return _AtOnce() if is_memory_limited() else ThreadPoolExecutor(count)


def is_memory_limited() -> bool:
    if sys.platform == "win32":
        return False
    import resource

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return any(limit != resource.RLIM_INFINITY for limit in limits)


class _AtOnce(Executor):
    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(function(*args, **kwargs))
        return future
