"""`compile`: a model from the disk cache, or else from the compiler."""

from __future__ import annotations

from collections.abc import Callable

from graphweld.backends.cpu.targets import find_target
from graphweld.errors import InputError
from graphweld.ir import Graph
from graphweld.runtime import cache
from graphweld.runtime.model import Model, thread_count

Progress = Callable[[str, int, int], None]


def compile(
    graph: Graph,
    threads: int | None = None,
    precision: str = "default",
    target: str | None = None,
    progress: Progress | None = None,
) -> Model:
    """Turns a graph into one native function. `progress(stage, done, total)` hears how far the work has come."""
    threads, machine = thread_count(threads), find_target(target)
    if not machine.runs_here:
        raise InputError(
            f"this processor cannot run code for {machine.name}",
            remedy="Leave `target` out, or look at the code with `graphweld show --stage asm`.",
        )
    graph.require_complete()
    entry = cache.entry_for(graph, precision, machine) if isinstance(precision, str) else None
    if not (executable := entry and cache.fetch(entry)):
        from graphweld.runtime.compilation import Compilation  # a hit needs none of the compiler

        executable = Compilation(graph, precision, machine, progress).executable()
        if entry:
            cache.store(entry, executable)
    return Model(executable, threads, lambda: graph, precision)
