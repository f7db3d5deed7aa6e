"""Operations that are defined by a body of others: a model's own functions, and the standard's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from graphweld.formats.onnx.messages import AttributeProto, FunctionProto, ModelProto, NodeProto
from graphweld.formats.onnx.operations import OPERATIONS

Opsets = Mapping[str, int]


def opsets_of(holder: ModelProto | FunctionProto) -> Opsets:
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


class Functions:
    def __init__(self, model: ModelProto) -> None:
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
                elif operation_of(node) not in OPERATIONS and not _is_defined(node, opsets):
                    yield node


def version_of(node: NodeProto, opsets: Opsets) -> int:
    return opsets.get(_domain(node.domain), 0)


def _is_defined(node: NodeProto, opsets: Opsets) -> bool:
    from graphweld.formats.onnx.definitions import is_defined

    return is_defined(node, version_of(node, opsets))


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name
