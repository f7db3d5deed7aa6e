"""A whole `.gwm`: its version, its header and its sections."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np

import graphweld
from graphweld import pages
from graphweld.errors import ReadError
from graphweld.formats.gwm import container
from graphweld.ir import Array

SIGNATURE = b"\x89GWM"
VERSION = 2

_MAGIC = struct.Struct("<4sI")
_PRECISIONS = ("default", "strict", "bfloat16", "tf32")


@dataclass(frozen=True)
class Archive:
    """`native` describes the code, which one build alone can use. The rest is portable."""

    precision: str
    native: Any
    sections: Mapping[str, Array]

    def with_state(self, state: Mapping[str, Array]) -> Archive:
        """Also holds the values that a model's state has reached."""
        parts = [array.ravel().view(np.uint8) for array in state.values()]
        return replace(self, sections={**self.sections, "state": np.concatenate(parts)}) if parts else self

    def state(self, initial: Mapping[str, Array]) -> dict[str, Array]:
        """The values that were saved for a state like this one, if any were."""
        if (data := self.sections.get("state")) is None:
            return {}
        ends = list(itertools.accumulate((array.nbytes for array in initial.values()), initial=0))
        if ends[-1] != data.size:
            raise ReadError("the saved state does not fit the graph", remedy="Save the model again.")
        parts = zip(initial.items(), itertools.pairwise(ends))
        return {
            name: data[start:end].copy().view(like.dtype).reshape(like.shape) for (name, like), (start, end) in parts
        }

    def write(self, file: BinaryIO) -> None:
        header = {"written_by": graphweld.__version__, "precision": self.precision, "native": self.native}
        for part in container.parts(_MAGIC.pack(SIGNATURE, VERSION), header, self.sections):
            pages.write_out(file, part)

    @classmethod
    def read(cls, data: Array, *, is_checked: bool = True) -> Archive:
        """Interprets none of the sections, and compares their checksums if it `is_checked`."""
        start = data[: _MAGIC.size].tobytes()
        if not start or not SIGNATURE.startswith(start[: len(SIGNATURE)]):
            problem = "this is not a .gwm file, or its first bytes have changed" if start else "the file is empty"
            raise ReadError(problem, remedy="Make one with `graphweld build` or model.save. gw.load reads the others.")
        version = _MAGIC.unpack(start)[1] if len(start) == _MAGIC.size else VERSION
        if version > VERSION:
            problem = f"the file has version {version} of the .gwm format, and this release reads up to {VERSION}"
            raise ReadError(problem, remedy="Upgrade graphweld, or build the file again with this release.")
        try:
            reader = container.Reader(data, _MAGIC.pack(SIGNATURE, max(version, 1)))
            section = reader.read if is_checked else reader.view
            sections = {name: section(name) for name in dict.fromkeys(["graph", "constants", *reader.names])}
            if reader.header.get("precision") not in _PRECISIONS:
                raise container.Damaged("its header names no known precision")
        except container.Damaged as damage:
            raise ReadError(f"the file is damaged: {damage}", remedy="Copy it again, or build it again.") from None
        return cls(reader.header["precision"], reader.header.get("native"), sections)
