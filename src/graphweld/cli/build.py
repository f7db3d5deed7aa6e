"""`graphweld build`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from graphweld.cli.c_library import Library, write_library
from graphweld.cli.options import Destination, Machine, Source
from graphweld.errors import InputError

if TYPE_CHECKING:
    from graphweld.cli.job import Job


def build(source: Source, machine: Machine, destination: Destination, library: Library) -> int:
    """Compile a model into one .gwm file for gw.load_model, or into a C library."""
    from graphweld.cli.job import Job

    if (destination.file is None) == (library.folder is None):
        raise InputError("build needs one place for its result", remedy="Give either -o FILE.gwm or --c DIR.")
    library.refuse_if_unused()
    job = Job(source, machine, destination)
    if source.random:
        job.use_stand_ins()
    job.finish(_save(job, destination.file) if destination.file else write_library(job, library), to_file=False)
    return 0


def _save(job: Job, file: Path) -> str:
    """The code is never loaded, so it may be for another processor."""
    from graphweld.backends.interface import find_backend
    from graphweld.compiler import driver

    backend, precision = find_backend(job.machine.target), job.machine.precision.value
    driver.build(job.graph, precision, backend).save(file, state={})
    size = file.stat().st_size
    job.report["built"] = {"file": str(file), "bytes": size, "target": backend.name, "precision": precision}
    return f"{file}: {size:,} bytes, with code for {backend.name}"
