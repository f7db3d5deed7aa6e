"""A graph as one flat list of primitives, in which every tensor knows its uses."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphweld import ops
from graphweld.ir import DType, Graph, Node, Op, Region, TensorType
from graphweld.ir.nodes import with_sizes

# These hand on the values of their first operand.
VIEWS = (ops.reshape, ops.transpose, ops.broadcast, ops.slice, ops.cast, ops.pad)


@dataclass(eq=False)
class Tensor:
    shape: tuple[int, ...]
    dtype: DType
    maker: Step | None = None
    varies: bool = True  # it depends on an input
    uses: list[tuple[Step, int]] = field(default_factory=list)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def base(self) -> Tensor:
        """The tensor that this one is a view or a cast of."""
        tensor = self
        while tensor.maker and tensor.maker.op in VIEWS:
            tensor = tensor.maker.inputs[0]
        return tensor

    def made_by(self, *makers: Op) -> Step | None:
        return self.maker if self.maker and self.maker.op in makers else None


@dataclass(eq=False)
class Step:
    op: Op
    inputs: Sequence[Tensor]
    attrs: Mapping[str, Any]
    outputs: Sequence[Tensor] = ()


class Dataflow:
    """Composites are decomposed, a loop stands as its first round, and a branch as both of its arms."""

    def __init__(self, graph: Graph, sizes: Mapping[str, int]) -> None:
        self.sizes = sizes
        self.steps: list[Step] = []
        self.inputs = {name: Tensor(self._shape(type), type.dtype) for name, type in graph.inputs.items()}
        given = self.inputs | {name: self._initial(graph, name) for name in graph.state}
        self._region(ops.without_slopes(graph.body), [given[name] for name in graph.input_names])
        self.missing = {step.attrs["name"]: step.outputs[0] for step in self.steps if step.op is ops.missing}

    def _initial(self, graph: Graph, name: str) -> Tensor:
        op = ops.missing if graph.state[name] is None else ops.constant
        return self._step(op, [], {"name": name, "value": graph.state[name]}, [graph.parameters[name]])[0]

    def _shape(self, type: TensorType) -> tuple[int, ...]:
        """A size that depends on data counts as 1."""
        return tuple(size if isinstance(size, int) else 1 for size in with_sizes(type.shape, self.sizes))

    def _region(self, region: Region, arguments: Sequence[Tensor]) -> list[Tensor]:
        known = dict(zip(region.params, arguments, strict=True))
        for node in region.nodes:
            known.update(zip(node.outputs, self._node(node, [known[value] for value in node.inputs]), strict=True))
        return [known[value] for value in region.results]

    def _node(self, node: Node, inputs: list[Tensor]) -> Sequence[Tensor]:
        op, attrs, types = node.op, node.attrs, [value.type for value in node.outputs]
        if isinstance(op, ops.Composite):
            return self._region(op.decomposition(*(value.type for value in node.inputs), **attrs), inputs)
        if op is ops.branch:
            arms = zip(*(self._region(region, inputs[1:]) for region in node.regions.values()))
            return [self._step(ops.concat, results, {}, [type])[0] for results, type in zip(arms, types)]
        if op in (ops.scan, ops.while_loop):
            body, flags = attrs["body"], int(op is ops.while_loop)
            operands = [*self._step(ops.iota, [], {"size": 1}, [body.params[0].type]), *inputs[flags:]]
            results = self._region(body, self._retyped(operands, [param.type for param in body.params]))
            return self._retyped(results[flags:], types)
        return self._step(op, inputs, attrs, types)

    def _retyped(self, tensors: Sequence[Tensor], types: Sequence[TensorType]) -> list[Tensor]:
        return [self._step(ops.reshape, [tensor], {}, [type])[0] for tensor, type in zip(tensors, types, strict=True)]

    def _step(
        self, op: Op, inputs: Sequence[Tensor], attrs: Mapping[str, Any], types: Sequence[TensorType]
    ) -> Sequence[Tensor]:
        step = Step(op, inputs, attrs)
        varies = any(tensor.varies for tensor in inputs)
        step.outputs = [Tensor(self._shape(type), type.dtype, step, varies) for type in types]
        for at, tensor in enumerate(inputs):
            tensor.uses.append((step, at))
        self.steps.append(step)
        return step.outputs
