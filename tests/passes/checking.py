"""Checking a rewrite against the interpreter, and showing graphs as short expressions."""

from collections import Counter

import numpy as np

import graphweld as gw
from graphweld import ops
from graphweld.interpreter import interpret
from graphweld.ir import verify
from graphweld.passes.pipeline import lower, optimize
from tests.graphs import assert_close, normal, trace


def weight(*shape, seed=1, dtype=np.float32, name=None):
    return ops.constant(normal(*shape, seed=seed, dtype=dtype), name=name)


def assert_equivalent(rewritten, original, arrays, precision="default", tolerance=1e-5):
    verify(rewritten)
    assert (rewritten.inputs, rewritten.outputs) == (original.inputs, original.outputs)
    results = (interpret(graph, *arrays, precision=precision) for graph in (rewritten, original))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, tolerance)


def optimized(function, *arrays, types=None):
    """The optimised graph of `function`, once it and the lowered one have given the original's results."""
    graph = trace(function, *(types or arrays))
    assert_equivalent(lower(graph), graph, arrays)
    assert_equivalent(result := optimize(graph), graph, arrays)
    return result


def product_kinds(graph):
    """How the lowered graph multiplies: "blocks", "integer", floats by "bytes", or "float"."""
    kinds = {"int32": "integer", "float32": "bytes", "None": "float"}
    return {
        "blocks" if node.op is ops.block_matmul else kinds[str(node.attrs.get("accumulator"))]
        for node in lower(graph.exposed()).body.walk()
        if node.op in (ops.matmul, ops.conv, ops.block_matmul)
    }


def assert_narrow(graph, stored_bytes, products, arrays, expected, tolerance=1e-4):
    """The compiled graph is right, holds little more than its file's weights, and has only these kinds of product."""
    model = gw.compile(graph, threads=1)
    for actual, wanted in zip(model(*arrays), expected, strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        assert np.abs(actual.astype(float) - wanted).max() <= tolerance * np.abs(wanted.astype(float)).max()
    assert product_kinds(graph) <= set(products.split("|"))
    assert model.stats.weight_bytes / stored_bytes <= 1.15


def counts(graph):
    """How often each operation occurs, apart from constants and broadcasts."""
    return dict(Counter(node.op.name for node in graph.body.walk() if node.op not in (ops.constant, ops.broadcast)))


def constants(graph):
    return [node.attrs["value"] for node in graph.body.walk() if node.op is ops.constant]


def expression(region, params=("x",)):
    """The results as nested calls. Broadcasts are left out, and a node with several uses gets a letter."""
    text, uses, shared = dict(zip(region.params, params)), region.use_counts(), []
    for node in region.nodes:
        parts = [text[value] for value in node.inputs]
        for inner in node.regions.values():
            parts.append("{" + expression(inner, [f"p{at}" for at in range(len(inner.params))]) + "}")
        if node.op is ops.constant:
            array = node.attrs["value"]
            call = f"{array.item():g}" if array.size == 1 else f"[{'x'.join(map(str, array.shape))}]"
        elif node.op is ops.broadcast:
            call = parts[0]
        else:
            call = f"{node.op}({', '.join(parts)})"
            if sum(uses[value] for value in node.outputs) > 1:
                shared.append(f"{'abcdef'[len(shared)]} = {call}")
                call = shared[-1][0]
        text.update(dict.fromkeys(node.outputs, call))
    return ", ".join(text[value] for value in region.results) + (f" where {', '.join(shared)}" if shared else "")
