"""Finds the files that a model names, and keeps it from reading any outside its folder."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from graphweld.contents import note_version
from graphweld.errors import Origin, ReadError

_MEMBERS = "Manifest.json", "model.mil"  # what is read of a .mlpackage and of a .mlmodelc


def model_in(folder: Path) -> Path:
    for member in _MEMBERS:
        if os.path.isfile(folder / member):
            return folder / member
    remedy = "Name a model's file, or a Core ML folder (.mlmodelc or .mlpackage)."
    raise ReadError(f"the folder holds no {' or '.join(_MEMBERS)}", where=Origin(str(folder)), remedy=remedy)


def stays_inside(name: str) -> bool:
    return bool(name) and "\0" not in name and not Path(name).is_absolute() and ".." not in Path(name).parts


def locate(name: str, model: Path | None) -> Path | None:
    """The file that `model` calls `name`, or None if it is absent."""
    if stays_inside(name):
        if model is None:
            return None
        if not os.path.isfile(target := model.parent / name):
            note_version(target)
            return None
        if any(map(target.resolve().is_relative_to, _homes(model))):
            return target
    remedy = "Put the file in the model's folder, and name it by its path from there."
    raise ReadError(f"the file {name!r} is outside the model's folder", remedy=remedy)


def _homes(model: Path) -> Iterator[Path]:
    """Where links may lead. A download cache keeps the files in a store, and only links in the model's folder."""
    folder = model.parent.resolve()
    yield from (folder, model.resolve().parent)
    for above in folder.parents:
        if above.match("*s--*/snapshots"):  # huggingface_hub's: a store for the repository, and one that all share
            yield from (above.parent / "blobs", above.parent.parent / "blobs")
