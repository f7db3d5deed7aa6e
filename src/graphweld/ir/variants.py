"""Calls whose sizes do not fit a graph, although its source takes them.

To ONNX a size's name is only a label. Its graph is read for the usual case, in which equal labels mean equal sizes. For
any other call the source is read again: with a name for each size that differs, or if need be with the exact sizes.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphweld.errors import Error, InputError
from graphweld.ir import dims
from graphweld.ir.arguments import Adopter, as_array, in_order
from graphweld.ir.builder import require
from graphweld.ir.graph import Graph, SourceChanged
from graphweld.ir.types import Shape

Function = Callable[..., Any]
Shapes = Mapping[str, Shape]

_MOST_KEPT = 32


class Variants:
    """The other readings of a graph's source, each made into a function by `build` when a call first needs it."""

    def __init__(self, graph: Graph, build: Callable[[Graph], Function], adopt: Adopter = as_array) -> None:
        assert graph.reread
        self._inputs, self._labelled, self._reread = graph.inputs, graph.labelled, graph.reread
        self._build, self._adopt = build, adopt
        self._functions: dict[tuple[Shape, ...], Function | None] = {}  # None if the source refuses those sizes too
        self._lock = threading.Lock()

    def call(self, usual: Function, /, *arguments: Any, **keywords: Any) -> Any:
        try:
            return usual(*arguments, **keywords)
        except InputError as error:
            if keywords or (actual := self._shapes_of(arguments)) is None:
                raise
            refusal = error
        exact = {name: actual[name] for name in self._labelled}
        for shapes in [exact] if tuple(exact.values()) in self._functions else [*self._separated(exact), exact]:
            try:
                if function := self._function(shapes, actual):
                    return function(*arguments)
            except InputError:
                continue
            except SourceChanged:
                refusal.remedy = "Other sizes need the model's file, which has changed or gone. Load it again."
                break
        raise refusal

    def _shapes_of(self, arguments: Sequence[Any]) -> Shapes | None:
        """None if more is wrong with the arguments than the sizes that have labels."""
        shapes = {}
        for (name, type), given in zip(self._inputs.items(), in_order(self._inputs, arguments)):
            array = self._adopt(given, name)
            if array.ndim != type.rank or (hasattr(given, "dtype") and array.dtype.name != type.dtype.name):
                return None
            if any(isinstance(size, int) and size != n for size, n in zip(type.shape, array.shape)):
                return None
            shapes[name] = tuple(array.shape)
        return shapes

    def _separated(self, exact: Shapes) -> list[Shapes]:
        """Shapes that serve every call like this one. A size of 1 is fixed, since it broadcasts and can be squeezed."""
        declared = {name: self._inputs[name].shape for name in exact}
        found: dict[dims.Dim, list[dims.Dim]] = defaultdict(list)
        for name, shape in declared.items():
            for label, size in zip(shape, exact[name]):
                found[label] += [] if size in found[label] else [size]
        differing = [label for label, sizes in found.items() if len(sizes) > 1]

        def separate(label: dims.Dim, size: dims.Dim) -> dims.Dim:
            if size == 1 and (label in differing or not differing):
                return 1
            place = found[label].index(size)
            return dims.symbol(f"{min(dims.symbols(label))}#{place + 1}") if place else label

        shapes = {name: tuple(map(separate, shape, exact[name])) for name, shape in declared.items()}
        return [] if shapes in (declared, exact) else [shapes]

    def _function(self, shapes: Shapes, actual: Shapes) -> Function | None:
        key = tuple(shapes.values())
        with self._lock:
            if key not in self._functions:
                try:
                    graph = self._reread(shapes)
                except Error:
                    graph = None
                if graph and not _may_run(graph, actual):
                    return None
                self._functions[key] = self._build(graph) if graph else None
                if len(self._functions) > _MOST_KEPT:
                    del self._functions[next(iter(self._functions))]
            self._functions[key] = self._functions.pop(key)  # the last is the most recently used
            return self._functions[key]


def _may_run(graph: Graph, actual: Shapes) -> bool:
    """Spares the compilation of a graph that would refuse this call too."""
    declared = [size for name in actual for size in graph.inputs[name].shape]
    sizes = dims.solve(declared, [size for shape in actual.values() for size in shape])
    conditions = (dims.substitute(node.attrs["condition"], sizes) for node in graph.body.nodes if node.op is require)
    return not any(dims.proves(-1 - condition) for condition in conditions)
