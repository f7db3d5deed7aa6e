"""The standard `onnx.backend` interface: `prepare(model).run(inputs)`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from graphweld.compiler.driver import compile
from graphweld.errors import InputError, UnsupportedError
from graphweld.formats.onnx import wire
from graphweld.formats.onnx.reader import assemble
from graphweld.formats.onnx.sizes import Specialization
from graphweld.formats.onnx.tensors import CODES, dtype_of, initializers
from graphweld.formats.reading import Request
from graphweld.ir import Array
from graphweld.ir.arguments import as_array
from graphweld.ir.types import as_dtype
from graphweld.runtime.model import Model
from graphweld.specializing import Shapes, Specializer, gathered


class Prepared(BackendRep):
    """A model that is compiled as it is first run.

    An input that decides a shape or an attribute is fixed, and another value of it compiles the model again. The other
    inputs are arguments of the compiled code.
    """

    def __init__(self, model: onnx.ModelProto, threads: int | None = None) -> None:
        self._data, self._threads = model.SerializeToString(), threads
        self._model = wire.parse(self._data)
        self._weights = set(initializers(model.graph))
        self._inputs = {it.name: it.type for it in model.graph.input if it.name not in self._weights}
        shapeless = [name for name, type in self._inputs.items() if not type.tensor_type.HasField("shape")]
        self._specializer = Specializer(self._compile, shapeless, self._weights)

    @property
    def fixed(self) -> frozenset[str]:
        return self._specializer.fixed - self._weights

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """Takes the inputs in order or by name. The outputs can be indexed either way too."""
        arrays = self._named(inputs)
        model = self._specializer.model_for(arrays)
        free = {name: x for name, x in arrays.items() if name not in self._specializer.fixed}
        results = dict(zip(model.outputs, model(free)))
        names = [output.name for output in self._model.graph.output]
        return namedtupledict("Outputs", names)(*(gathered(name, results) for name in names))

    def _named(self, inputs: Any) -> dict[str, Array]:
        if others := [name for name, type in self._inputs.items() if not type.HasField("tensor_type")]:
            problem = f"a sequence or an optional as an input is not supported: {', '.join(others)}"
            raise UnsupportedError(problem, remedy="Export the model with tensors as its inputs.")
        for type in self._inputs.values():
            dtype_of(type.tensor_type.elem_type)
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, Sequence) else [inputs]
            inputs = dict(zip(self._inputs, listed)) if len(listed) == len(self._inputs) else None
        if inputs is None or not self._inputs.keys() <= inputs.keys():
            raise InputError(f"the model takes {', '.join(self._inputs)}", remedy="Pass them in order or by name.")
        return {name: as_array(value, name) for name, value in inputs.items()}

    def _compile(self, weights: Mapping[str, Array], shapes: Shapes) -> Model:
        request = Request(weights=weights, shapes={name: (shape, None) for name, shape in shapes.items()})
        graph = assemble(self._model, self._data, Specialization(request))
        return compile(replace(graph.bind(weights) if weights else graph, provenance="memory"), self._threads)


class GraphweldBackend(Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> Prepared:
        """`threads` is the one option."""
        if not isinstance(model, onnx.ModelProto):
            raise InputError(f"prepare takes a ModelProto, not a {type(model).__name__}", remedy="Use onnx.load.")
        if not cls.supports_device(device):
            raise UnsupportedError(f"the device {device} is not supported", remedy="Use CPU.")
        return Prepared(model, options.get("threads"))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        arrays = {name: as_array(value, name) for name, value in zip(filter(None, node.input), inputs)}
        typed = [
            onnx.helper.make_tensor_value_info(name, CODES[as_dtype(x.dtype)], x.shape) for name, x in arrays.items()
        ]
        graph = onnx.helper.make_graph([node], "node", typed, [onnx.ValueInfoProto(name=n) for n in node.output if n])
        opset = onnx.helper.make_opsetid("", options.get("opset_version", onnx.defs.onnx_opset_version()))
        return cls.prepare(onnx.helper.make_model(graph, opset_imports=[opset]), device, **options).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"


prepare = GraphweldBackend.prepare
run_model = GraphweldBackend.run_model
run_node = GraphweldBackend.run_node
supports_device = GraphweldBackend.supports_device
is_compatible = GraphweldBackend.is_compatible
