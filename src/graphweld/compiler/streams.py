"""Compiles the `step` and `scan` of a model's streams."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from graphweld import ops
from graphweld.errors import GraphError, InputError
from graphweld.ir import Graph, dims
from graphweld.ir.types import FLOATS, TensorType
from graphweld.passes.pipeline import lower, optimize
from graphweld.passes.scanning import over_frames
from graphweld.passes.streaming import growing_axes, with_fixed_sizes, with_state
from graphweld.runtime.executable import Executable
from graphweld.runtime.memory import Memory
from graphweld.runtime.model import Model
from graphweld.runtime.stream import Pairs, StreamPrograms

_KEPT_PROGRAMS = 8


def plan(
    source: Callable[[], Graph],
    executable: Executable,
    state: Mapping[str, str],
    maximum: int | None,
    precision: str,
    compile: Callable[..., Model],
    memory: Memory,
) -> StreamPrograms:
    """Nothing is compiled until a frame gives the sizes. Until then no graph is kept, since it holds weights."""
    state = dict(state)

    def streaming() -> Graph:
        return with_state(source(), state, maximum)

    graph = streaming()
    types = graph.inputs
    inputs = {name: types[name] for name in executable.arguments if name not in state}
    carried = {name: type for name, type in types.items() if name not in inputs}
    written = [name for name in graph.written if name in inputs]
    state_sizes = _symbols(carried)
    if unknown := state_sizes - _symbols(inputs):
        raise InputError(
            f"no other input gives the size {', '.join(sorted(unknown))} of the state, {carried}",
            remedy="Fix it when loading the model (shapes=, --shape).",
        )
    return StreamPrograms(
        inputs,
        carried,
        written,
        switches=_switches(graph).intersection(inputs).difference(written),
        state_sizes=sorted(state_sizes),
        grows=bool(growing_axes(executable.arguments, executable.outputs, state)),
        step=functools.lru_cache(_KEPT_PROGRAMS)(functools.partial(_compile_step, compile, streaming, precision)),
        scan=functools.lru_cache(_KEPT_PROGRAMS)(functools.partial(_compile_scan, compile, streaming, precision)),
        memory=memory,
    )


def _compile_step(compile: Callable[..., Model], source: Callable[[], Graph], precision: str, sizes: Pairs) -> Model:
    return compile(_specialized(source(), sizes), precision)


def _compile_scan(
    compile: Callable[..., Model],
    source: Callable[[], Graph],
    precision: str,
    sizes: Pairs,
    switches: Pairs,
    sequences: tuple[str, ...],
) -> Model:
    graph = source()
    if switches:
        graph = optimize(graph.bind(dict(switches)))
    # Lowering spells out every rounding that the precision asks for, so the default adds none and drops none.
    rest = precision if precision == "tf32" else "default"
    return compile(over_frames(lower(_specialized(graph, sizes), precision), sequences), rest)


def _specialized(graph: Graph, sizes: Pairs) -> Graph:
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


def _symbols(types: Mapping[str, TensorType]) -> set[str]:
    return {name for type in types.values() for size in type.shape for name in dims.symbols(size)}
