"""The ways to get a `Model`: compiling a graph, with the disk cache, and opening a file or a pickle."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from graphweld.backends.interface import Backend, Progress, runnable_backend
from graphweld.collector import collecting_rarely
from graphweld.compiler import cache, saving, snapshots
from graphweld.compiler.snapshots import Snapshot
from graphweld.errors import Error, Origin
from graphweld.formats.gwm.archive import Archive
from graphweld.ir import Array, Graph
from graphweld.runtime.executable import Allocator, Entry, Executable
from graphweld.runtime.memory import Memory
from graphweld.runtime.model import Model
from graphweld.runtime.stream import StreamPrograms
from graphweld.threads import helpers, thread_count


def compile(
    graph: Graph,
    threads: int | None = None,
    precision: str = "default",
    target: str | None = None,
    progress: Progress | None = None,
) -> Model:
    """Turns a graph into one native function. `progress(stage, done, total)` hears how far the work has come."""
    thread_count(threads)
    return Model(build(graph, precision, runnable_backend(target), progress), threads)


def build(graph: Graph, precision: str, backend: Backend, progress: Progress | None = None) -> CompiledGraph:
    """Compiles without loading, and so for any target."""
    graph.require_complete()
    entry = cache.entry_for(graph, precision, backend) if isinstance(precision, str) else None
    if found := entry and cache.fetch(entry):
        executable, snapshot = found
    else:
        from graphweld.compiler.pipeline import to_program  # a hit needs none of the stages

        # The snapshot must be whole before the caller can change any weight.
        with helpers(1) as beside, collecting_rarely(len(graph.body.nodes)):
            copying = beside.submit(snapshots.take, graph, precision)
            executable = to_program(graph, precision, backend, progress).executable()
            executable, snapshot = replace(executable, state=tuple(graph.state)), copying.result()
        if entry:
            cache.store(entry, executable, snapshot)
    return CompiledGraph(executable, backend, snapshot, precision, graph.is_from_files)


def load_model(
    path: str | os.PathLike[str],
    recompile: bool = False,
    threads: int | None = None,
    mapped: bool = False,
    trust: bool = False,
    target: str | None = None,
) -> Model:
    """Opens a `.gwm`. Its machine code runs only if this user saved the file, or says to `trust` it.

    Otherwise its graph is compiled, as it is for another processor, another release or with `recompile`. A file that
    is `mapped` and not read shares its memory with other processes, but must not change while the model lives.
    A model that was built for a GPU stays on one, unless another `target` is given, such as "cpu".
    """
    thread_count(threads)
    file = saving.as_path(path)
    try:
        saved = saving.read_file(file, recompile=recompile or target is not None, mapped=mapped, trust=trust)
        return _restore(saved, threads, target)
    except Error as error:
        error.where = error.where or Origin(str(file))
        raise


def from_bytes(data: bytes, threads: int | None) -> Model:
    """Opens a pickled model. Stored pickles name this function, so it cannot be renamed or moved."""
    return _restore(saving.read_bytes(data), threads)


def _restore(saved: saving.SavedModel, threads: int | None, target: str | None = None) -> Model:
    archive, serialized, backend, is_from_files = saved
    if backend:
        code, weights = archive.sections["code"].tobytes(), archive.sections["weights"]
        executable = Executable.deserialize(archive.native, code, weights)
        model = Model(CompiledGraph(executable, backend, lambda: serialized, archive.precision, is_from_files), threads)
    else:
        model = compile(
            serialized.decode(is_from_files), threads, archive.precision, target or saving.family_of(archive)
        )
    model.reset(archive.state(model.state))
    return model


@dataclass(eq=False)
class CompiledGraph:
    """An executable and what it was made from: the `Artifact` that a `Model` is given."""

    executable: Executable
    backend: Backend
    snapshot: Snapshot = snapshots.absent
    precision: str = "default"
    is_from_files: bool = False
    _streams: dict[Any, StreamPrograms] = field(default_factory=dict, init=False)

    @property
    def memory(self) -> Memory:
        return self.backend.memory

    def load(self, threads: int, allocators: Sequence[Allocator]) -> Entry:
        return self.backend.load(self.executable, threads, allocators, cache.support_code)

    def graph(self) -> Graph:
        return self.snapshot().decode(self.is_from_files)

    def save(self, path: str | os.PathLike[str], state: Mapping[str, Array]) -> None:
        saving.write_file(saving.as_path(path), self._archive(state))

    def reduce(self, state: Mapping[str, Array], threads: int | None) -> tuple[Any, ...]:
        return from_bytes, (saving.to_bytes(self._archive(state)), threads)

    def stream_programs(self, state: Mapping[str, str], maximum: int | None, threads: int) -> StreamPrograms:
        from graphweld.compiler import streams
        from graphweld.passes.streaming import check_state

        executable = self.executable
        check_state(executable.arguments, executable.outputs, executable.written, state, maximum)
        if (key := (tuple(state.items()), maximum, threads)) not in self._streams:
            compiler = functools.partial(compile, threads=threads, target=self.backend.name)
            programs = streams.plan(self.graph(), executable, state, maximum, self.precision, compiler, self.memory)
            self._streams.setdefault(key, programs)
        return self._streams[key]

    def _archive(self, state: Mapping[str, Array]) -> Archive:
        return saving.to_archive(self.executable, self.backend, self.snapshot(), self.precision).with_state(state)
