"""The standard's operators that the onnx package defines by a body of others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, defs, helper

from graphweld.errors import ReadError, UnsupportedError
from graphweld.formats.onnx.operations import OPERATIONS
from graphweld.formats.onnx.tensors import CODES
from graphweld.ir import Value


def standard_functions() -> list[str]:
    """The standard operators that are read through their definitions."""
    schemas = (schema for schema in defs.get_all_schemas() if not schema.domain and _has_body(schema))
    return sorted(schema.name for schema in schemas if schema.name not in OPERATIONS)


def is_defined(node: NodeProto, version: int) -> bool:
    return _schema(node, version) is not None


def standard_body(
    node: NodeProto, attributes: Mapping[str, AttributeProto], inputs: Sequence[Any], version: int
) -> FunctionProto:
    """The standard's definition of an operator, for these attributes and operand types."""
    schema = _schema(node, version)
    assert schema is not None
    if unknown := [name for name in attributes if name not in schema.attributes]:
        remedy = f"Its attributes are {', '.join(schema.attributes) or 'none'}."
        raise UnsupportedError(f"{node.op_type} with {', '.join(unknown)} is not supported", remedy=remedy)
    try:
        if schema.has_context_dependent_function:
            call = NodeProto(op_type=node.op_type, domain=node.domain, input=node.input, output=node.output)
            for name, attribute in attributes.items():
                call.attribute.append(attribute)
                call.attribute[-1].name = name
            data = schema.get_context_dependent_function_with_opset_version(
                _nearest(schema.context_dependent_function_opset_versions, version),
                call.SerializeToString(),
                [_type_of(x).SerializeToString() for x in inputs],
            )
        else:
            data = schema.get_function_with_opset_version(_nearest(schema.function_opset_versions, version))
    except (ValueError, RuntimeError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ReadError(f"the arguments of {node.op_type} do not fit: {error}") from None
    function = FunctionProto.FromString(data)
    if not function.node:
        raise ReadError(f"ONNX does not define {node.op_type} for these operands and attributes")
    function.attribute_proto.extend(it.default_value for it in schema.attributes.values() if it.default_value.name)
    return function


def _schema(node: NodeProto, version: int) -> Any:
    try:
        schema = defs.get_schema(node.op_type, version, node.domain.removesuffix("ai.onnx"))
    except (defs.SchemaError, TypeError):
        return None
    return schema if _has_body(schema) else None


def _has_body(schema: Any) -> bool:
    return schema.has_function or schema.has_context_dependent_function


def _nearest(versions: Sequence[int], wanted: int) -> int:
    return max((version for version in versions if version <= wanted), default=min(versions))


def _type_of(x: Any) -> onnx.TypeProto:
    if isinstance(x, list) and x:
        return helper.make_sequence_type_proto(_type_of(x[0]))
    if not isinstance(x, Value):
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(CODES[x.dtype], [n if isinstance(n, int) else str(n) for n in x.shape])
