"""Fuzzes a reader with atheris: any input must give a graph or a gw.Error.

    python tools/fuzz.py TARGET FOLDER [-max_total_time=60 ...]

TARGET is torchscript, fx, mil, relay or blobs. FOLDER holds sample inputs, and gains the new ones that are found.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import tempfile
from pathlib import Path

import atheris  # type: ignore[import-untyped, import-not-found, unused-ignore]

with atheris.instrument_imports(include=["graphweld.formats"]):
    import graphweld as gw
    import graphweld.formats.fx.reader
    import graphweld.formats.mil.reader
    import graphweld.formats.relay.reader
    import graphweld.formats.torchscript.reader
    from graphweld.formats.mil.blobs import Blobs

_FIRST_RECORD = 64


def read_text(dialect: str, data: bytes) -> None:
    with contextlib.suppress(gw.Error):
        gw.loads(data, dialect=dialect)


def read_blobs(folder: Path, data: bytes) -> None:
    (folder / "weight.bin").write_bytes(data)
    for element in ("fp16", "fp32", "int8", "uint4"):
        with contextlib.suppress(gw.Error):
            Blobs(folder / "model.mil").read("@model_path/weight.bin", _FIRST_RECORD, (2, 2), element)


def main() -> None:
    script, target, *options = sys.argv
    with tempfile.TemporaryDirectory() as folder:
        read = (
            functools.partial(read_blobs, Path(folder)) if target == "blobs" else functools.partial(read_text, target)
        )
        atheris.Setup([script, *options], read)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
