"""Reads the text of a MIL program, such as the `model.mil` of a compiled model."""

from __future__ import annotations

import re

from graphweld.errors import UnsupportedError
from graphweld.formats.mil import syntax
from graphweld.formats.mil.blobs import Blobs
from graphweld.formats.mil.execution import run_function
from graphweld.formats.reading import Assembly, Request
from graphweld.ir import Graph

_PRINTOUT = re.compile(r"\[CoreML\d+\]\(%")


def read(text: str, request: Request) -> Graph:
    if _PRINTOUT.search(text) and not syntax.find_functions(text):
        remedy = "Save the converted model, and give its .mlpackage, or the model.mil of its compiled form."
        raise UnsupportedError("coremltools' printout of a program omits the weights and their shapes", remedy=remedy)
    with Assembly(request) as assembly:
        spans = syntax.find_functions(text)
        function = syntax.parse_function(text, spans[assembly.choose_function(list(spans))], request.origin())
        return run_function(function, assembly, Blobs(request.path, request.mapped))
