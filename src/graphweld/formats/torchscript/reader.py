"""Reading a TorchScript dump: choosing its graph, and declaring that graph's inputs and outputs."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from graphweld import ops
from graphweld.errors import Error, ReadError, UnsupportedError
from graphweld.formats.aten import Number, Program, read_program
from graphweld.formats.aten.tensors import Tensor
from graphweld.formats.printed_types import Printed
from graphweld.formats.reading import Request, needs_shapes
from graphweld.formats.torchscript import syntax
from graphweld.formats.torchscript.execution import SCALAR_TYPES, Execution, Module, can_try, unsupported, weight_names
from graphweld.formats.torchscript.syntax import Block, Type
from graphweld.ir import Graph, TensorType, Value

_ABSENT = ("None", "NoneType", "Undefined", "UndefinedTensor")


def read(text: str, request: Request) -> Graph:
    return read_program(request, lambda program: _read(text, program))


def _read(text: str, program: Program) -> Graph:
    sections = syntax.sections(text)
    starts = [at for at, section in enumerate(sections) if section.label is None]
    if not starts:
        raise ReadError("found no TorchScript graph", remedy="Give the whole dump, from `graph(` on.")
    offsets = [0, *(sections[at].start for at in starts)]
    lines = [*itertools.accumulate((text.count("\n", *span) for span in itertools.pairwise(offsets)), initial=1)]
    first = starts[program.choose_graph([sections[at].title for at in starts], lines[1:])]
    program.ignore_devices(text)
    return run(syntax.parse(text, sections[first:], program.request.origin()), program, Module(""))


def run(graph: Block, program: Program, module: Any, rename: Callable[[str], str] = str) -> Graph:
    """Builds a graph whose `self` is `module`. `rename` gives the names of its inputs."""
    # A scripted module is full of branches that its shapes rule out, so only the top level is sure to run.
    if not all(can_try(node, graph) for node in graph.nodes):
        raise unsupported(graph, program.request)
    arguments = _Inputs(program, module).declare(graph, rename)
    numbers = [rename(name) for (name, _, _), x in zip(graph.parameters, arguments) if isinstance(x, Number)]
    try:
        with program.assuming_scalars(weight_names(graph) if isinstance(module, Module) else ()):
            results = Execution(program, graph, is_outermost=True).run(graph, arguments)
    except Error as error:
        numbers += [name for name, value in program.named.items() if _is_missing_number(value)]
        numbers = [name for name in numbers if name not in program.request.weights]
        if numbers and ("depends on data" in error.problem or "on one path" in error.problem):
            error.remedy = f"Fix the value of {' or '.join(numbers)} with weights= or --weights."
        raise
    return program.returning([(use.name, result) for use, result in zip(graph.results, results)])


def _is_missing_number(value: Value) -> bool:
    """Whether it is a module's attribute, such as `num_heads`."""
    return value.made_by(ops.missing) is not None and not value.rank and value.dtype in SCALAR_TYPES.values()


def _is_size_list(type: Type) -> bool:
    return type.name == "list" and type.items[0].name == "int"


class _Inputs:
    """Declares inputs. The items of a tuple or list `x` are the inputs `x.0`, `x.1` and so on."""

    def __init__(self, program: Program, module: Any) -> None:
        self.program, self.request, self.module = program, program.request, module
        self.shapeless: list[str] = []

    def declare(self, graph: Block, rename: Callable[[str], str]) -> list[Any]:
        nodes = list(graph.walk())
        uses = [*graph.results, *(use for node in nodes for use in node.operands)]
        used = {use.name for use in (*uses, *(u for node in nodes for block in node.blocks for u in block.results))}
        arguments = []
        for name, type, line in graph.parameters:
            with self.program.at(self.request.origin(line, name=name)):
                arguments.append(self._input(rename(name), type, name in used))
        if self.shapeless:
            raise needs_shapes(self.shapeless, self.request.origin(graph.parameters[0].line))
        return arguments

    def _is_given(self, name: str) -> bool:
        return name in self.request.shapes or name in self.request.weights

    def _input(self, name: str, type: Type, is_used: bool) -> Any:
        if type.name in _ABSENT:
            return None
        if type.is_module:
            return self.module
        if type.name == "tuple":
            return tuple(self._input(f"{name}.{at}", item, is_used) for at, item in enumerate(type.items))
        if type.name == "optional":
            if self._is_given(name):
                return self._input(name, type.items[0], is_used)
            self.program.note(f"the optional input {name} has no given shape, so it is taken as None")
            return None
        if _is_size_list(type) and name in self.request.shapes and (sizes := self.program.type_of(name)):
            return list(sizes.shape)
        if type.name == "list" and self._is_given(f"{name}.0"):
            items: list[Any] = []
            while self._is_given(item := f"{name}.{len(items)}"):
                items.append(self._input(item, type.items[0], is_used))
            return items
        if type.name in SCALAR_TYPES:
            value = self.program.input(name, TensorType((), SCALAR_TYPES[type.name]))
            given = self.request.weights.get(name)
            return Number(value) if given is None or given.ndim else given.astype(value.dtype).item()
        if type.is_tensor and (tensor := self._tensor(name, type)):
            return tensor
        if not is_used:
            self.program.drop_input(name)
        elif type.is_tensor or type.name == "list":
            self.shapeless.append(name if type.is_tensor or _is_size_list(type) else f"{name}.0")
        else:
            raise UnsupportedError(f"an input of type {type.name} is not supported", remedy="Pass tensors and numbers.")
        return None

    def _tensor(self, name: str, type: Type) -> Tensor | None:
        found = self.program.type_of(name, type.shape, type.dtype)
        if found is None and type.shape is not None and type.dtype is not None:
            found = TensorType(Printed(type.shape, type.dtype).with_symbols(name), type.dtype)
            self.program.note(f"the source leaves sizes of {name} open, so it is {found}; --shape fixes them")
        return None if found is None else self.program.argument(name, found)
