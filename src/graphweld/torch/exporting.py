"""From a module to a graph, through `torch.export`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from graphweld.autodiff.gradients import OWN_GRADIENT
from graphweld.errors import InputError, Origin, UnsupportedError
from graphweld.formats import aten
from graphweld.formats.aten import Number, Program, Tensor, live, read_program
from graphweld.formats.fx import guards
from graphweld.formats.reading import Request
from graphweld.ir import Graph, TensorType, verify
from graphweld.ir.types import I64
from graphweld.torch import recurrence
from graphweld.torch.attributes import Assignments
from graphweld.torch.hooks import OwnGradients, sparing_the_tracer
from graphweld.torch.logs import without_logs
from graphweld.torch.purity import pure_trace
from graphweld.torch.reading import Reader, fake, fake_mode


def export(module: torch.nn.Module, example_inputs: Any, dynamic_shapes: Any = None) -> Graph:
    """The graph of a module, with copies of its parameters and buffers as weights.

    `example_inputs` is a tensor, a tuple of arguments or a mapping of keyword arguments. `dynamic_shapes` is that of
    `torch.export.export`.
    """
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"export takes a module, not a {type(module).__name__}", remedy="Wrap it in a nn.Module.")
    gradients = OwnGradients(module)

    def trace_once() -> torch.export.ExportedProgram:
        with gradients, sparing_the_tracer():
            return trace(module, example_inputs, dynamic_shapes)

    def read_call() -> Graph:
        assignments = Assignments(module, partial(pure_trace, module, trace_once))
        return read_program(Request(), lambda program: _read_call(assignments, program))

    graph = without_logs(module, trace_once, read_call)
    verify(graph)
    notes = (*graph.notes, *(OWN_GRADIENT + what for what in gradients.found[:1]))
    return replace(graph.bind(graph.weights), notes=notes)


def trace(module: torch.nn.Module, example_inputs: Any, dynamic_shapes: Any = None) -> torch.export.ExportedProgram:
    if isinstance(example_inputs, Mapping):
        args, kwargs = (), dict(example_inputs)
    else:
        args, kwargs = tuple(example_inputs if isinstance(example_inputs, list | tuple) else [example_inputs]), {}
    try:
        with recurrence.as_loops():
            return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    except Exception as error:
        problem = f"torch.export cannot trace {type(module).__name__}: {str(error).strip()[:600]}"
        remedy = 'Check the example inputs, or use torch.compile(backend="graphweld"), which takes any Python.'
        raise UnsupportedError(problem, remedy=remedy) from error


def read(exported: torch.export.ExportedProgram) -> Graph:
    return read_program(Request(), lambda program: program.returning([(None, _run(exported, program, {}))]))


def _read_call(assignments: Assignments, program: Program) -> Graph:
    results = _run(assignments.trace(program), program, assignments.inputs)
    return program.returning([(None, assignments.finish(program, results))])


def _run(exported: torch.export.ExportedProgram, program: Program, given: Mapping[str, Tensor]) -> list[Any]:
    """`given` holds tensors that take the place of buffers."""
    mode = fake_mode(exported.graph)
    assumed = mode.shape_env.guards if mode.shape_env else []
    reader, settled = Reader(mode, is_exported=True), len(assumed)
    _declare(exported, reader, program, given)
    guards.enforce(exported._guards_code, program)
    reader.run_all(exported.graph)
    for guard in assumed[settled:]:  # what decompositions have just assumed about the sizes
        aten.call("_assert", [reader.sizes.evaluate(guard.expr), f"the model was traced for {guard.expr}"])
    results = zip(exported.graph_signature.output_specs, exported.graph.output_node().args[0], strict=True)
    return [reader.look_up(x) for spec, x in results if spec.kind == OutputKind.USER_OUTPUT]


def _declare(
    exported: torch.export.ExportedProgram, reader: Reader, program: Program, given: Mapping[str, Tensor]
) -> None:
    nodes, held = exported.graph.find_nodes(op="placeholder"), {**exported.state_dict, **exported.constants}
    tensors = [fake(node) for node in nodes if isinstance(fake(node), torch.Tensor)]
    reader.sizes.declare((size for tensor in tensors for size in tensor.shape), exported.range_constraints)
    for node, spec in zip(nodes, exported.graph_signature.input_specs, strict=True):
        example = fake(node)
        with program.at(Origin(name=spec.target or node.name)):
            if spec.target in given:
                reader.values[node] = given[spec.target]
            elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
                if node.users:
                    reader.values[node] = live.held(held[spec.target], partial(program.weight, spec.target, None, None))
            elif isinstance(example, torch.Tensor):
                type = TensorType(reader.sizes.shape(example), live.dtype_of(example))
                reader.values[node] = program.argument(node.name, type)
            elif isinstance(example, torch.SymInt):
                reader.values[node] = Number(program.input(node.name, TensorType((), I64)))
                reader.sizes.learn(example, reader.values[node])
            elif spec.kind == InputKind.USER_INPUT:
                reader.values[node] = live.plain(example)
                program.note(f"{node.name} is no tensor, so it is fixed at {example!r}")
