"""Having PyTorch print a program in each of its forms, and comparing what is read back with PyTorch's own results.

A program is Python text. The names that it uses pick its inputs from `INPUTS`, and its last line is its result.
"""

import ast
import math
import re
import warnings
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: F401
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import graphweld as gw
from tests.graphs import assert_close, normal

inf, nan = math.inf, math.nan

INPUTS = {
    "x": normal(3, 4),
    "y": normal(3, 4, seed=1),
    "positive": np.abs(normal(3, 4, seed=2)) + 0.5,
    "odd": np.array([[0, -0.0, inf, -inf], [nan, 1, -1, 0.5], [2.5, -2.5, 100, -100]], np.float32),
    "square": normal(4, 4),
    "w": normal(5, 4),
    "v": normal(4),
    "u": normal(3),
    "s": np.array(0.75, np.float32),
    "t": normal(2, 3, 4),
    "image": normal(2, 4, 7, 6),
    "kernel": normal(4, 2, 3, 3),
    "half": normal(3, 4, dtype=np.float16),
    "double": normal(3, 4, dtype=np.float64),
    "empty": normal(0, 4),
    "i": np.array([[7, -7, 3, 0], [-1, 12, -9, 5], [2, 2, -4, 8]]),
    "j": np.array([2, -3, 5, -2], np.int32),
    "byte": np.array([0, 1, 200, 255], np.uint8),
    "index": np.array([2, 0, 1]),
    "places": np.array([[1, 0], [3, 2], [0, 2]]),
    "mask": normal(3, 4, seed=3) > 0,
}


class Program:
    def __init__(self, text):
        *body, result = (ast.unparse(statement) for statement in ast.parse(text).body)
        used = {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}
        self.inputs = {name: array for name, array in INPUTS.items() if name in used}
        lines = "\n".join([*body, f"return {result}"]).replace("\n", "\n    ")
        self.source = f"def program({', '.join(self.inputs)}):\n    {lines}\n"
        exec(self.source, scope := dict(globals()))
        self.function = scope["program"]

    def tensors(self):
        return tuple(torch.tensor(array) for array in self.inputs.values())


class Dump(NamedTuple):
    """`weights` are the constants that the text names but does not hold."""

    text: str
    inputs: list[str]
    weights: dict

    def load(self, arrays):
        shapes = {name: (array.shape, array.dtype) for name, array in zip(self.inputs, arrays, strict=True)}
        return gw.loads(self.text, self.weights, shapes)


def of_script(graph):
    return Dump(str(graph), [value.debugName() for value in graph.inputs()], {})


def of_fx(module, text=None):
    nodes = module.graph.nodes
    weights = {node.target: attrgetter(node.target)(module).detach() for node in nodes if node.op == "get_attr"}
    return Dump(text or str(module.graph), [node.name for node in nodes if node.op == "placeholder"], weights)


def traced(program):
    return of_script(torch.jit.trace(program.function, program.tensors(), check_trace=False).graph)


def scripted(program):
    return of_script(torch.jit.CompilationUnit(program.source, _frames_up=1).program.inlined_graph)


def python_nodes(program):
    return of_fx(torch.fx.symbolic_trace(program.function))


def python_code(program):
    module = torch.fx.symbolic_trace(program.function)
    return of_fx(module, module.code)


def dynamo_code(program):
    """Unlike symbolic tracing, Dynamo keeps arguments positional where the program has them so."""
    module = torch._dynamo.export(program.function)(*program.tensors()).graph_module
    dump = of_fx(module, module.print_readable(print_output=False))
    return dump._replace(inputs=re.search(r"(.*), = fx_pytree", dump.text)[1].strip().split(", "))


def aten_nodes(program):
    return of_fx(make_fx(program.function)(*program.tensors()))


def core_aten_code(program):
    decompositions = torch._decomp.core_aten_decompositions()
    module = make_fx(torch.func.functionalize(program.function), decompositions)(*program.tensors())
    return of_fx(module, module.print_readable(print_output=False, include_stride=True, include_device=True))


FORMS = [traced, scripted, python_code, aten_nodes]
FORMS += [pytest.param(form, marks=pytest.mark.exhaustive) for form in (python_nodes, core_aten_code, dynamo_code)]


def printed(form, program):
    with warnings.catch_warnings(action="ignore"):
        try:
            return form(program)
        except (RuntimeError, TypeError) as error:
            pytest.skip(f"PyTorch cannot print this program: {str(error).strip()[:80]}")


def assert_same(actual, expected):
    for ours, theirs in zip(actual, tree_leaves(expected), strict=True):
        assert_close(ours, theirs.detach() if torch.is_tensor(theirs) else theirs)


def check(text, form):
    """The results, and the inputs after the call, are PyTorch's."""
    program = Program(text)
    tensors, arrays = program.tensors(), [array.copy() for array in program.inputs.values()]
    expected = program.function(*tensors)
    graph = printed(form, program).load(arrays)
    assert_same(gw.interpret(graph, *arrays), expected)
    assert_same(arrays, tensors)


def programs(text):
    """Parametrises a test with one program for each line."""
    return pytest.mark.parametrize("text", [line.strip() for line in text.splitlines() if line.strip()])
