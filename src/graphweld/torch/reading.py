"""Running a live FX graph of ATen operations against the builder."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode

from graphweld import ops
from graphweld.errors import Origin, UnsupportedError
from graphweld.formats.aten import Tensor, live
from graphweld.formats.aten.decompositions import Call, Translator, mapped
from graphweld.formats.aten.symbolic import Sizes
from graphweld.formats.fx import higher_order, targets
from graphweld.ir import current


def fake(argument: Any) -> Any:
    """What PyTorch knows of a node's value: its type, without its elements."""
    return argument.meta.get("val") if isinstance(argument, fx.Node) else argument


def fake_mode(graph: fx.Graph) -> FakeTensorMode:
    return detect_fake_mode([fake(node) for node in graph.nodes]) or FakeTensorMode()


def operation_name(node: fx.Node) -> str:
    if isinstance(node.target, torch._ops.OpOverload):
        return str(node.target.overloadpacket)
    return getattr(node.target, "__name__", str(node.target))


class Reader:
    """The values of a graph's nodes, and of its subgraphs' while they run."""

    def __init__(self, mode: FakeTensorMode) -> None:
        self.values: dict[fx.Node, Any] = {}
        self.sizes = Sizes()
        self._translator = Translator(mode, self.sizes)

    def run(self, node: fx.Node) -> None:
        with current().at(Origin(operation=operation_name(node), name=node.name)):
            self._define(node, self._apply(node))

    def look_up(self, argument: Any) -> Any:
        if not isinstance(argument, fx.Node):
            return live.plain(argument)
        if argument.op == "get_attr":
            held = operator.attrgetter(argument.target)(argument.graph.owning_module)
            if isinstance(held, fx.GraphModule):
                return lambda *operands: self._subgraph(held.graph, operands)
            return Tensor(ops.constant(live.array_of(held))) if isinstance(held, torch.Tensor) else live.plain(held)
        if argument not in self.values:
            if isinstance(fake(argument), torch.Tensor):
                live.dtype_of(fake(argument))
            raise UnsupportedError(f"{argument.name} is neither a tensor nor a number", remedy="Pass only those.")
        return self.values[argument]

    def _define(self, node: fx.Node, result: Any) -> None:
        self.values[node] = result
        self.sizes.learn(fake(node), result)
        if isinstance(result, Tensor) and isinstance(fake(node), torch.Tensor):
            for pair in zip(fake(node).shape, result.shape):
                self.sizes.learn(*pair)

    def _apply(self, node: fx.Node) -> Any:
        target, expected, arguments = node.target, fake(node), Call(node.args, node.kwargs)
        if isinstance(expected, torch.SymInt) and self.sizes.knows(expected):
            return self.sizes.of(expected)
        ours = arguments.map(self.look_up)
        if isinstance(target, torch._ops.OpOverload):
            return self._translator.translate(target, ours, arguments.map(fake), expected)
        name = operation_name(node)
        if isinstance(target, torch._ops.HigherOrderOperator) and name in higher_order.OPERATIONS:
            return higher_order.OPERATIONS[name](*ours.args, **ours.kwargs)
        if target is operator.getitem and node.users and expected is not None and operator.getitem(*ours.args) is None:
            raise UnsupportedError(f"its result {ours.args[1]} is not supported", remedy="Use only the first.")
        if function := targets.resolve("call_function", f"{getattr(target, '__module__', '')}.{name}"):
            return function(*ours)
        raise UnsupportedError(f"unsupported operation: {name}", remedy="See docs/operations.md.")

    def _subgraph(self, graph: fx.Graph, operands: Sequence[Any]) -> list[Any]:
        with self.sizes.scope():
            for node, operand in zip(graph.find_nodes(op="placeholder"), operands, strict=True):
                self._define(node, operand)
            for node in graph.nodes:
                if node.op == "call_function":
                    self.run(node)
        results = mapped(graph.output_node().args[0], self.look_up)
        return list(results) if isinstance(results, list | tuple) else [results]
