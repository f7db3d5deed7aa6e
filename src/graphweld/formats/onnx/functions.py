"""Operations that are defined by a body of others: a model's own functions, and the standard's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from graphweld.errors import Origin
from graphweld.formats.onnx.messages import AttributeProto, FunctionProto, ModelProto, NodeProto
from graphweld.formats.onnx.operations import OPERATIONS
from graphweld.formats.reading import Request, unknown_operations

Opsets = Mapping[str, int]

# What a user can do about an operator whose name starts so. The first that fits is given.
_REMEDIES = (
    (
        (
            "com.microsoft.BeamSearch",
            "com.microsoft.GreedySearch",
            "com.microsoft.Sampling",
            "com.microsoft.WhisperBeam",
        ),
        "Use the model's encoder and decoder as files of their own, and search in Python.",
    ),
    (
        ("com.microsoft.", "com.ms."),
        "ONNX Runtime's tools wrote this file for other hardware: use its CPU variant, or the unoptimised one.",
    ),
    (("ai.onnx.ml.",), "Trees and other classical models are not tensor graphs: keep ONNX Runtime for them."),
    (
        ("ai.onnx.contrib.", "String", "Regex", "ImageDecoder"),
        "Export the network without its pre- and post-processing, and do those in Python.",
    ),
    (
        ("ATen", "org.pytorch.", "aten.", "prim."),
        "Export with torch.onnx.export(..., dynamo=True) and no ATen fallback, or load a .pt2 from torch.export.",
    ),
    (("",), "Export it without custom operators, or in PyTorch as a .pt2. docs/operations.md lists what is read."),
)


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

    def refuse_unsupported(self, nodes: Iterable[NodeProto], opsets: Opsets, request: Request) -> None:
        """Names them all at once, each with its first node."""
        unknown: dict[str, Origin] = {}
        for node in self.unsupported(nodes, opsets):
            unknown.setdefault(operation_of(node), request.origin(name=node.name or next(iter(node.output), None)))
        if unknown:
            remedies = (next(text for start, text in _REMEDIES if name.startswith(start)) for name in unknown)
            raise unknown_operations(unknown, " ".join(dict.fromkeys(remedies)))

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
