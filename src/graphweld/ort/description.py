"""What a session tells of its model: inputs, outputs and metadata, spelled as ONNX Runtime spells them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from graphweld.formats.onnx.messages import ModelProto, TensorProto, ValueInfoProto
from graphweld.formats.onnx.tensors import initializers

_FIRST_OVERRIDING_VERSION = 4  # of the format. Before it, every initializer had to be listed as an input
_NO_VERSION = 2**63 - 1

Shape = list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class NodeArg:
    def __init__(self, declared: ValueInfoProto, inferred: Callable[[str], Any] = lambda name: None) -> None:
        self.name, self._declared, self._inferred = declared.name, declared.type, inferred

    @property
    def type(self) -> str:
        is_declared = self._declared.WhichOneof("value")
        return _spelled(self._declared if is_declared else self._inferred(self.name) or self._declared)

    @property
    def shape(self) -> Shape:
        """What the file leaves open is filled in by ONNX's shape inference."""
        declared = _shape(self._declared)
        if declared is None or not all(isinstance(size, int) for size in declared):
            found = _shape(self._inferred(self.name) or self._declared, is_inferred=True) or []
            if declared is None:
                return found
            if len(found) == len(declared):
                return [new if old is None or isinstance(new, int) else old for old, new in zip(declared, found)]
        return declared

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


class Description:
    def __init__(self, model: ModelProto, named: Mapping[str, int], denoted: Mapping[str, int]) -> None:
        """The model has been parsed without its large weights. The others fix sizes, by name and by denotation."""
        self.model, graph = model, model.graph
        self.sizes = {
            size.dim_param: fixed
            for it in graph.input
            for size in it.type.tensor_type.shape.dim
            if size.dim_param and (fixed := named.get(size.dim_param, denoted.get(size.denotation.lower()))) is not None
        }
        for size in (size for it in (*graph.input, *graph.output) for size in it.type.tensor_type.shape.dim):
            if size.dim_param in self.sizes:
                size.dim_value = self.sizes[size.dim_param]
        weights, inferred = initializers(graph), functools.cache(functools.partial(_inferred_types, model))
        self.inputs = [it for it in graph.input if it.name not in weights]
        may_override = model.ir_version >= _FIRST_OVERRIDING_VERSION
        self.overridable = [it for it in graph.input if it.name in weights and may_override]
        self.outputs = [NodeArg(it, lambda name: inferred().get(name)) for it in graph.output]

    def metadata(self) -> ModelMetadata:
        model, graph = self.model, self.model.graph
        version = model.model_version if model.HasField("model_version") else _NO_VERSION
        custom = {entry.key: entry.value for entry in model.metadata_props}
        return ModelMetadata(
            model.producer_name, graph.name, model.domain, model.doc_string, graph.doc_string, version, custom
        )


def _inferred_types(model: ModelProto) -> dict[str, Any]:
    from onnx import shape_inference

    with contextlib.suppress(shape_inference.InferenceError, ValueError, RuntimeError):
        model = shape_inference.infer_shapes(model.SerializeToString())
    return {it.name: it.type for it in model.graph.output}


def tensor_type(code: int) -> str:
    return f"tensor({TensorProto.DataType.Name(code).lower()})"


def _spelled(type: Any) -> str:
    match type.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_spelled(type.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_spelled(type.optional_type.elem_type)})"
    return tensor_type(type.tensor_type.elem_type)


def _shape(type: Any, *, is_inferred: bool = False) -> Shape | None:
    type = type.optional_type.elem_type if type.HasField("optional_type") else type
    if not type.tensor_type.HasField("shape"):
        return None
    return [_size(size, is_inferred) for size in type.tensor_type.shape.dim]


def _size(size: Any, is_inferred: bool) -> int | str | None:
    if size.HasField("dim_value"):
        return size.dim_value if size.dim_value >= 0 else None
    return None if size.dim_param.startswith("unk__") and is_inferred else size.dim_param or None
