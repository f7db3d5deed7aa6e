"""`compile`: a model from the disk cache, or else from the compiler."""

from __future__ import annotations

from collections.abc import Callable

from graphweld.backends.cpu.targets import Target, runnable_target
from graphweld.collector import collecting_rarely
from graphweld.compiler import cache, originals
from graphweld.compiler.originals import Recipe
from graphweld.ir import Graph
from graphweld.runtime.executable import Executable
from graphweld.runtime.model import Model, thread_count
from graphweld.threads import helpers

Progress = Callable[[str, int, int], None]


def compile(
    graph: Graph,
    threads: int | None = None,
    precision: str = "default",
    target: str | None = None,
    progress: Progress | None = None,
) -> Model:
    """Turns a graph into one native function. `progress(stage, done, total)` hears how far the work has come."""
    thread_count(threads)
    executable, recipe = prepare(graph, precision, runnable_target(target), progress)
    return Model(executable, threads, recipe)


def prepare(
    graph: Graph, precision: str, target: Target, progress: Progress | None = None
) -> tuple[Executable, Recipe]:
    """Compiles without loading, and so for any target."""
    graph.require_complete()
    entry = cache.entry_for(graph, precision, target) if isinstance(precision, str) else None
    if found := entry and cache.fetch(entry):
        executable, original = found
    else:
        from graphweld.compiler.compilation import Compilation  # a hit needs none of the compiler

        # The copy must be whole before the caller can change any weight.
        with helpers(1) as beside, collecting_rarely(len(graph.body.nodes)):
            keeping = beside.submit(originals.keep, graph, precision)
            executable, original = Compilation(graph, precision, target, progress).executable(), keeping.result()
        if entry:
            cache.store(entry, executable, original)
    return executable, Recipe(original, precision, target, graph.is_from_files)
