"""Checking a graph's derivatives against central differences in float64."""

import numpy as np

import graphweld as gw
from graphweld.interpreter import Interpreter
from graphweld.ir import dims, verify
from graphweld.ir.types import FLOATS
from tests.graphs import assert_close, normal


def in_float64(graph, arrays):
    """Runs the graph on arrays that are wider than its inputs, so that a small step is not rounded away."""
    declared = [size for type in graph.inputs.values() for size in type.shape]
    sizes = dims.solve(declared, [size for array in arrays for size in array.shape])
    wide = [array.astype(np.float64) if array.dtype in FLOATS else array for array in arrays]
    return Interpreter("float64", sizes).run(graph.body, wide)


def check_derivatives(graph, arrays, order=1, step=1e-6):
    """Compares `vjp` with differences along a random direction of each input, and so on for each higher order."""
    rng = np.random.default_rng(order)
    floats = [at for at, type in enumerate(graph.outputs.values()) if type.dtype in FLOATS]
    outputs, types = in_float64(graph, arrays), list(graph.outputs.values())
    cotangents = [np.asarray(rng.standard_normal(outputs[at].shape)).astype(types[at].dtype) for at in floats]
    derived = gw.vjp(graph)
    verify(derived)
    gradients = iter(in_float64(derived, [*arrays, *cotangents])[len(outputs) :])

    def weighted(at, change):
        moved = in_float64(graph, [*arrays[:at], np.asarray(arrays[at].astype(np.float64) + change), *arrays[at + 1 :]])
        return np.concatenate([(moved[k] * g.astype(np.float64)).ravel() for k, g in zip(floats, cotangents)])

    for at, array in enumerate(arrays):
        if array.dtype in FLOATS:
            direction, gradient = rng.standard_normal(array.shape), next(gradients)
            slopes = (weighted(at, step * direction) - weighted(at, -step * direction)) / (2 * step)
            assert gradient.shape == array.shape
            assert abs((gradient * direction).sum() - slopes.sum()) <= 1e-6 * np.abs(slopes).sum() + 1e-8, f"input {at}"
    if order > 1:
        check_derivatives(derived, [*arrays, *cotangents], order - 1, step=step)


def check_compiled(graph, arrays):
    """Compares the compiled `vjp` with the interpreted one."""
    outputs = [y for y in gw.interpret(graph, *arrays) if y.dtype in FLOATS]
    derived, arguments = gw.vjp(graph), [*arrays, *(normal(*y.shape, dtype=y.dtype) for y in outputs)]
    for actual, expected in zip(gw.compile(derived, threads=1)(*arguments), gw.interpret(derived, *arguments)):
        assert_close(actual, expected, 1e-4)
