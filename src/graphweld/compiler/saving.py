"""Saved models: `.gwm` files, and pickles, which hold the same bytes."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphweld import pages
from graphweld.atomic import replacing
from graphweld.backends.interface import Backend, family, find_backend, runnable_backend
from graphweld.compiler import cache, signing
from graphweld.contents import contents, is_on_disk
from graphweld.errors import Error, InputError
from graphweld.formats import stand_ins
from graphweld.formats.gwm.archive import Archive
from graphweld.formats.gwm.container import aligned
from graphweld.ir import Array
from graphweld.ir.graph import STAND_INS
from graphweld.runtime.executable import Executable


class SavedModel(NamedTuple):
    archive: Archive
    backend: Backend | None  # that of the archive's code, if the code may run
    is_from_files: bool

    @property
    def family(self) -> str | None:
        """The kind of hardware that it was built for, as a target."""
        match self.archive.native:
            case {"build": {"target": target}}:
                return family(target)
        return None


def to_archive(
    executable: Executable, backend: Backend, snapshot: Mapping[str, Array], precision: str, state: Mapping[str, Array]
) -> Archive:
    faults = tuple(replace(fault, where=fault.where.without_folder()) for fault in executable.faults)
    build = _build(find_backend(executable.target or backend.name))
    native = {"build": build, **replace(executable, faults=faults).serialize()}
    sections = {**snapshot, "code": np.frombuffer(executable.code, np.uint8), "weights": executable.weights}
    return Archive(precision, native, sections).with_state(state)


def write_file(path: Path, archive: Archive) -> None:
    archive = signing.signed(archive)
    with replacing(path) as file:
        archive.write(file)


def read_file(path: Path, *, recompile: bool, mapped: bool, trust: bool) -> SavedModel:
    data = contents(path, mapped=mapped, resident=not recompile)
    archive, backend = _verify(aligned(data), recompile=recompile, trust=trust)
    constants, is_from_files = archive.sections["constants"], is_on_disk(path)
    if STAND_INS.encode() in archive.sections["graph"].tobytes():  # among its notes, and quicker found than decoded
        stand_ins.warn(path, stacklevel=3)
    if backend and is_from_files and not mapped:  # they are seldom needed again
        copy = pages.gathered(lambda: [constants], constants.size, may_use_disk=True)
        archive = replace(archive, sections={**archive.sections, "constants": copy})
        pages.release(constants)
    return SavedModel(archive, backend, is_from_files)


def to_bytes(archive: Archive) -> bytes:
    archive.write(file := io.BytesIO())
    return file.getvalue()


def read_bytes(data: bytes) -> SavedModel:
    archive, backend = _verify(aligned(data), recompile=False, trust=True)  # a pickle can run any code anyway
    return SavedModel(archive, backend, is_from_files=False)


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InputError(f"{path!r:.60} is not the path of a file", remedy="Pass one such as 'model.gwm'.")
    return Path(path)


def _verify(data: Array, *, recompile: bool, trust: bool) -> tuple[Archive, Backend | None]:
    """The checked contents of a file, and the back end for its code if that may run."""
    archive = Archive.read(data, is_checked=False)
    backend = None if recompile else _backend_of(archive)
    if backend and not trust:
        code = archive.sections["code"].copy()  # in a mapped file it could change after the check
        archive = replace(archive, sections={**archive.sections, "code": code})
        if signing.is_signed(archive):  # which proves more than the checksums would
            return archive, backend
    return Archive.read(data), backend if trust else None


def _backend_of(archive: Archive) -> Backend | None:
    """The back end for the file's code, if this very compiler made it and this machine runs it."""
    match archive.native:
        case {"build": {"target": str(target)} as build} if archive.sections.keys() >= {"code", "weights", "recipe"}:
            with contextlib.suppress(Error):
                backend = runnable_backend(target)
                return backend if build == _build(backend) else None
    return None


def _build(backend: Backend) -> dict[str, Any]:
    return {
        "compiler": f"{cache.compiler_version()} {backend.toolchain}",
        "target": backend.name,
        "triple": backend.triple,
    }
