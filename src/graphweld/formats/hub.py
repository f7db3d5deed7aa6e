"""Models on Hugging Face, named as hf://owner/name/path or hf://owner/name@revision/path."""

from __future__ import annotations

import re
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from graphweld.errors import InputError, Origin

SCHEME = "hf://"

_ADDRESS = re.compile(r"hf://(?P<repository>[\w.-]+/[\w.-]+)(@(?P<revision>[^/]+))?/(?P<path>.+?)/?")
_FOLDERS = (".mlmodelc", ".mlpackage")


def fetch(address: str) -> Path:
    """The model's place in huggingface_hub's cache, where the weight files that it names are put too."""
    where, match = Origin(address), _ADDRESS.fullmatch(address)
    if match is None or ".." in PurePosixPath(match["path"]).parts:
        raise InputError("this names no file on Hugging Face", where=where, remedy="Write hf://owner/name/file.onnx.")
    try:
        import huggingface_hub
    except ImportError:
        remedy = "Install it with `pip install 'graphweld[hub]'`."
        raise InputError("hf:// sources need huggingface_hub", where=where, remedy=remedy) from None
    repository, path = match["repository"], PurePosixPath(match["path"])
    revision = match["revision"] and unquote(match["revision"])
    try:
        if path.suffix in _FOLDERS:
            return Path(
                huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=f"{path}/*"), path
            )
        file = Path(huggingface_hub.hf_hub_download(repository, str(path), revision=revision))
        for name in _weight_files(file):
            huggingface_hub.hf_hub_download(repository, str(path.parent / name), revision=revision)
    except (OSError, ValueError, huggingface_hub.errors.EntryNotFoundError) as error:
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        remedy = "Check the name and the connection. A private or gated model needs `hf auth login`."
        raise InputError(f"cannot download the model: {reason}", where=where, remedy=remedy) from None
    return file


def _weight_files(file: Path) -> list[str]:
    if file.suffix != ".onnx":
        return []
    from graphweld.formats.onnx.tensors import external_files

    return external_files(file)
