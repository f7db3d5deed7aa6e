"""A live TorchScript graph in the form that a dump parses into, with the constants that a dump would leave out."""

from __future__ import annotations

from typing import Any

import torch

from graphweld.formats.aten import live
from graphweld.formats.aten.decompositions import mapped
from graphweld.formats.torchscript.syntax import Block, Definition, Node, Type, Use

_TYPES = {
    **{"TensorType": "Tensor", "IntType": "int", "FloatType": "float", "BoolType": "bool", "StringType": "str"},
    **{"ListType": "list", "TupleType": "tuple", "OptionalType": "optional", "NumberType": "Scalar"},
}


def convert(block: Any) -> Block:
    """A graph, or one of its blocks."""
    return Block([*map(_definition, block.inputs())], [*map(_node, block.nodes())], [*map(_use, block.outputs())])


def _node(node: Any) -> Node:
    if node.kind() == "prim::Constant":
        is_function = node.output().type().kind() == "FunctionType"  # left over from inlining
        attributes = {"value": None if is_function else mapped(node.output().toIValue(), _constant)}
    else:
        attributes = {name: getattr(node, node.kindOf(name))(name) for name in node.attributeNames()}
    overload = node.schema().partition("(")[0].partition(".")[2] or "default"
    results, operands = [*map(_definition, node.outputs())], [*map(_use, node.inputs())]
    return Node(results, node.kind(), attributes, operands, [*map(convert, node.blocks())], None, overload)


def _constant(value: Any) -> Any:
    return live.array_of(value) if isinstance(value, torch.Tensor) else live.plain(value)


def _definition(value: Any) -> Definition:
    return Definition(value.debugName(), _type(value.type()), None)


def _use(value: Any) -> Use:
    return Use(value.debugName(), None)


def _type(type: Any) -> Type:
    name = _TYPES.get(type.kind(), type.kind())
    return Type(name, tuple(map(_type, type.containedTypes())) if name in ("list", "tuple", "optional") else ())
