"""Runs ONNX nodes against the builder.

A name holds a tensor, a list of tensors for a sequence, or None for an empty optional. Arithmetic on shapes is done as
it is met, so that what reaches Reshape or Expand is a list of numbers and expressions of the inputs' sizes.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphweld import ops
from graphweld.errors import GraphError, ReadError, UnsupportedError
from graphweld.formats.common import stretched
from graphweld.formats.known import known
from graphweld.formats.onnx.functions import Functions, Opsets, operation_of, opsets_of, version_of
from graphweld.formats.onnx.messages import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
)
from graphweld.formats.onnx.operations import OPERATIONS
from graphweld.formats.onnx.operations.table import Subgraph
from graphweld.formats.onnx.sizes import SHAPE_SIZED, as_tensor, deciding_inputs
from graphweld.formats.onnx.tensors import PACKED_BITS, WEIGHT, WIDENED, Storage, dtype_of, initializers
from graphweld.formats.onnx.wire import REMEDY
from graphweld.formats.reading import Assembly, unknown_operations
from graphweld.formats.tables import NotKnownError
from graphweld.ir import Array, DType, Value, current
from graphweld.ir.types import FLOATS, I8

_READ_ONLY_TYPES = {"Shape", "Size", "SequenceLength", "OptionalHasElement", "Constant"}
_GATHER_QUANTIZED = "com.microsoft.GatherBlockQuantized"
_QUANTIZE = {"QuantizeLinear", "com.microsoft.QuantizeLinear"}
_KEEP_TYPE = {"Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_READ_ONLY_VALUES = {
    *_QUANTIZE,
    *_KEEP_TYPE,
    _GATHER_QUANTIZED,
    "DequantizeLinear",
    "Cast",
    "com.microsoft.DequantizeLinear",
}  # so a wider type does no harm
# The operators that broadcast their operands together, and how many last axes take no part in that.
_BROADCASTING = {"MatMul": 2} | dict.fromkeys(
    (
        *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "Sum", "Mean", "PRelu", "Where"),
        *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
        *("And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift"),
    ),
    0,
)


class Scope(NamedTuple):
    values: ChainMap[str, Any]
    opsets: Opsets
    attributes: Mapping[str, AttributeProto]  # those of the function call that is being expanded


class Program:
    def __init__(self, assembly: Assembly, storage: Storage, functions: Functions) -> None:
        self.assembly, self.storage, self.functions = assembly, storage, functions
        self._known: dict[Value, Array] = {}
        self._sizes: dict[Any, Value] = {}
        self._widened: dict[Value, int] = {}  # ONNX's codes of the types that these stand for
        self._weights: dict[str, tuple[Any, Value]] = {}  # by name: the stored tensor, and its value

    def run(self, graph: GraphProto, scope: Scope) -> list[Any]:
        """The outputs of a graph whose inputs are in scope."""
        for name, tensor in initializers(graph).items():
            if name not in scope.values.maps[0]:
                scope.values[name] = (
                    self.stored(tensor, name) if isinstance(tensor, TensorProto) else self._sparse(tensor)
                )
        self._execute(graph.node, scope)
        return [self._lookup(output.name, scope) for output in graph.output]

    def stored(self, tensor: TensorProto, name: str) -> Value:
        """A tensor of the model. If it is a weight it gets `name`, numbered where another scope has used that."""
        stem, count = name, 1
        while name in self._weights:
            if self._weights[name][0] == tensor:
                return self._weights[name][1]
            name = f"{stem}#{(count := count + 1)}"
        is_packed = tensor.data_type in PACKED_BITS and np.prod(tensor.dims) > SHAPE_SIZED
        if (array := self.storage.read_packed(tensor) if is_packed else self.storage.read(tensor)) is None:
            if name not in self.assembly.request.weights:
                file = next(entry.value for entry in tensor.external_data if entry.key == "location")
                self.assembly.note(f"{file} was not found, so the weights in it are missing")
            dtype = WIDENED.get(tensor.data_type) or dtype_of(tensor.data_type)
            value = self.assembly.absent_constant(name, tuple(tensor.dims), dtype)
        elif is_packed:
            bits, signed = PACKED_BITS[tensor.data_type], WIDENED[tensor.data_type] == I8
            with self.assembly:  # a weight lives in the outermost region
                integers = ops.unpack(ops.constant(array), bits=bits, shape=tuple(tensor.dims), signed=signed)
                value = ops.compressed_weight(integers, name=name)
        else:
            value = self.constant(array, name, tensor.doc_string == WEIGHT)
        if value not in self._known:
            self._weights[name] = tensor, value
        if tensor.data_type in WIDENED:
            self._widened[value] = tensor.data_type
        return value

    def _sparse(self, tensor: SparseTensorProto) -> Value:
        return self.constant(self.storage.read_sparse(tensor), tensor.values.name)

    def constant(self, array: Array, name: str, is_weight: bool = False) -> Value:
        given = self.assembly.request.weights.get(name)
        if given is not None and given.shape == array.shape:
            array = given.astype(array.dtype, copy=False)
        if name and (
            is_weight or given is not None or array.size > SHAPE_SIZED or (array.ndim and array.dtype in FLOATS)
        ):
            return ops.constant(array, name=name)
        return self.settled(ops.constant(array))

    def settled(self, value: Any) -> Any:
        """`value`, as a plain constant or a list of sizes if it is small and can be worked out."""
        if not isinstance(value, Value) or not value.type.is_static or value.type.size not in range(SHAPE_SIZED + 1):
            return value
        if value.made_by(ops.dequantize):  # even a small weight stays quantised
            return value
        if value not in self._known and (array := known(value)) is not None:
            if (node := value.made_by(ops.constant)) is None:
                value = self._tensor(np.asarray(array), value.dtype)
            if node is None or node.attrs["name"] is None:
                self._known[value] = np.asarray(array)
        return value

    def _tensor(self, array: Array, dtype: DType) -> Value:
        """Exporters work out the same shapes again and again."""
        if array.dtype != object:
            return as_tensor(array, dtype)
        if (key := (current(), array.shape, dtype, *array.flat)) not in self._sizes:
            self._sizes[key] = as_tensor(array, dtype)
        return self._sizes[key]

    def _lookup(self, name: str, scope: Scope) -> Any:
        if name and name not in scope.values:
            raise ReadError(f"{name} is used, but nothing before it defines it", remedy=REMEDY)
        value = scope.values[name] if name else None
        if isinstance(value, Value) and current().parent and value in self._known and value not in self._widened:
            array, value = self._known[value], as_tensor(self._known[value], value.dtype)  # captured, it would be data
            self._known[value] = array
        return value

    def _execute(self, nodes: Iterable[NodeProto], scope: Scope) -> None:
        for node in nodes:
            operation = operation_of(node)
            with current().at(self.assembly.request.origin(None, operation, next(filter(None, node.output), None))):
                try:
                    results = self._apply(node, operation, scope)
                except NotKnownError as error:
                    error.inputs = error.inputs or tuple(deciding_inputs(error.value))
                    if 0 < len(error.inputs) <= 3:
                        error.remedy = f"Fix the value of {' and '.join(error.inputs)}, with weights= or --weights."
                    raise
                except (GraphError, ReadError, UnsupportedError) as error:
                    if not (error.where or "".join(node.output).startswith(node.name)):  # the place names its output
                        error.problem += f", in the node {node.name!r}"
                    raise
                if any(node.output[len(results) :]):
                    raise UnsupportedError(f"{operation} with {len(node.output)} outputs is not supported")
                scope.values.update(zip(node.output, results))

    def _apply(self, node: NodeProto, operation: str, scope: Scope) -> Sequence[Any]:
        inputs = [self._lookup(name, scope) for name in node.input]
        given = {it.name: scope.attributes.get(it.ref_attr_name) if it.ref_attr_name else it for it in node.attribute}
        attributes = {name: attribute for name, attribute in given.items() if attribute is not None}
        if (function := self.functions.own(node)) is not None:
            return self._call(node, function, inputs, attributes, scope)
        if operation not in OPERATIONS:
            if any(self.functions.unsupported([node], scope.opsets)):
                raise unknown_operations({operation: current().origin})
            from graphweld.formats.onnx.definitions import standard_body

            body = standard_body(node, attributes, inputs, version_of(node, scope.opsets))
            return self._call(node, body, inputs, attributes, scope)
        narrow = [self._widened.get(x, 0) if isinstance(x, Value) else 0 for x in inputs]
        if operation not in _READ_ONLY_VALUES and any(narrow):
            remedy = "Such types are only quantised and dequantised: use the QDQ format, or 8- or 16-bit integers."
            raise UnsupportedError(
                f"{operation} on 2- or 4-bit numbers or 8-bit floats is not supported", remedy=remedy
            )
        name = node.output[0] if operation == "Constant" and node.output else ""
        named = {key: self._attribute(attribute, name, scope) for key, attribute in attributes.items()}
        if operation == _GATHER_QUANTIZED:
            named["is_widened"] = bool(inputs) and inputs[0] in self._widened
        while inputs and inputs[-1] is None:
            inputs.pop()
        if operation in _BROADCASTING and inputs and all(isinstance(x, Value) for x in inputs):
            inputs = stretched(inputs, _BROADCASTING[operation])
        wanted = max((at for at, output in enumerate(node.output, 1) if output), default=0)
        found = OPERATIONS.apply(operation, inputs, named, opset=scope.opsets.get("", 1), outputs=wanted, narrow=narrow)
        results = found if isinstance(found, tuple) else (found,)
        if operation in _READ_ONLY_TYPES or all(
            x is None or (isinstance(x, Value) and x in self._known) for x in inputs
        ):
            results = tuple(map(self.settled, results))
        if any(narrow) and operation in _QUANTIZE | _KEEP_TYPE:
            self._widened[results[0]] = max(narrow)
        return results

    def _call(
        self,
        node: NodeProto,
        function: FunctionProto,
        inputs: Sequence[Any],
        attributes: Mapping[str, AttributeProto],
        caller: Scope,
    ) -> list[Any]:
        if any(node.input[len(function.input) :]):
            raise UnsupportedError(f"{operation_of(node)} with {len(node.input)} inputs is not supported")
        values = ChainMap(dict.fromkeys(function.input) | dict(zip(function.input, inputs)))
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        scope = Scope(values, {**caller.opsets, **opsets_of(function)}, {**defaults, **attributes})
        self._execute(function.node, scope)
        return [self._lookup(wanted and name, scope) for name, wanted in zip(function.output, node.output)]

    def _attribute(self, attribute: AttributeProto, name: str, scope: Scope) -> Any:
        match attribute.type:
            case AttributeProto.TENSOR:
                # A constant node is the model's arithmetic, not its weights, unless it is large.
                return self.stored(attribute.t, name if math.prod(attribute.t.dims) > SHAPE_SIZED else "")
            case AttributeProto.SPARSE_TENSOR:
                return self.storage.read_sparse(attribute.sparse_tensor)
            case AttributeProto.GRAPH:
                return self._subgraph(attribute.g, scope)
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in attribute.strings]
            case AttributeProto.UNDEFINED:
                raise ReadError(f"the attribute {attribute.name} has no type", remedy=REMEDY)
            case AttributeProto.INT | AttributeProto.FLOAT:
                return attribute.i if attribute.type == AttributeProto.INT else attribute.f
            case AttributeProto.TYPE_PROTO:
                return attribute.tp
        return list(getattr(attribute, AttributeProto.AttributeType.Name(attribute.type).lower()))

    def _subgraph(self, graph: GraphProto, outer: Scope) -> Subgraph:
        def run(*arguments: Any) -> list[Any]:
            bound = {it.name: self.settled(x) for it, x in zip(graph.input, arguments, strict=True)}
            return self.run(graph, outer._replace(values=outer.values.new_child(bound)))

        return run
