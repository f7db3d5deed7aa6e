"""State for the places that can only start from zeros: streams, C structs and other frameworks' runtimes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from graphweld import ops
from graphweld.ir import Array, Builder, Graph, TensorType
from graphweld.ir.copying import inline


def from_zeros(graph: Graph) -> Graph:
    """An equivalent graph whose state starts as zeros. If need be, a flag tells the first call to use other values."""
    others = {name: array for name, array in graph.state.items() if array is None or not _is_zero(array)}
    if not others:
        return graph
    types, flag = graph.parameters, graph.unused_name("started")
    with Builder() as builder:
        arguments = {name: builder.parameter(type) for name, type in types.items()}
        dtype = types[next(iter(others))].dtype  # one that the destination is known to have
        is_first = ops.reshape(ops.equal(builder.parameter(TensorType([1], dtype)), np.zeros((), dtype).item()), ())
        for name, array in others.items():
            key = graph.unused_name(f"{name}_initial")
            initial = ops.missing(key, types[name]) if array is None else ops.constant(array, name=key)
            arguments[name] = ops.select(is_first, initial, arguments[name])
        body = builder.finish([*inline(graph.body, list(arguments.values())), ops.full([1], 1, dtype)])
    started = replace(graph, body=body, input_names=(*graph.input_names, flag), written=(*graph.written, flag))
    types = started.parameters
    return replace(started, state={name: _zeros(types[name]) for name in (*graph.state, flag)})


def _is_zero(array: Array) -> bool:
    return not array.view(f"u{array.itemsize}").any()


def _zeros(type: TensorType) -> Array:
    shape: tuple[int, ...] = type.shape  # type: ignore[assignment]
    return np.broadcast_to(np.zeros((), type.dtype), shape)
