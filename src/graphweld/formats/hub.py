"""Models on Hugging Face, named as hf://owner/name/path or hf://owner/name@revision/path."""

from __future__ import annotations

import re
from pathlib import Path, PurePosixPath

from graphweld.errors import InputError, Origin, ReadError
from graphweld.formats.folders import stays_inside

SCHEME = "hf://"

_ADDRESS = re.compile(
    r"hf://((?P<kind>model|dataset|space)s/)?(?P<repository>[\w.-]+/[\w.-]+)"
    r"(@(?P<revision>refs/pr/\d+|[^/]+))?/(?P<path>.+?)/?"
)
_FOLDERS = (".mlmodelc", ".mlpackage")


def fetch(address: str) -> Path:
    """The model's place in huggingface_hub's cache, where the files that it names are put too, from the same commit."""
    import glob
    from urllib.parse import unquote

    where, match = Origin(address), _ADDRESS.fullmatch(address)
    if match is None or not stays_inside(match["path"]):
        raise InputError("this names no file on Hugging Face", where=where, remedy="Write hf://owner/name/file.onnx.")
    try:
        from huggingface_hub import hf_hub_download, snapshot_download
    except ImportError:
        remedy = "Install it with `pip install 'graphweld[hub]'`."
        raise InputError("hf:// sources need huggingface_hub", where=where, remedy=remedy) from None
    repository, kind, path = match["repository"], match["kind"], PurePosixPath(match["path"])
    revision = match["revision"] and unquote(match["revision"])
    try:
        if folder := next((it for it in (path, *path.parents) if it.suffix in _FOLDERS), None):
            files = f"{glob.escape(str(folder))}/*"
            file = Path(snapshot_download(repository, repo_type=kind, revision=revision, allow_patterns=files), path)
            if not file.exists():
                raise FileNotFoundError(f"there is no {path}")
            return file
        file = Path(hf_hub_download(repository, str(path), repo_type=kind, revision=revision))
        commit = file.parents[len(path.parts) - 1].name  # the cache names each snapshot's folder so
        for name in _weight_files(file):
            hf_hub_download(repository, str(path.parent / name), repo_type=kind, revision=commit)
    except ReadError as error:
        error.where = where
        raise
    except Exception as error:  # its HTTP and Xet clients each raise their own kinds, which vary by release
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        remedy = "Check the name and the connection. A private or gated model needs `hf auth login`."
        raise InputError(f"cannot download the model: {reason}", where=where, remedy=remedy) from None
    return file


def _weight_files(file: Path) -> list[str]:
    if file.suffix.lower() != ".onnx":
        return []
    from graphweld.formats.onnx.tensors import external_files

    return external_files(file)
