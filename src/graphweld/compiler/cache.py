"""The disk cache of compiled graphs. It is only ever a short cut: any trouble with it means compiling afresh."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

import graphweld
from graphweld import system
from graphweld.atomic import replacing
from graphweld.backends.interface import Backend
from graphweld.compiler.snapshots import SMALL_BYTES, SerializedGraph, Snapshot
from graphweld.contents import map_file, page_out
from graphweld.errors import Error, InputError, Origin, ReadError
from graphweld.formats.gwm import container
from graphweld.ir import Array, Graph, Region
from graphweld.ir.graph import without_repeats
from graphweld.ir.serialization import serialize
from graphweld.runtime.executable import Executable
from graphweld.threads import can_start_threads, helpers

_MAGIC = b"GWCACHE\n"
_SUFFIX = ".gwc"
_OFF = ("", "0", "off", "false", "no", "none")
_ON = ("1", "on", "true", "yes")
_SIZE = re.compile(r"(\d{1,15}(?:\.\d*)?|\.\d+) ?(?:([kmgt])(i?)b?)?")
_LARGE_BYTES = 32 << 20
# These make graphs or use models. A cache key covers the graph itself, however it was made.
_NOT_COMPILER = ("cli", "explain", "formats", "synthetic", "torch", "training")


def folder() -> Path | None:
    """None if the cache is switched off."""
    chosen = os.environ.get("GRAPHWELD_CACHE", "on").strip()
    if chosen.lower() in _OFF or not _limit():
        return None
    return platformdirs.user_cache_path("graphweld") if chosen.lower() in _ON else Path(os.path.expanduser(chosen))


def entry_for(graph: Graph, precision: str, backend: Backend) -> Path | None:
    """Where the compiled form of this graph is, or would be."""
    if (root := folder()) is None or not graph.may_be_stored:
        return None
    arrays: list[Array] = []
    try:
        content = graph.input_names, graph.output_names, graph.written, graph.notes, list(_describe(graph.body, arrays))
    except TypeError:  # an attribute that cannot be compared
        return None
    arrays += (np.asarray(array, order="C") for array in graph.state.values() if array is not None)
    with helpers(system.usable_cores()) as pool:
        digests = list((pool.map if sum(array.nbytes for array in arrays) > 1 << 20 else map)(_digest, arrays))
    return _entry(root, backend, precision, content, list(graph.state), digests)


def fetch(entry: Path) -> tuple[Executable, Snapshot] | None:
    with contextlib.suppress(OSError, container.Damaged):
        reader = _open(entry)
        executable = Executable.deserialize(reader.header, reader.read("code").tobytes(), reader.read("weights"))
        # Most models are never saved, so large original weights are left unread.
        if reader.header["sections"]["constants"]["length"] > SMALL_BYTES:
            return executable, functools.partial(_read_snapshot, reader, entry)
        serialized = SerializedGraph(*map(reader.read, SerializedGraph._fields))
        return executable, lambda: serialized
    return None


def _read_snapshot(reader: container.Reader, entry: Path) -> SerializedGraph:
    try:
        serialized = SerializedGraph(*map(reader.read, SerializedGraph._fields))
    except container.Damaged as damage:
        with contextlib.suppress(OSError):
            entry.unlink()
        problem = f"the model's cache entry is damaged: {damage}"
        raise ReadError(problem, where=Origin(str(entry)), remedy="Compile the graph again.") from None
    page_out(serialized.constants)
    return serialized


def store(entry: Path, executable: Executable, snapshot: Snapshot) -> None:
    """A large entry is written while the model already runs. Python waits for that before it exits."""

    def write() -> None:
        with contextlib.suppress(Error):
            serialized, code = snapshot(), np.frombuffer(executable.code, np.uint8)
            _write(entry, executable.serialize(), {"code": code, "weights": executable.weights, **serialized._asdict()})
            page_out(serialized.constants)

    def write_in_idle_time() -> None:
        system.lower_priority()
        write()

    if executable.weights.nbytes > _LARGE_BYTES and can_start_threads():
        threading.Thread(target=write_in_idle_time, daemon=False).start()
    else:
        write()


def support_code(name: str, backend: Backend, generate: Callable[[], bytes]) -> bytes:
    """Code that all models share. It may depend on how this build of Python lays out its objects."""
    if (root := folder()) is None:
        return generate()
    entry = _entry(root, backend, name, sys.version, object.__basicsize__)
    with contextlib.suppress(OSError, container.Damaged):
        return _open(entry).read("code").tobytes()
    code = generate()
    _write(entry, {}, {"code": np.frombuffer(code, np.uint8)})
    return code


def _entry(root: Path, backend: Backend, *content: Any) -> Path:
    text = json.dumps([compiler_version(backend.toolchain), backend.name, backend.triple, *content])
    return root / (hashlib.sha256(text.encode()).hexdigest() + _SUFFIX)


def _open(entry: Path) -> container.Reader:
    with entry.open("rb") as file:
        status = os.fstat(file.fileno())
        # An entry holds code, so one that another user could have written is not run.
        if not status.st_size or not system.is_private(status):
            raise container.Damaged("it is empty, or not private")
        reader = container.Reader(np.frombuffer(map_file(file), np.uint8), _MAGIC)
    if reader.header.get("entry") != entry.name:
        raise container.Damaged("it belongs to another graph")
    with contextlib.suppress(OSError):
        entry.touch()
    return reader


def _write(entry: Path, header: Mapping[str, Any], sections: Mapping[str, Array]) -> None:
    with contextlib.suppress(OSError, Error):
        room = _limit() - sum(section.nbytes for section in sections.values())
        if room < 0:
            return
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _evict(entry.parent, room)
        with replacing(entry, is_durable=False, is_private=True) as file:
            container.write(file, _MAGIC, {"entry": entry.name, **header}, sections)


def _limit() -> int:
    """In bytes."""
    text = os.environ.get("GRAPHWELD_CACHE_MB", "").strip() or "4000"
    if not (size := _SIZE.fullmatch(text.lower())):
        remedy = "Set it to a number of megabytes, such as 500, or to a size such as 2GB."
        raise InputError(f"GRAPHWELD_CACHE_MB is {text!r}, which is not a size", remedy=remedy)
    return int(float(size[1]) * (1024 if size[3] else 1000) ** " kmgt".index(size[2] or "m"))


def _evict(root: Path, room: int) -> None:
    """Removes the entries used longest ago until the rest fit in `room` bytes."""
    files = []
    for path in root.glob("?" * 64 + _SUFFIX):
        with contextlib.suppress(FileNotFoundError):
            files.append((path.stat(), path))
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
        room -= status.st_size
        if room < 0:
            path.unlink(missing_ok=True)


@functools.cache
def compiler_version(toolchain: str) -> str:
    """Changes with any line of the compiler, so that even a working copy never runs stale code."""
    digest = hashlib.sha256(toolchain.encode())
    for path in compiler_sources():
        digest.update(path.read_bytes())
    return f"{graphweld.__version__}+{digest.hexdigest()[:16]}"


def compiler_sources() -> list[Path]:
    """Every file that can affect generated code. A new folder counts until it is listed in `_NOT_COMPILER`."""
    package = Path(graphweld.__file__).parent
    parts = [package / "formats/gwm", *(part for part in package.iterdir() if part.name not in _NOT_COMPILER)]
    return sorted([*package.glob("*.py"), *(path for part in parts for path in part.rglob("*.py"))])


def _describe(region: Region, arrays: list[Array]) -> Iterator[Any]:
    """All that the compiled code depends on. Places in the source count, since errors name them."""
    numbers = {value: at for at, value in enumerate(region.params)}
    yield serialize([value.type for value in region.params])
    for node in region.nodes:
        yield node.op.name, [numbers[value] for value in node.inputs], node.origin, list(node.attrs)
        for attr in node.attrs.values():
            if isinstance(attr, np.ndarray):
                arrays.append(attr)
                yield attr.dtype.name, attr.shape, attr.strides
            else:
                yield list(_describe(attr, arrays)) if isinstance(attr, Region) else serialize(attr)
        numbers.update({value: len(numbers) + at for at, value in enumerate(node.outputs)})
    yield [numbers[value] for value in region.results]


def _digest(array: Array) -> str:
    return hashlib.sha256(without_repeats(array).ravel("K").view(np.uint8)).hexdigest()
