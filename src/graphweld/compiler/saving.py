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
from graphweld.compiler import cache, originals, signing
from graphweld.compiler.driver import compile
from graphweld.compiler.originals import Recipe, Stored
from graphweld.contents import Buffer, contents, is_on_disk, release
from graphweld.errors import Error, InputError, Origin
from graphweld.formats import stand_ins
from graphweld.formats.gwm.archive import Archive
from graphweld.formats.gwm.encoding import without_folder
from graphweld.ir import Array
from graphweld.ir.graph import STAND_INS
from graphweld.runtime.executable import Executable
from graphweld.runtime.model import Model, thread_count


def save(
    executable: Executable, recipe: Recipe, path: str | os.PathLike[str], state: Mapping[str, Array] | None = None
) -> None:
    target, archive = _path(path), signing.signed(_archive(executable, recipe).with_state(state or {}))
    with replacing(target) as file:
        archive.write(file)
    system.page_out(archive.sections["constants"])


def load_model(
    path: str | os.PathLike[str],
    recompile: bool = False,
    threads: int | None = None,
    mapped: bool = False,
    trust: bool = False,
) -> Model:
    """Opens a `.gwm`. Its machine code runs only if this user saved the file, or says to `trust` it.

    Otherwise its graph is compiled, as it is for another processor, another release or with `recompile`. A file that
    is `mapped` and not read shares its memory with other processes, but must not change while the model lives.
    """
    thread_count(threads)
    file = _path(path)
    try:
        data = contents(file, mapped=mapped)
        archive, target = _examine(_aligned(data), recompile=recompile, trust=trust)
        stored, is_from_files = _stored(archive), is_on_disk(file)
        if STAND_INS.encode() in stored.graph.tobytes():  # among its notes, and quicker found than decoded
            stand_ins.warn(file, stacklevel=2)
        if target and is_from_files:
            stored = stored if mapped else originals.copy(stored)
            release(data, archive.sections["constants"])
        return _model(archive, stored, target, threads, is_from_files)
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
    archive, target = _examine(_aligned(data), recompile=False, trust=True)  # a pickle can run any code anyway
    return _model(archive, _stored(archive), target, threads, is_from_files=False)


def _archive(executable: Executable, recipe: Recipe) -> Archive:
    faults = tuple(replace(fault, where=without_folder(fault.where)) for fault in executable.faults)
    native = {"build": _build(recipe.target), **replace(executable, faults=faults).to_plain()}
    sections = {"code": np.frombuffer(executable.code, np.uint8), "weights": executable.weights}
    return Archive(recipe.precision, native, recipe.original()._asdict() | sections)


def _examine(data: Array, *, recompile: bool, trust: bool) -> tuple[Archive, Target | None]:
    """The sound contents of a file, and the target of its code if that may run."""
    archive = Archive.read(data, is_checked=False)
    target = None if recompile else _runnable_target(archive)
    if target and not trust:
        code = archive.sections["code"].copy()  # in a mapped file it could change after the check
        archive = replace(archive, sections={**archive.sections, "code": code})
        if signing.is_signed(archive):  # which proves more than the checksums would
            return archive, target
    return Archive.read(data), target if trust else None


def _stored(archive: Archive) -> Stored:
    return Stored(archive.sections["graph"], archive.sections["constants"])


def _model(archive: Archive, stored: Stored, target: Target | None, threads: int | None, is_from_files: bool) -> Model:
    if target:
        code, weights = archive.sections["code"].tobytes(), archive.sections["weights"]
        recipe = Recipe(lambda: stored, archive.precision, target, is_from_files)
        model = Model(Executable.from_plain(archive.native, code, weights), threads, recipe)
    else:
        model = compile(stored.decode(is_from_files), threads, archive.precision)
    model.reset(archive.state(model.state))
    return model


def _runnable_target(archive: Archive) -> Target | None:
    """The target of the file's code, if this very compiler made it and this processor runs it."""
    if not isinstance(archive.native, dict) or not archive.sections.keys() >= {"code", "weights"}:
        return None
    usable = (target for target in TARGETS.values() if target.runs_here)
    return next((target for target in usable if archive.native.get("build") == _build(target)), None)


def _build(target: Target) -> dict[str, Any]:
    return {"compiler": cache.compiler_version(), "target": target.name, "triple": target.triple}


def _aligned(data: Buffer) -> Array:
    array = np.frombuffer(data, np.uint8)
    if not isinstance(data, bytes):
        return array
    aligned = system.allocate(array.size)
    aligned[:] = array
    return aligned


def _path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InputError(f"{path!r:.60} is not the path of a file", remedy="Pass one such as 'model.gwm'.")
    return Path(path)
