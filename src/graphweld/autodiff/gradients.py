"""`grad` and `vjp`: whole graphs in, whole graphs out."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from numbers import Integral

from graphweld import ops
from graphweld.autodiff.rules.table import zeros_like
from graphweld.autodiff.tape import record
from graphweld.errors import InputError, UnsupportedError
from graphweld.ir import Builder, Graph, Node, TensorType, Value, dims
from graphweld.ir.copying import copy_node, inline
from graphweld.ir.types import FLOATS

OWN_GRADIENT = "the source has a gradient of its own, which the graph lacks: "  # begins a note
_LISTED = 12


def grad(graph: Graph, wrt: str | Iterable[str] | None = None, output: int | str = 0) -> Graph:
    """A graph with further outputs `grad_<name>`: the gradient of the sum of `output` with respect to each name.

    `wrt` names inputs, weights or missing constants. By default it is every floating-point input.
    """
    return _differentiate(graph, _variables(graph, wrt), [float_output(graph, output)], takes_cotangents=False)


def vjp(graph: Graph, wrt: str | Iterable[str] | None = None) -> Graph:
    """As `grad`, for all floating-point outputs at once, each weighted by a further input `cotangent_<output>`."""
    names = _variables(graph, wrt)
    targets = [at for at, type in enumerate(graph.outputs.values()) if type.dtype in FLOATS]
    if not targets:
        raise InputError(f"none of the outputs {graph.outputs} has a gradient", remedy="Load a floating-point output.")
    return _differentiate(graph, names, targets, takes_cotangents=True)


def require_plain_gradient(graph: Graph) -> None:
    for note in graph.notes:
        if note.startswith(OWN_GRADIENT):
            raise UnsupportedError(
                note, remedy='Take it out, or differentiate with torch.compile(backend="graphweld").'
            )


def with_weights_as_inputs(graph: Graph, names: Sequence[str]) -> Graph:
    """The graph with these weights or missing constants as its last inputs."""
    types = constant_types(graph)
    with Builder() as builder:
        arguments = [builder.parameter(param.type) for param in graph.body.params]
        lifted = {name: builder.parameter(types[name]) for name in names}

        def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
            if node.attrs.get("name") in lifted:
                return [lifted[node.attrs["name"]]]
            return copy_node(node, inputs)

        body = builder.finish(inline(graph.body, arguments, visit))
    return replace(graph, body=body, input_names=(*graph.input_names, *names))


def constant_types(graph: Graph) -> dict[str, TensorType]:
    return graph.missing | graph.weight_types


def float_output(graph: Graph, output: int | str) -> int:
    """The position of an output that has a gradient, given its name or position."""
    names = graph.output_names
    if isinstance(output, str) and output in names:
        at = names.index(output)
    elif isinstance(output, Integral) and -len(names) <= int(output) < len(names):
        at = int(output) % len(names)
    else:
        raise InputError(f"the graph has no output {output!r}", remedy=f"Give a position, or one of {list(names)}.")
    if (type := graph.body.results[at].type).dtype not in FLOATS:
        problem = f"output {names[at]!r} is {type}, which has no gradient"
        raise InputError(problem, remedy="Choose a floating-point output with `output=`.")
    return at


def unused_name(name: str, taken: Collection[str]) -> str:
    return next(candidate for n in range(len(taken) + 1) if (candidate := f"{name}_{n}" if n else name) not in taken)


def similar_names(name: object, known: Collection[str]) -> list[str]:
    return difflib.get_close_matches(str(name), known, n=3) or list(known)[:_LISTED]


def _variables(graph: Graph, wrt: str | Iterable[str] | None) -> list[str]:
    known = graph.inputs | constant_types(graph)
    if wrt is None:
        wrt = [name for name, type in graph.inputs.items() if type.dtype in FLOATS]
    names = list(wrt) if isinstance(wrt, Iterable) and not isinstance(wrt, str) else [wrt]
    if not names:
        raise InputError("there is nothing to differentiate with respect to", remedy="Name inputs or weights in `wrt`.")
    for name in names:
        if not isinstance(name, str) or name not in known:
            remedy = f"Its names include {similar_names(name, known)}."
            raise InputError(f"the graph has no input or weight {name!r}", remedy=remedy)
        if known[name].dtype not in FLOATS:
            remedy = "Name only floating-point inputs and weights in `wrt`."
            raise InputError(f"{name!r} is {known[name]}, so there is no gradient with respect to it", remedy=remedy)
    return names


def _differentiate(graph: Graph, names: Sequence[str], targets: Sequence[int], takes_cotangents: bool) -> Graph:
    require_plain_gradient(graph)
    weights, absent = graph.weights, {name: type for name, type in graph.missing.items() if name not in graph.state}
    # All the missing constants are lifted, so that they keep their order.
    constants = list(dict.fromkeys([*absent, *(name for name in names if name not in graph.input_names)]))
    lifted = with_weights_as_inputs(graph, constants)
    sources = [lifted.input_names.index(name) for name in names]
    inputs, outputs = list(graph.input_names), list(graph.output_names)
    with Builder() as builder:
        arguments = [builder.parameter(param.type) for param in graph.body.params]
        for name in constants:
            arguments.append(
                ops.missing(name, absent[name]) if name in absent else ops.constant(weights[name], name=name)
            )
        results, pull_back = record(lifted.body, arguments, set(sources), targets)
        if takes_cotangents:
            seeds = {at: input_like(builder, graph, results[at].type) for at in targets}
            for at in targets:
                inputs.append(unused_name(f"cotangent_{outputs[at]}", [*inputs, *weights, *absent]))
        else:
            seeds = {at: ops.full(results[at].shape, 1, results[at].dtype) for at in targets}
        found = pull_back(seeds)
        results[len(outputs) : len(outputs)] = [
            found[at] if at in found else zeros_like(arguments[at]) for at in sources
        ]
        body = builder.finish(results)
    for name in names:
        outputs.append(unused_name(f"grad_{name}", outputs))
    live = set(body.pruned().nodes)
    body = replace(body, nodes=tuple(node for node in body.nodes if node in live or node.attrs.get("name") is not None))
    return replace(graph, body=body, input_names=tuple(inputs), output_names=tuple(outputs))


def input_like(builder: Builder, graph: Graph, type: TensorType) -> Value:
    """A new input to go with a result of `graph`. A size that only the run can tell is checked during the run."""
    given = {name for param in graph.body.params for size in param.shape for name in dims.symbols(size)}
    shape = [size if dims.symbols(size) <= given else builder.new_symbol("size") for size in type.shape]
    return ops.relabel(builder.parameter(TensorType(shape, type.dtype)), type.shape)
