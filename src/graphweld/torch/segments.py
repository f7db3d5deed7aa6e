"""A run of consecutive nodes as one compiled function of tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

from graphweld import ops
from graphweld.errors import Error, UnsupportedError
from graphweld.formats.aten import Number, Program, Tensor, layout, live
from graphweld.formats.aten.symbolic import bounds
from graphweld.formats.reading import Request
from graphweld.ir import Array, Graph, TensorType
from graphweld.ir.types import BOOL, F64, I64
from graphweld.runtime.model import Model
from graphweld.torch import interop
from graphweld.torch.reading import Reader, fake
from graphweld.training.randomness import is_random, keyed

_NUMBERS = {torch.SymInt: I64, torch.SymFloat: F64, torch.SymBool: BOOL}
_KEY = "random key"


class Refusal(Exception):
    def __init__(self, node: fx.Node, error: Error) -> None:
        self.node, self.error = node, error


def is_view(node: fx.Node) -> bool:
    return is_view(node.args[0]) if node.target is operator.getitem else getattr(node.target, "is_view", False)


class Segment:
    """`inputs` and `outputs` are the nodes whose values cross its edge.

    Views do not leave it. Their bases do, and PyTorch makes the `views` again, so they alias what they should.
    """

    def __init__(self, nodes: Sequence[fx.Node], mode: FakeTensorMode, device: torch.device) -> None:
        self.nodes = nodes
        self.views, self.outputs = _leaving(nodes)
        self.inputs: list[fx.Node] = []
        self.numbers: set[fx.Node] = set()  # the outputs that leave as tensors, but stand for numbers
        self._entries: list[Callable[[Any], Array]] = []
        self._orders: list[list[int]] = []
        reader, inside = Reader(mode), set(nodes)
        used = dict.fromkeys(
            x for node in nodes for x in node.all_input_nodes if x not in inside and x.op != "get_attr"
        )
        with Program(Request()) as program:
            self._declare([node for node in used if _can_cross(fake(node))], reader, program)
            for node in nodes:
                try:
                    _require_device(node, device)
                    reader.run(node)
                except Error as error:
                    raise Refusal(node, error) from None
            self.graph = _seeded(program.returning([(x.name, self._result(x, reader.values[x])) for x in self.outputs]))

    def _declare(self, nodes: Sequence[fx.Node], reader: Reader, program: Program) -> None:
        shapes = [size for node in nodes if isinstance(fake(node), torch.Tensor) for size in fake(node).shape]
        counts = [fake(node) for node in nodes if _is_count(fake(node))]
        unseen = {id(size) for size in reader.sizes.declare([*shapes, *counts], is_guarded=True)} - set(map(id, shapes))
        for node in nodes:
            example = fake(node)
            if isinstance(example, torch.Tensor):
                order = interop.memory_order(example)
                shape, dtype = reader.sizes.shape(example), live.dtype_of(example)
                stored = program.argument(node.name, TensorType([shape[axis] for axis in order], dtype))
                reader.values[node] = stored.view(stored.value, ops.transpose(stored.value, layout.inverse(order)))
                self._enter(node, interop.entry(dtype, order, example.device))
            elif _is_count(example):
                reader.values[node] = reader.sizes.of(example)
                if id(example) in unseen:  # a model learns its sizes from shapes, so this one comes as an empty array's
                    program.input(node.name, TensorType((reader.values[node], 0), BOOL))
                    self._enter(node, lambda size: np.empty((size, 0), BOOL))
            elif isinstance(example, live.SYMBOLIC):
                dtype = _NUMBERS[type(example)]
                reader.values[node] = Number(program.input(node.name, TensorType((), dtype)))
                reader.sizes.learn(example, reader.values[node])
                self._enter(node, lambda number, dtype=dtype: np.array(number, dtype))
            else:
                reader.values[node] = example

    def _enter(self, node: fx.Node, entry: Callable[..., Array]) -> None:
        self.inputs.append(node)
        self._entries.append(entry)

    def _result(self, node: fx.Node, result: Any) -> Any:
        """A tensor leaves with the strides that PyTorch has promised to the code that follows."""
        if isinstance(result, Tensor):
            order = interop.memory_order(fake(node))
            self._orders.append(order)
            return Tensor(ops.transpose(result.value, order))
        if result is None or isinstance(result, list | tuple):
            raise Refusal(node, UnsupportedError(f"its result {result!r} cannot leave compiled code"))
        self.numbers.add(node)
        self._orders.append([])
        return result

    def function(self, compile: Callable[[Graph], Model], frozen: Collection[fx.Node]) -> Callable[..., Any]:
        """A function from the values of `inputs` to those of `outputs`."""
        graph, entries = self.graph, self._entries
        fixed = {at: x.name for at, x in enumerate(self.inputs) if x in frozen and x.name not in graph.written}
        if not fixed:
            return self._caller(compile(graph), entries)
        free = [at for at in range(len(entries)) if at not in fixed]
        # Dynamo gives one graph to all modules of a class. Holding their tensors keeps the ids from being reused.
        versions: dict[tuple[int, ...], tuple[Callable[..., Any], list[Any]]] = {}

        def run_frozen(*arguments: Any) -> Any:
            weights = [arguments[at] for at in fixed]
            if (key := tuple(map(id, weights))) not in versions:
                values = {name: entries[at](arguments[at]) for at, name in fixed.items()}
                model = compile(graph.bind({name: _on_host(value) for name, value in values.items()}))
                versions[key] = self._caller(model, [entries[at] for at in free]), weights
            return versions[key][0](*[arguments[at] for at in free])

        return run_frozen

    def _caller(self, model: Model, entries: Sequence[Any]) -> Callable[..., Any]:
        devices = ((*devices_of([node]), torch.device("cpu"))[0] for node in self.outputs)
        allocators = list(map(interop.allocator, (x.dtype for x in model.outputs.values()), self._orders, devices))
        run, is_keyed, call = model._function(allocators), _KEY in model.inputs, operator.call

        def run_compiled(*arguments: Any) -> Any:
            key = (interop.random_key(),) if is_keyed else ()
            return run(*map(call, entries, arguments), *key)

        return run_compiled


def devices_of(nodes: Iterable[fx.Node]) -> list[torch.device]:
    return [x.device for node in nodes for x in tree_leaves(fake(node)) if isinstance(x, torch.Tensor)]


def _require_device(node: fx.Node, device: torch.device) -> None:
    """A GPU's code takes and gives tensors on the host too, by copying them."""
    if others := set(devices_of([node, *node.all_input_nodes])) - {device, torch.device("cpu")}:
        raise UnsupportedError(f"it uses {others.pop()}, and the rest of its graph runs on {device}")


def _on_host(value: Any) -> Array:
    return live.array_of(value) if isinstance(value, torch.Tensor) else value


def _leaving(nodes: Sequence[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
    """The views among the nodes that are needed outside them, and the other values that are."""
    inside = set(nodes)
    views, others = [], []
    for node in reversed(nodes):
        if not inside.issuperset(node.users):
            if is_view(node):
                views.append(node)
                inside.remove(node)
            else:
                others.append(node)
    return views[::-1], others[::-1]


def _is_count(example: Any) -> bool:
    return isinstance(example, torch.SymInt) and (low := bounds(example)[0]) is not None and low >= 0


def _can_cross(example: Any) -> bool:
    if not isinstance(example, torch.Tensor):
        return isinstance(example, (int, float, *live.SYMBOLIC))
    try:
        live.dtype_of(example)
    except UnsupportedError:
        return False
    return not example.is_neg()


def _seeded(graph: Graph) -> Graph:
    """The graph with the key of its random numbers as a last input."""
    if not is_random(graph.body):
        return graph
    return replace(graph, body=keyed(graph.body), input_names=(*graph.input_names, _KEY))
