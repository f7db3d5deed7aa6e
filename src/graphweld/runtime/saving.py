"""Saved models: `.gwm` files, and pickles, which hold the same bytes."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from graphweld.atomic import replacing
from graphweld.backends.cpu import system
from graphweld.backends.cpu.targets import TARGETS, Target
from graphweld.errors import Error, InputError, Origin
from graphweld.formats.gwm.archive import Archive
from graphweld.formats.gwm.encoding import without_folder
from graphweld.ir import Array
from graphweld.runtime import cache, originals
from graphweld.runtime.compiler import compile
from graphweld.runtime.executable import Executable
from graphweld.runtime.model import Model, thread_count
from graphweld.runtime.originals import Recipe, Stored


def save(
    executable: Executable, recipe: Recipe, path: str | os.PathLike[str], state: Mapping[str, Array] | None = None
) -> None:
    target, archive = _path(path), _archive(executable, recipe).with_state(state or {})
    with replacing(target) as file:
        archive.write(file)
    system.page_out(archive.sections["constants"])


def load_model(
    path: str | os.PathLike[str], recompile: bool = False, threads: int | None = None, mapped: bool = True
) -> Model:
    """Opens a `.gwm`. It holds machine code, so open one from a stranger with `recompile`, which runs none of it.

    A file from another kind of processor or another release is recompiled in any case. Unless the weights are
    `mapped`, they are copied, and the file may then be overwritten in place.
    """
    thread_count(threads)
    file = _path(path)
    try:
        return _open(_contents(file), threads, recompile=recompile, mapped=mapped)
    except Error as error:
        error.where = error.where or Origin(str(file))
        raise


def to_bytes(executable: Executable, recipe: Recipe, state: Mapping[str, Array]) -> bytes:
    archive = _archive(executable, recipe).with_state(state)
    archive.write(file := io.BytesIO())
    system.page_out(archive.sections["constants"])
    return file.getvalue()


def from_bytes(data: bytes, threads: int | None) -> Model:
    """Pickles refer to this function by name."""
    return _open(np.frombuffer(data, np.uint8), threads, recompile=False, mapped=False)


def _archive(executable: Executable, recipe: Recipe) -> Archive:
    faults = tuple(replace(fault, where=without_folder(fault.where)) for fault in executable.faults)
    native = {"build": _build(recipe.target), **replace(executable, faults=faults).to_plain()}
    sections = {"code": np.frombuffer(executable.code, np.uint8), "weights": executable.weights}
    return Archive(recipe.precision, native, recipe.original()._asdict() | sections)


def _open(data: Array, threads: int | None, *, recompile: bool, mapped: bool) -> Model:
    archive = Archive.read(data)
    model = _model(archive, threads, recompile=recompile, mapped=mapped)
    model.reset(archive.state(model.state))
    return model


def _model(archive: Archive, threads: int | None, *, recompile: bool, mapped: bool) -> Model:
    sections = archive.sections
    stored = Stored(sections["graph"], sections["constants"])
    if recompile or not (target := _runnable_target(archive)):
        return compile(stored.decode(), threads, archive.precision)
    weights = sections["weights"]
    if mapped:
        system.page_out(stored.constants)
    else:
        stored, weights = originals.copy(stored), system.allocate(weights.size)
        weights[:] = sections["weights"]
    executable = Executable.from_plain(archive.native, sections["code"].tobytes(), weights)
    return Model(executable, threads, Recipe(lambda: stored, archive.precision, target))


def _runnable_target(archive: Archive) -> Target | None:
    """The target of the file's code, if this very compiler made it and this processor runs it."""
    if not isinstance(archive.native, dict) or not archive.sections.keys() >= {"code", "weights"}:
        return None
    usable = (target for target in TARGETS.values() if target.runs_here)
    return next((target for target in usable if archive.native.get("build") == _build(target)), None)


def _build(target: Target) -> dict[str, Any]:
    return {"compiler": cache.compiler_version(), "target": target.name, "triple": target.triple}


def _contents(path: Path) -> Array:
    try:
        with path.open("rb") as file:
            try:
                return system.map_file(file)
            except (OSError, ValueError):  # a pipe, or an empty file
                data = file.read()
    except (OSError, ValueError) as error:
        problem = f"cannot read the file: {getattr(error, 'strerror', error)}"
        raise InputError(problem, remedy="Check the path.") from None
    aligned = system.allocate(len(data))
    aligned[:] = np.frombuffer(data, np.uint8)
    return aligned


def _path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InputError(f"{path!r:.60} is not the path of a file", remedy="Pass one such as 'model.gwm'.")
    return Path(path)
