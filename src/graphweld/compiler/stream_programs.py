"""The compiled graphs behind streams. All streams of one model with the same state share them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from graphweld import ops
from graphweld.compiler.driver import compile
from graphweld.errors import GraphError, InputError
from graphweld.ir import Graph, dims
from graphweld.ir.types import FLOATS, Shape
from graphweld.passes.pipeline import lower, optimize
from graphweld.passes.scanning import over_frames
from graphweld.passes.streaming import growing_axes, with_fixed_sizes, with_state
from graphweld.runtime.model import Model

Pairs = tuple[tuple[str, Any], ...]  # a mapping that can be hashed

_KEPT_PROGRAMS = 8  # each has its own packed weights


class Programs:
    def __init__(self, model: Model, state: Mapping[str, str], maximum: int | None) -> None:
        graph = with_state(model._graph(), state, maximum)
        inputs = graph.inputs
        self.inputs = {name: inputs[name] for name in model.inputs if name not in state}
        self.state = {name: type for name, type in inputs.items() if name not in self.inputs}
        self.written = [name for name in graph.written if name in self.inputs]
        self.switches = _switches(graph).intersection(self.inputs).difference(self.written)
        self._state_sizes = _sizes([type.shape for type in self.state.values()])
        if unknown := self._state_sizes - _sizes([type.shape for type in self.inputs.values()]):
            raise InputError(
                f"no other input gives the size {', '.join(sorted(unknown))} of the state, {self.state}",
                remedy="Fix it when loading the model (shapes=, --shape).",
            )
        self._grows = bool(growing_axes(model.inputs, model.outputs, state))
        self._usual: Pairs | None = None
        options = model.threads, model._precision
        self.step = functools.lru_cache(_KEPT_PROGRAMS)(functools.partial(_compile_step, graph, *options))
        self.scan = functools.lru_cache(_KEPT_PROGRAMS)(functools.partial(_compile_scan, graph, *options))

    def sizes_of_state(self, sizes: Mapping[str, int]) -> Pairs:
        return tuple((name, sizes[name]) for name in sorted(self._state_sizes))

    def step_for(self, sizes: Mapping[str, int]) -> Model:
        """Most frames are like the first, whose sizes get code of their own. A decoder's first is its prompt."""
        given = tuple(sorted(sizes.items()))
        if not self._grows and self._usual in (None, given):
            with contextlib.suppress(InputError):  # they may not suit a branch that is not taken
                model, self._usual = self.step(given), given
                return model
        return self.step(self.sizes_of_state(sizes))


def _compile_step(graph: Graph, threads: int, precision: str, sizes: Pairs) -> Model:
    return compile(_specialised(graph, sizes), threads, precision)


def _compile_scan(
    graph: Graph, threads: int, precision: str, sizes: Pairs, switches: Pairs, sequences: tuple[str, ...]
) -> Model:
    if switches:
        graph = optimize(graph.bind(dict(switches)))
    # Lowering spells out every rounding that the precision asks for, so the default adds none and drops none.
    return compile(over_frames(lower(_specialised(graph, sizes), precision), sequences), threads)


def _specialised(graph: Graph, sizes: Pairs) -> Graph:
    try:
        return with_fixed_sizes(graph, dict(sizes))
    except GraphError as error:
        found = ", ".join(f"{name} = {size}" for name, size in sizes)
        problem = f"{error.problem} when {found}"
        raise InputError(problem, where=error.where, remedy="Pass frames of sizes that fit.") from None


def _switches(graph: Graph) -> set[str]:
    """The whole-number scalars that choose a branch, such as a sample rate. Nothing inside a branch is batched."""
    deciding = set()
    for node in reversed(graph.body.nodes):
        if node.op is ops.branch:
            deciding.add(node.inputs[0])
        elif not deciding.isdisjoint(node.outputs):
            deciding.update(node.inputs)
    params = zip(graph.input_names, graph.body.params)
    return {name for name, x in params if x in deciding and x.type.size == 1 and x.dtype not in FLOATS}


def _sizes(shapes: list[Shape]) -> set[str]:
    return {name for shape in shapes for size in shape for name in dims.symbols(size)}
