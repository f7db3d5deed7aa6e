"""Running a parsed TorchScript graph against the builder. `prim::` operations are here; the rest are ATen's."""

from __future__ import annotations

import functools
import importlib
import math
import re
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphweld import ops
from graphweld.errors import Error, Origin, ReadError, UnsupportedError
from graphweld.formats import aten
from graphweld.formats.aten import Number, Program, Tensor, control, dumped
from graphweld.formats.aten.scalars import python_dtype
from graphweld.formats.aten.tensors import new_list, reading
from graphweld.formats.printed_types import Printed, contradiction, note_if_rounded
from graphweld.formats.reading import Request, undefined_value, unknown_operations
from graphweld.formats.torchscript.syntax import Block, Node, PrintedTensor, Type, Use, cut_off
from graphweld.ir import Array, Expr, current
from graphweld.ir.types import BOOL, F32, F64, FLOATS, I64

SCALAR_TYPES = {"int": I64, "float": F64, "bool": BOOL, "Scalar": F64}
# What `optimize_for_inference` makes of the operations that it runs in oneDNN's layout.
_MKLDNN = {
    **{"HardSwish": "hardswish", "HardSigmoid": "hardsigmoid", "HardTanh": "hardtanh", "Clamp": "hardtanh"},
    **{"ScalarMul": "mul", "LayerNorm": "layer_norm"},
}
_SYNONYMS = {
    "trt::const": "aten::alias",
    "prim::mkldnn_convolution": "aten::conv2d",
    **dict.fromkeys(("onnx::Constant", "prim::ConstantMKLDNNTensor"), "prim::Constant"),
    **{f"prim::MKLDNN{kind}{end}": f"aten::{name}{end}" for kind, name in _MKLDNN.items() for end in ("", "_")},
}
_ROUNDED_FROM = 100_000  # an integer printed as a float keeps only five digits, so its value is missing
_TEMPLATE = "prim::BailoutTemplate"  # the graph to resume in if a guard fails
_CONVERSIONS = {"int": "Int", "float": "Float", "bool": "Bool"}


class Module(NamedTuple):
    """A submodule. Its tensors are the missing constants whose names start with `prefix`."""

    prefix: str


class Instance(ABC):
    """A module that was loaded, and so has its attributes."""

    @abstractmethod
    def get(self, name: str) -> Any: ...

    @abstractmethod
    def set(self, name: str, value: Any) -> None: ...


def weight_names(graph: Block) -> list[str]:
    """The names of the tensors that the graph holds or takes from its module without printing their sizes."""
    paths: dict[str, str] = {}
    names = []
    for node in graph.walk():
        if node.kind == "prim::GetAttr" and node.results and node.operands:
            path = f"{paths.get(node.operands[0].name, '')}{node.attributes.get('name')}"
            paths[node.results[0].name] = f"{path}."
            if node.results[0].type.is_tensor and node.results[0].type.shape is None:
                names.append(path)
        elif node.results and node.attributes.get("value") == PrintedTensor(None):
            name, type, _ = node.results[0]
            names += [_constant_name(name)] if type.shape is None else []
    return names


def _constant_name(name: str) -> str:
    return f"const_{name}" if name.isdigit() else name


@functools.lru_cache(1024)
def _table_name(kind: str) -> str | None:
    namespace, _, name = _SYNONYMS.get(kind, kind).rpartition("::")
    return name if namespace in ("aten", "prim", "") else None


def _exported() -> Any:
    """Only a graph that has ONNX's operations waits for their import."""
    return importlib.import_module("graphweld.formats.torchscript.exported")


def is_known(kind: str, graph: Block) -> bool:
    if kind.startswith(_TEMPLATE):
        return True
    if kind in graph.subgraphs:
        return all(is_known(node.kind, graph.subgraphs[kind]) for node in graph.subgraphs[kind].nodes)
    if (name := _table_name(kind)) is None:
        return kind.startswith("onnx::") and _exported().supports(kind.removeprefix("onnx::"))
    return name in _PRIMITIVES or (dumped.is_known if kind.startswith("aten::") else aten.supports)(name)


def can_try(node: Node, graph: Block) -> bool:
    """With its overload known, an operation that the table lacks may yet have a decomposition."""
    return (node.overload is not None and node.kind.startswith("aten::")) or is_known(node.kind, graph)


def unsupported(graph: Block, request: Request) -> Error:
    """The one error that lists every unknown operation of a graph and its subgraphs."""
    found: dict[str, Origin] = {}
    pending = [graph]
    for block in pending:
        pending += block.subgraphs.values()
        for node in block.walk():
            if node.kind not in block.subgraphs and not can_try(node, block):
                found.setdefault(node.kind, request.origin(node.line))
    for kind, origin in found.items():
        if re.fullmatch(r"(prim::[A-Z]\w*|fusion_group)_\d+", kind):
            return cut_off(origin, f"the end of the subgraph `with {kind}`")
    error = dumped.advise(unknown_operations(found))
    if found.keys() & {"prim::CallMethod", "prim::CallFunction"}:
        error.remedy = "The dump does not hold what it calls. Print the module's inlined_graph instead of its graph."
    return error


class Execution:
    """The values of one graph or subgraph, by name."""

    def __init__(self, program: Program, graph: Block, *, is_outermost: bool = False) -> None:
        self.program, self.graph, self.is_outermost = program, graph, is_outermost
        self.values: ChainMap[str, Any] = ChainMap()
        # Torch-TensorRT adds to its constants "in place", and means a new tensor.
        self._frozen = {result.name for node in graph.nodes if node.kind == "trt::const" for result in node.results}

    def run(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        if len(arguments) != len(block.parameters):
            raise ReadError(f"a block takes {len(block.parameters)} values, but is given {len(arguments)}")
        outer = self.values
        self.values = outer.new_child()  # what a block defines ends with it
        try:
            for (name, type, line), argument in zip(block.parameters, arguments):
                with self._at(line, None, name):
                    _check(type, argument)
                self.values[name] = argument
            for node in block.nodes:
                with self._at(node.line, node.kind, node.results[0].name if node.results else None):
                    self._define(node, self._apply(node, [self._use(use) for use in node.operands]), block)
            return [self._use(use) for use in block.results]
        finally:
            self.values = outer

    def _at(self, line: int | None, operation: str | None, name: str | None) -> Any:
        return current().at(self.program.request.origin(line, operation, name))

    def _use(self, use: Use) -> Any:
        try:
            return self.values[use.name]
        except KeyError:
            raise undefined_value(f"%{use.name}", self.program.request.origin(use.line)) from None

    def _apply(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        if node.kind.startswith(_TEMPLATE):
            return [None]
        if subgraph := self.graph.subgraphs.get(node.kind):
            results = Execution(self.program, subgraph).run(subgraph, operands)
            # A differentiable graph goes on to return what its backward pass needs.
            return results[: len(node.results)] if "Differentiable" in node.kind else results
        if not can_try(node, self.graph):
            raise unsupported(self.graph, self.program.request)
        if (name := _table_name(node.kind)) is None:
            return _exported().apply(node.kind.removeprefix("onnx::"), node, operands, self.run)
        if node.operands and node.operands[0].name in self._frozen:
            name = name.removesuffix("_")
        if name in _PRIMITIVES:
            try:
                return _PRIMITIVES[name](self, node, operands)
            except (LookupError, ValueError, TypeError, OverflowError) as error:
                raise ReadError(f"{node.kind} is malformed: {error}") from error
        # Until 2018 scalar arguments were attributes, and a list's items were separate operands and results.
        attributes = {key: _scalar_attribute(value) for key, value in node.attributes.items()}
        is_spread = name in ("cat", "stack") and operands and isinstance(operands[0], Tensor)
        if node.overload is None:
            result = dumped.call(name, None, [operands] if is_spread else operands, attributes)
        else:
            result = dumped.call_or_decompose(name, node.overload, operands, attributes)
        type = node.results[0].type if len(node.results) == 1 else None
        if type is None or (isinstance(result, list) and type.is_tensor and type.name != "?"):
            return result if isinstance(result, list | tuple) else [result] * len(node.results[:1])
        if type.name in _CONVERSIONS and isinstance(result, int | float | Number):
            result = aten.call(_CONVERSIONS[type.name], [result])
        return [result]

    def _define(self, node: Node, results: Sequence[Any], block: Block) -> None:
        if len(results) != len(node.results):
            raise ReadError(f"{len(node.results)} results are printed, but the operation gives {len(results)}")
        for (name, type, _), result in zip(node.results, results):
            _check(type, result)
            self.values[name] = result
            if self.is_outermost and block is self.graph:
                self.program.name(name, result)

    def constant(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        ((name, type, _),) = node.results
        return [self._literal(node.attributes.get("value"), type, _constant_name(name))]

    def _literal(self, value: Any, type: Type, name: str) -> Any:
        if type.name == "optional":
            return self._literal(value, type.items[0], name)
        if isinstance(value, PrintedTensor):
            return self._tensor(value, type, name)
        if isinstance(value, np.ndarray):
            return self.program.weight(name, array=value) if value.ndim else self._number(name, value)
        if value == ["<Tensors>"]:
            return self._weight_list(name)
        if isinstance(value, list | tuple):
            types = type.items if type.name == "tuple" else (type.items or (type,)) * len(value)
            items = [self._literal(item, of, f"{name}.{at}") for at, (item, of) in enumerate(zip(value, types))]
            return tuple(items) if type.name == "tuple" else new_list(items)
        if isinstance(value, str) and value.startswith("<") and type.name not in ("str", "string"):
            raise UnsupportedError(f"the dump leaves out the value {value}", remedy="Print a traced graph instead.")
        return aten.call(_CONVERSIONS[type.name], [value]) if type.name in _CONVERSIONS else value

    def _number(self, name: str, array: Array) -> Tensor:
        # Each subgraph numbers its values afresh.
        return self.program.literal(name if self.is_outermost else f"{name}_line_{current().origin.line}", array)

    def _weight_list(self, name: str) -> list[Any]:
        """A list of tensors whose length the dump does not print, such as the weights of an LSTM."""
        request, items = self.program.request, list[Any]()
        while (item := f"{name}.{len(items)}") in request.shapes or item in request.weights:
            items.append(self.program.weight(item))
        if not items:
            remedy = f"Give {name}.0, {name}.1 and so on, with --weights or --shape."
            raise UnsupportedError(f"the dump does not hold the list of tensors {name}", remedy=remedy)
        return new_list(items)

    def _tensor(self, printed: PrintedTensor, type: Type, name: str) -> Tensor:
        elements = printed.elements
        sizes: Any = type.shape if printed.shape is None else printed.shape
        if elements is None or (sizes and len(elements) != math.prod(size or 0 for size in sizes)):
            return self.program.weight(name, sizes, type.dtype or printed.dtype)
        is_whole = all(isinstance(element, int) for element in elements)
        dtype = type.dtype or printed.dtype or (I64 if is_whole else F32 if len(elements) > 1 else F64)
        if dtype not in FLOATS and any(isinstance(x, float) and abs(x) >= _ROUNDED_FROM for x in elements):
            return self.program.weight(name, sizes, dtype)
        array = np.array(elements).astype(dtype).reshape(sizes or (() if len(elements) == 1 else -1))
        if not array.ndim:
            note_if_rounded(elements[0])
            return self._number(name, array)
        if dtype in FLOATS and name not in self.program.request.weights:
            self.program.note(f"{name} has only the few digits that the source prints; --weights can replace it")
        return self.program.weight(name, array=array)

    def get_attribute(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        ((_, type, _),), (module,) = node.results, operands
        if isinstance(module, Instance):
            return [module.get(node.attributes["name"])]
        if not isinstance(module, Module):
            raise UnsupportedError(
                f"{module!r} is not a module", remedy="Print the graph of a traced or frozen module."
            )
        path = module.prefix + node.attributes["name"]
        if type.is_module:
            return [Module(f"{path}.")]
        return [self.program.attributes.get(path, lambda: self._saved(path, type))]

    def _saved(self, path: str, type: Type) -> Any:
        request = self.program.request
        if type.name == "optional" and (path in request.shapes or path in request.weights):
            type = type.items[0]
        if type.is_tensor:
            return self.program.weight(path, type.shape, type.dtype)
        if type.name == "list" and type.items[0].is_tensor:
            return self._weight_list(path)
        if type.name in ("optional", "None", "NoneType") or (
            path.rpartition(".")[2] == "training" and path not in request.weights
        ):
            assumed = False if type.name == "bool" else None
            self.program.note(f"{path} is taken as {assumed}")
            return assumed
        if type.name not in SCALAR_TYPES:
            remedy = "Print the graph of a traced or frozen module."
            raise UnsupportedError(f"the dump does not hold the {type.name} {path}", remedy=remedy)
        value = self.program.weight(path, (), SCALAR_TYPES[type.name]).value
        return request.weights[path].astype(value.dtype).item() if path in request.weights else Number(value)

    def set_attribute(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        module, value = operands
        if isinstance(module, Instance):
            module.set(node.attributes["name"], value)
            return []
        if not isinstance(module, Module) or not isinstance(value, Tensor | Number | int | float):
            raise UnsupportedError("only a module's tensors and numbers can be assigned", remedy="Return it instead.")
        path = module.prefix + node.attributes["name"]

        def saved() -> Any:
            if isinstance(value, Tensor):
                return self.program.weight(path, value.shape, value.dtype)
            return Number(self.program.weight(path, (), python_dtype(value)).value)

        self.program.attributes.set(path, saved, value)
        return []

    def branch(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        then, otherwise = node.blocks
        return control.branch(aten.call("Bool", operands), lambda: self.run(then, []), lambda: self.run(otherwise, []))

    def loop(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        (block,), (count, condition, *initial) = node.blocks, operands

        def body(step: Any, carried: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
            again, *following = self.run(block, [step, *carried])
            if len(following) != len(carried):
                raise ReadError(f"the loop carries {len(carried)} values, but its block returns {len(following)}")
            return aten.call("Bool", [again]), following

        count = aten.call("Int", [count])
        steps = ops.define_size(ops.maximum(count.value, 0)) if isinstance(count, Number) else count
        return control.loop(steps, aten.call("Bool", [condition]), initial, body)

    def raise_exception(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        raise control.Raised(f"the model raises an exception: {operands[0]}", remedy="Check the inputs' shapes.")


def _scalar_attribute(value: Any) -> Any:
    match value:
        case PrintedTensor([element]):
            return element
    return value


def _check(type: Type, value: Any) -> None:
    """Refuses a value that contradicts its printed type."""
    if isinstance(value, tuple) and type.name == "tuple":
        if len(value) != len(type.items):
            raise contradiction(f"a tuple of {len(type.items)}", value)
        for item_type, item in zip(type.items, value):
            _check(item_type, item)
    elif isinstance(value, Tensor):
        if type.name in (*SCALAR_TYPES, "tuple", "list"):
            raise contradiction(type.name, value)
        if type.shape is not None:
            shape = (None,) * len(value.shape) if type.may_be_unranked else type.shape
            Printed(shape, type.dtype or value.dtype).check(value.type)
    elif type.dtype is not None and isinstance(value, int | float | Expr | Number | list | tuple):
        raise contradiction(type.name, value)


def _simple(function: Callable[..., Sequence[Any]]) -> Callable[[Execution, Node, list[Any]], Sequence[Any]]:
    return lambda execution, node, operands: function(*operands)


_PRIMITIVES: dict[str, Callable[[Execution, Node, list[Any]], Sequence[Any]]] = {
    "Constant": Execution.constant,
    "GetAttr": Execution.get_attribute,
    "SetAttr": Execution.set_attribute,
    "If": Execution.branch,
    "Loop": Execution.loop,
    "RaiseException": Execution.raise_exception,
    "FusedConcat": lambda execution, node, operands: [aten.call("cat", [operands], node.attributes)],
    "VarConcat": _simple(lambda *operands: [aten.call("cat", [list(operands[:-1]), operands[-1]])]),
    "VarStack": _simple(lambda *operands: [aten.call("stack", [list(operands[:-1]), operands[-1]])]),
    "ListConstruct": _simple(lambda *items: [new_list(list(items))]),
    "TupleConstruct": _simple(lambda *items: [items]),
    "DictConstruct": _simple(lambda *items: [dict(zip(items[::2], items[1::2], strict=True))]),
    "TupleIndex": _simple(lambda items, index: [aten.call("__getitem__", [items, index])]),
    # The executor's guards hold, since the types that they promise are checked against the printed ones.
    **dict.fromkeys(("TypeCheck", "RequiresGradCheck"), _simple(lambda *tensors: [*tensors, True])),
    **dict.fromkeys(("CudaFusionGuard", "TensorExprDynamicGuard"), _simple(lambda *tensors: [True])),
    "Guard": _simple(lambda tensor: [tensor]),
    "BailOut": _simple(lambda template, tensor, *live: [tensor]),
    "BroadcastMKLDNNTensors": _simple(lambda *tensors: aten.call("broadcast_tensors", [list(tensors)])),
    "Print": _simple(lambda *items: []),
    "Uninitialized": _simple(lambda: [control.UNINITIALIZED]),
    **dict.fromkeys(("ListUnpack", "TupleUnpack"), _simple(reading)),
    **dict.fromkeys(("None", "Undefined", "AutogradZero"), _simple(lambda: [None])),
    **dict.fromkeys(
        ("unchecked_cast", "unchecked_unwrap_optional", "_unwrap_optional", "profile", "wait"),
        _simple(lambda *same: same),
    ),
}
