"""Writes an ONNX model: its boundary, subgraphs and weights here, and its operators in `emission`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from graphweld import ops
from graphweld.formats import stand_ins
from graphweld.formats.onnx import quantization, recurrence  # noqa: F401  (they add to the table)
from graphweld.formats.onnx.emission import ONNX, OPSET
from graphweld.formats.onnx.products import with_quantized_products
from graphweld.formats.onnx.tensors import PACKED_BITS, WEIGHT
from graphweld.formats.writing import Names, Written, legalize, weight_name, writes_as_outputs
from graphweld.formats.writing.emitter import Emitter, symbols_used
from graphweld.formats.writing.files import raw
from graphweld.formats.writing.legalization import MOST_INLINE
from graphweld.ir import Array, Dim, Graph, Node, TensorType, Value, dims
from graphweld.ir.types import BOOL, I64, U8

MOST_EMBEDDED = 2**30  # bytes of weights; a protobuf message must stay under twice this
_SMALL = 1024  # bytes; shape inference can only see the values that stay in the model
_PAGE = 4096  # weights that start on a page can be mapped

_FLAG, _COUNTER = TensorType((), BOOL), TensorType((), I64)


def write(graph: Graph, path: Path | None) -> Written:
    assert path is not None
    graph.require_complete()
    writer = Writer(legalize(writes_as_outputs(graph.with_body(with_quantized_products(graph.body))), ONNX))
    main = writer.main()
    opsets = [helper.make_opsetid("", writer.opset)]
    version = helper.find_min_ir_version_for(opsets)
    opsets += [helper.make_opsetid(domain, 1) for domain in sorted(writer.domains - {""})]
    model = helper.make_model(main, opset_imports=opsets, ir_version=version, producer_name="graphweld")
    helper.set_model_props(model, stand_ins.metadata(graph))
    beside = path.with_name(f"{path.name}.data")
    pieces = _store(writer.weights, model.graph, beside.name)
    return Written(files=({beside: pieces} if pieces else {}) | {path: model.SerializeToString()})


def _store(weights: Mapping[str, Array], graph: GraphProto, location: str) -> list[Any]:
    """Adds the initializers, and returns what goes into the file of external data."""
    is_large = sum(array.nbytes for array in weights.values()) > MOST_EMBEDDED
    pieces, end = [], 0
    for name, array in weights.items():
        tensor = graph.initializer.add(name=name, dims=array.shape, data_type=_code(array), doc_string=WEIGHT)
        data = _bytes(array)
        if is_large and data.size > _SMALL:
            gap = -end % _PAGE
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {"location": location, "offset": end + gap, "length": data.size}.items():
                tensor.external_data.add(key=key, value=str(value))
            pieces += [bytes(gap), data]
            end += gap + data.size
        else:
            tensor.raw_data = data.tobytes()
    return pieces


def _bytes(array: Array) -> Array:
    """NumPy gives a 4-bit integer a whole byte, and ONNX half of one."""
    return np.frombuffer(numpy_helper.from_array(array).raw_data, U8) if _code(array) in PACKED_BITS else raw(array)


def _code(x: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(x.dtype)


def _safe(name: str) -> str:
    """Any text will do but an empty one, which stands for an operand that is left out."""
    return name.encode(errors="replace").decode().replace("\0", "_") or "_"


def _declared(name: str, type: TensorType) -> ValueInfoProto:
    shape = [size if isinstance(size, int) else _safe(_label(size)) for size in type.shape]
    return helper.make_tensor_value_info(name, _code(type), shape)


def _label(size: Dim) -> str:
    return symbol.name if (symbol := dims.as_symbol(size)) else str(size)


class Writer(Emitter):
    """A size is an int64 vector of one element."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, ONNX, Names(_safe))
        self.opset = OPSET  # a row may raise it
        self.domains: set[str] = set()
        self.uses = graph.body.use_counts()
        self.nodes: list[NodeProto] = []
        self.weights: dict[str, Array] = {}

    def main(self) -> GraphProto:
        graph, body = self.graph, self.graph.body
        sources, outputs = self.names.interface(graph)
        inputs = [(sources[name], param) for name, param in zip(graph.input_names, body.params)]
        for node in body.nodes:
            if (name := weight_name(node)) is not None:
                self.bound[node.output] = sources[name]
                self.weights[sources[name]] = node.attrs["value"]
        self.learn_sizes(inputs)
        self.claim_outputs(zip(outputs.values(), body.results))
        results = list(zip(outputs.values(), self.run(body, [name for name, _ in inputs])))
        for name, value in results:
            if self.use(value) != name:
                self.nodes.append(helper.make_node("Identity", [self.use(value)], [name]))
        taken, given = ([_declared(name, value.type) for name, value in side] for side in (inputs, results))
        return helper.make_graph(self.nodes, "main", taken, given)

    def node(
        self, operator: str, operands: Sequence[Value | str], giving: Node | Sequence[Value] | None = None, **attrs: Any
    ) -> str:
        """Writes one operator, whose results are those of `giving` if that is given, and returns the first."""
        inputs = [self.use(x) if isinstance(x, Value) else x for x in operands]
        values = giving.outputs if isinstance(giving, Node) else giving
        outputs = [self.names.fresh()] if values is None else [self.define(value) for value in values]
        self.nodes.append(helper.make_node(operator, inputs, outputs, **attrs))
        self.domains.add(self.nodes[-1].domain)
        return outputs[0]

    def literal(self, array: Array) -> str:
        if array.size > MOST_INLINE:
            self.weights[name := self.names.fresh("const_")] = array
            return name
        tensor = TensorProto(dims=array.shape, data_type=_code(array), raw_data=_bytes(array).tobytes())
        return self.node("Constant", [], value=tensor)

    def number(self, size: int) -> str:
        return self.constant(np.array([size], I64))

    def extent(self, tensor: str, axis: int) -> str:
        return self.node("Shape", [tensor], start=axis, end=axis + 1)

    def calculate(self, function: str, a: Dim, b: Dim) -> str:
        left, right = self.size(a), self.size(b if function != "//" else dims.maximum(b, 1))
        if function == "//" and not dims.proves(a):  # Div rounds toward zero, and Mod takes the divisor's sign
            left = self.node("Sub", [left, self.node("Mod", [left, right])])
        return self.node({"+": "Add", "*": "Mul", "//": "Div", "min": "Min", "max": "Max"}[function], [left, right])

    def sizes(self, shape: Sequence[Dim]) -> str:
        if all(isinstance(size, int) for size in shape):
            return self.constant(np.array(shape, I64))
        return self.once(tuple(shape), lambda: self.node("Concat", list(map(self.size, shape)), axis=0))

    def scalar(self, size: Dim) -> str:
        if isinstance(size, int):
            return self.constant(np.array(size, I64))
        return self.node("Reshape", [self.size(size), self.sizes(())], allowzero=1)

    @contextmanager
    def _subgraph(self, name: str, params: Sequence[Value] = ()) -> Iterator[tuple[GraphProto, list[Value]]]:
        """Gives a graph that is filled in at the end of the block, and the list for the block to put results in."""
        outer, self.nodes = self.nodes, []
        graph, results = GraphProto(name=name), list[Value]()
        graph.input.extend(_declared(self.define(param), param.type) for param in params)
        with self.scope():
            yield graph, results
            graph.output.extend([_declared(self.node("Identity", [x]), x.type) for x in results])
        graph.node.extend(self.nodes)
        self.nodes = outer

    def branch(self, node: Node, flag: Value, shared: Sequence[Value]) -> None:
        arms = {}
        for key, name in (("then", "then_branch"), ("otherwise", "else_branch")):
            with self._subgraph(name) as (arms[name], results):
                results += self.run(node.attrs[key], shared)
        self.node("If", [flag], node, **arms)

    def loop(self, node: Node) -> None:
        """A loop with a flag also carries the number of its steps, if anything needs that."""
        body, count, has_flag = node.attrs["body"], node.attrs["carried"], node.op is ops.while_loop
        limit = node.attrs["limit" if has_flag else "length"]
        initial, fixed = node.inputs[has_flag:][:count], node.inputs[has_flag + count :]
        is_counted = has_flag and (str(node.attrs["symbol"]) in symbols_used(self.graph.body) or not node.outputs)
        step, flag, *carried = (Value(type) for type in (_COUNTER, _FLAG, *(x.type for x in initial)))
        before, after, total = ([Value(_COUNTER)] * is_counted for _ in range(3))
        with self._subgraph("body", [step, flag, *before, *carried]) as (graph, results):
            following = self.run(body, [step, *carried, *fixed])
            if is_counted:
                self.node("Add", [step, self.scalar(1)], after)
            results += [following[0] if has_flag else flag, *after, *following[has_flag:]]
        start = ["" if limit is None else self.scalar(limit), node.inputs[0] if has_flag else ""]
        zero = [self.scalar(0)] if is_counted else []
        self.node("Loop", [*start, *zero, *initial], [*total, *node.outputs], body=graph)
        if is_counted:
            self.name_size(node.attrs["symbol"], self.node("Reshape", [*total, self.size(1)], allowzero=1))
