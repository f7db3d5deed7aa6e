"""Reads the text of a MIL program, such as the `model.mil` of a compiled model."""

from __future__ import annotations

import contextlib
import json
import re
from pathlib import Path

from graphweld.contents import contents
from graphweld.errors import Error, UnsupportedError
from graphweld.formats.folders import locate
from graphweld.formats.mil import syntax
from graphweld.formats.mil.blobs import Blobs
from graphweld.formats.mil.execution import run_function
from graphweld.formats.reading import Assembly, Request, note
from graphweld.ir import Graph

_PRINTOUT = re.compile(r"\[CoreML\d+\]\(%")


def read(text: str, request: Request) -> Graph:
    if _PRINTOUT.search(text) and not syntax.find_functions(text):
        remedy = "Save the converted model, and give its .mlpackage, or the model.mil of its compiled form."
        raise UnsupportedError("coremltools' printout of a program omits the weights and their shapes", remedy=remedy)
    with Assembly(request) as assembly:
        spans = syntax.find_functions(text)
        function = syntax.parse_function(text, spans[assembly.choose_function(list(spans))], request.origin())
        _note_images(request.path)
        return run_function(function, assembly, Blobs(request.path, request.mapped))


def note_image(name: str, order: str) -> None:
    note(f"{name} is an image: pixel values from 0 to 255, with the channels first and in {order} order")


def _note_images(path: Path | None) -> None:
    """The program takes plain tensors. Only the description beside it, if there is one, tells of images."""
    with contextlib.suppress(Error, OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        if file := locate("metadata.json", path):
            description = json.loads(contents(file)[:])[0]
            for feature in (*description["inputSchema"], *description["outputSchema"]):
                if feature.get("colorspace") in ("RGB", "BGR"):
                    note_image(feature["name"], feature["colorspace"])
