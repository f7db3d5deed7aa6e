"""Reads a package through its `Manifest.json`, or the `model.mlmodel` that the manifest names."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import json
import sys
from dataclasses import replace
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from graphweld.contents import contents
from graphweld.errors import InputError, ReadError, UnsupportedError
from graphweld.formats import stand_ins
from graphweld.formats.folders import locate
from graphweld.formats.mil.blobs import Blobs
from graphweld.formats.mil.execution import run_function
from graphweld.formats.mil.reader import note_image
from graphweld.formats.mlpackage.messages import colour_images, function_of, limited_inputs
from graphweld.formats.reading import Assembly, Request
from graphweld.ir import Graph
from graphweld.ir.graph import STAND_INS

_REMEDY = "Save or download the package again. If it came from Git, run `git lfs pull`."


def read(source: bytes, request: Request) -> Graph:
    path = request.path
    if source[:1] != b"\x08":  # a model starts with its version
        path, source = _root_model(source, path)
    model = _parse(source)
    functions, default = model.mlProgram.functions, model.description.defaultFunctionName
    if request.function is None and default:
        request = replace(request, function=default)
    with Assembly(request) as assembly:
        if stand_ins.KEY in model.description.metadata.userDefined:
            assembly.note(STAND_INS)
        name = assembly.choose_function(sorted(functions))
        described = next((it for it in model.description.functions if it.name == name), model.description)
        function = function_of(functions[name])._replace(limited=limited_inputs(described.input))
        for image, order in colour_images([*described.input, *described.output]):
            note_image(image, order)
        return run_function(function, assembly, Blobs(path, request.mapped))


def _root_model(manifest: bytes, path: Path | None) -> tuple[Path, bytes]:
    if path is None:
        raise InputError("a package's manifest does not hold the model", remedy="Give gw.load the package's folder.")
    try:
        listing = json.loads(bytes(manifest))
        name = "Data/" + listing["itemInfoEntries"][listing["rootModelIdentifier"]]["path"]
    except (ValueError, LookupError, TypeError) as error:
        raise ReadError(f"the manifest is damaged or names no model: {error}", remedy=_REMEDY) from None
    if (file := locate(name, path)) is None:
        raise ReadError(f"the package has no {name}", remedy=_REMEDY)
    return file, contents(file)[:]


def _parse(source: bytes) -> Any:
    model = model_class()()
    try:
        model.ParseFromString(bytes(source))
    except (importlib.import_module("google.protobuf.message").DecodeError, UnicodeDecodeError):
        raise ReadError(
            "the Core ML model is cut off or corrupt: its protobuf does not parse", remedy=_REMEDY
        ) from None
    if (kind := model.WhichOneof("Type")) is None:
        raise ReadError("the Core ML model is cut off or corrupt: it holds no program", remedy=_REMEDY)
    if kind != "mlProgram":
        remedy = "Convert the original model with convert_to='mlprogram'."
        raise UnsupportedError(f"the Core ML model is a {kind}, not an ML program", remedy=remedy)
    return model


@functools.cache
def model_class() -> Any:
    """coremltools' generated class, without the rest of it: that imports every framework it finds, taking seconds."""
    found = importlib.util.find_spec("coremltools")
    if found is None or found.origin is None:
        remedy = "Install it with `pip install 'graphweld[coreml]'`. A compiled model (.mlmodelc) does without it."
        raise UnsupportedError("a Core ML package needs coremltools", remedy=remedy)
    schema = ModuleSpec(f"{__package__}._schema", None, is_package=True)
    schema.submodule_search_locations = [str(Path(found.origin).with_name("proto"))]
    sys.modules[schema.name] = importlib.util.module_from_spec(schema)
    return importlib.import_module(f"{schema.name}.Model_pb2").Model
