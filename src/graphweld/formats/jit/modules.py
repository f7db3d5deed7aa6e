"""Loading a TorchScript module, and reading one of its methods with its real attributes."""

from __future__ import annotations

import io
import re
import warnings
from typing import Any

import torch

from graphweld.contents import Buffer
from graphweld.errors import InputError, ReadError
from graphweld.formats.aten import Program, live, read_program
from graphweld.formats.aten.scalars import python_dtype
from graphweld.formats.jit.graphs import convert
from graphweld.formats.reading import Request
from graphweld.formats.torchscript.execution import Instance
from graphweld.formats.torchscript.reader import run
from graphweld.ir import Graph


def read_module(data: Buffer, request: Request) -> Graph:
    try:
        with warnings.catch_warnings(action="ignore"):
            module = torch.jit.load(request.path or io.BytesIO(data), map_location="cpu")
    except (RuntimeError, ValueError, LookupError, torch.jit.Error) as error:
        problem = f"PyTorch cannot load the file: {str(error).strip()[:300]}"
        raise ReadError(problem, remedy="Copy the file again, or save it again with torch.jit.save.") from None
    prefix, owner, method = _find(module, request.function or "forward")
    graph = convert(owner._c._get_method(method).inlined_graph)

    def read(program: Program) -> Graph:
        # PyTorch numbers the names in a loaded graph, so that the parameter `x` is `x.1`.
        return run(graph, program, _Loaded(owner._c, prefix, program), lambda name: re.sub(r"\.\d+$", "", name))

    return read_program(request, read)


def _find(root: Any, function: str) -> tuple[str, Any, str]:
    """The method with a dotted name, and its module. A submodule's name stands for its `forward`."""
    methods: dict[str, tuple[str, Any, str]] = {}
    for path, module in root.named_modules():
        prefix = f"{path}." if path else ""
        methods |= {prefix + method: (prefix, module, method) for method in module._c._method_names()}
    if (found := methods.get(function) or methods.get(f"{function}.forward")) is None:
        listed = ", ".join(sorted(methods, key=lambda name: name.count("."))[:12])
        raise InputError(f"the module has no method {function!r}", remedy=f"Choose with function=, such as {listed}.")
    return found


class _Loaded(Instance):
    """A tensor attribute that `shapes` names becomes an input, and a number that `weights` names takes that value."""

    def __init__(self, held: Any, prefix: str, program: Program) -> None:
        self._held, self._prefix, self._program = held, prefix, program

    def get(self, name: str) -> Any:
        return self._program.attributes.get(self._prefix + name, lambda: self._saved(name))

    def set(self, name: str, value: Any) -> None:
        self._program.attributes.set(self._prefix + name, lambda: self._saved(name), value)

    def _saved(self, name: str) -> Any:
        return self._convert(self._held.getattr(name), self._prefix + name)

    def _convert(self, value: Any, path: str) -> Any:
        program, request = self._program, self._program.request
        if isinstance(value, torch.Tensor):
            if path in request.shapes and (type := program.type_of(path, None, live.dtype_of(value))):
                return program.argument(path, type)
            return program.weight(path, array=live.array_of(value))
        if isinstance(value, torch.ScriptModule):
            return _Loaded(value, f"{path}.", program)
        if isinstance(value, list | tuple):
            items = [self._convert(item, f"{path}.{at}") for at, item in enumerate(value)]
            return items if isinstance(value, list) else tuple(items)
        if isinstance(value, dict):
            return {key: self._convert(item, f"{path}.{key}") for key, item in value.items()}
        if isinstance(value, int | float) and path in request.weights:
            program.weight(path, array=request.weights[path].astype(python_dtype(value)))
            return value.__class__(request.weights[path].item())
        if value is True and path.rpartition(".")[2] == "training":
            program.note("the module was saved in training mode, and is read so")
        return live.plain(value)
