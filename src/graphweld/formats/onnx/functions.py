"""Operations that are defined by a body of others: a model's own functions, and the standard's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, defs, helper

from graphweld.errors import ReadError, UnsupportedError
from graphweld.formats.onnx.operations import OPERATIONS
from graphweld.formats.onnx.tensors import CODES
from graphweld.ir import Value

Opsets = Mapping[str, int]


def opsets_of(holder: onnx.ModelProto | FunctionProto) -> Opsets:
    return {_domain(entry.domain): entry.version for entry in holder.opset_import}


def operation_of(node: NodeProto) -> str:
    """The name in the table: bare for a standard operator, and otherwise with its domain."""
    return f"{node.domain}.{node.op_type}" if _domain(node.domain) else str(node.op_type)


def walk(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from walk(attribute.g.node)


def standard_functions() -> list[str]:
    """The standard operators that are read through their definitions."""
    schemas = (schema for schema in defs.get_all_schemas() if not schema.domain and _has_body(schema))
    return sorted(schema.name for schema in schemas if schema.name not in OPERATIONS)


class Functions:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._own = {(function.domain, function.name, function.overload): function for function in model.functions}

    def own(self, node: NodeProto) -> FunctionProto | None:
        return self._own.get((node.domain, node.op_type, node.overload)) if self._own else None

    def unsupported(self, nodes: Iterable[NodeProto], opsets: Opsets) -> Iterator[NodeProto]:
        """The nodes, here or in the functions that they call, that have neither a rule nor a body."""
        pending, unseen = [(nodes, opsets)], dict(self._own)
        while pending:
            nodes, opsets = pending.pop()
            for node in walk(nodes):
                if self.own(node) is not None:
                    if function := unseen.pop((node.domain, node.op_type, node.overload), None):
                        pending.append((function.node, {**opsets, **opsets_of(function)}))
                elif operation_of(node) not in OPERATIONS and _schema(node, opsets) is None:
                    yield node


def standard_body(
    node: NodeProto, attributes: Mapping[str, AttributeProto], inputs: Sequence[Any], opsets: Opsets
) -> FunctionProto:
    """The standard's definition of an operator, for these attributes and operand types."""
    schema = _schema(node, opsets)
    assert schema is not None
    if unknown := [name for name in attributes if name not in schema.attributes]:
        remedy = f"Its attributes are {', '.join(schema.attributes) or 'none'}."
        raise UnsupportedError(f"{node.op_type} with {', '.join(unknown)} is not supported", remedy=remedy)
    version = opsets[_domain(node.domain)]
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


def _schema(node: NodeProto, opsets: Opsets) -> Any:
    try:
        schema = defs.get_schema(node.op_type, opsets.get(_domain(node.domain), 0), _domain(node.domain))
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


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name
