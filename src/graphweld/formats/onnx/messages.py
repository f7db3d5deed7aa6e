"""ONNX's message classes, without the rest of its package, which takes as long to import as a model takes to read."""

from __future__ import annotations

import importlib.util
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Any

__all__ = [
    "AttributeProto",
    "FunctionProto",
    "GraphProto",
    "ModelProto",
    "NodeProto",
    "SparseTensorProto",
    "StringStringEntryProto",
    "TensorProto",
    "ValueInfoProto",
]


def _generated_module() -> Any:
    package: Any = importlib.util.find_spec("onnx")
    spec: Any = PathFinder.find_spec("onnx.onnx_ml_pb2", package.submodule_search_locations)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


if TYPE_CHECKING:
    from onnx import (
        AttributeProto,
        FunctionProto,
        GraphProto,
        ModelProto,
        NodeProto,
        SparseTensorProto,
        StringStringEntryProto,
        TensorProto,
        ValueInfoProto,
    )
else:
    _module = _generated_module()
    globals().update({name: getattr(_module, name) for name in __all__})
