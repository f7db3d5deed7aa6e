"""Writes FX's readable code form, which is also a Python module that runs once its weights are set."""

from __future__ import annotations

import keyword
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphweld import ops
from graphweld.formats.aten.emission import Call, aten_dialect
from graphweld.formats.aten.scalars import ABBREVIATED_DTYPES
from graphweld.formats.aten.writing import AtenWriter
from graphweld.formats.writing import Names, Written
from graphweld.formats.writing.naming import identifier
from graphweld.ir import Dim, Expr, Graph, Node, TensorType, Value, dims

FX = aten_dialect("fx")

_RESERVED = (*keyword.kwlist, "self", "torch", "getattr", "inf", "nan", "Ellipsis", "__debug__")
_DEFAULTS = {"alpha": 1, "implicit": False, "requires_grad": False, "include_self": True}
_ABBREVIATIONS = {dtype: name for name, dtype in ABBREVIATED_DTYPES.items()}


def write(graph: Graph, path: Path | None) -> Written:
    return _Writer(graph, FX, Names(_variable, _RESERVED), path).module()


@FX.row(ops.define_size)
def _define_size(out: _Writer, node: Node, count: Value) -> None:
    out.name_size(node.attrs["symbol"], out.assign(f"torch.ops.aten._local_scalar_dense.default({out.use(count)})"))


def _variable(name: str) -> str:
    return re.sub(r"^__+", "_", identifier(name))  # inside a class, Python would change a name that starts with two


def _path(name: str) -> str:
    """A weight's name, as attributes with dots between them. Those between double underscores are Python's own."""
    parts = (re.sub(r"[^A-Za-z0-9_:/-]", "_", part) or "_" for part in name.split("."))
    return ".".join(re.sub(r"^__+(?=.*__$)", "_", part) for part in parts)


def _paths(names: Collection[str]) -> dict[str, str]:
    """No weight takes the place of a module that holds others, or of the method that is being written."""
    owners = {path[: dot.start()] for path in map(_path, names) for dot in re.finditer(r"\.", path)}
    return Names(_path, {"forward", *owners}).keep(names)


def _attribute(path: str) -> str:
    code = "self"
    for part in path.split("."):
        is_plain = _variable(part) == part and not keyword.iskeyword(part)
        code = f"{code}.{part}" if is_plain else f'getattr({code}, "{part}")'
    return code


class _Writer(AtenWriter):
    def module(self) -> Written:
        graph = self.graph
        self._size_names = Names()
        self._labels: dict[str, Expr] = {}
        sources, outputs = self.names.interface(graph, weights=())
        inputs = [sources[name] for name in graph.inputs]
        parameters = ["self", *(f'{name}: "{self._type(x)}"' for name, x in zip(inputs, graph.inputs.values()))]
        paths = _paths(self.constants)
        weights = {name: self.assign(_attribute(paths[name]), type) for name, type in self.constants.items()}
        results = [self.use(value) for value in self.body(inputs, weights, list(outputs.values()))]
        self.lines.append(f"return ({', '.join(results)}{',' * (len(results) == 1)})")
        head = f"class GraphModule(torch.nn.Module):\n    def forward({', '.join(parameters)}):\n"
        return self.finish(head + "".join(f"        {line}\n" for line in self.lines), paths)

    def assign(self, code: str, type: TensorType | None = None, name: str | None = None) -> str:
        name = name or self.names.fresh()
        self.lines.append(f"{name} = {code}" if type is None else f'{name}: "{self._type(type)}" = {code}')
        return name

    def call(self, call: Call, results: Sequence[Value]) -> None:
        options = {key: x for key, x in call.kwargs.items() if x is not None and _DEFAULTS.get(key, ...) is not x}
        arguments = [*map(self._argument, call.args), *(f"{key} = {self._argument(x)}" for key, x in options.items())]
        code = f"torch.{'' if call.target == 'tensor' else 'ops.aten.'}{call.target}({', '.join(arguments)})"
        if len(results) == 1:
            self.assign(code, results[0].type, self.define(results[0]))
            return
        whole = self.assign(code)
        for at, result in enumerate(results[: len(results) - len(call.unused)]):
            self.assign(f"{whole}[{at}]", result.type, self.define(result))

    def _argument(self, x: Any) -> str:
        if isinstance(x, Value):
            return self.use(x)
        if isinstance(x, list):
            return f"[{', '.join(map(self._argument, x))}]"
        if isinstance(x, np.dtype):
            return f"torch.{x}"
        return self.size(x) if isinstance(x, Expr) else repr(x)

    def _type(self, type: TensorType) -> str:
        for name in sorted(set().union(*map(dims.symbols, type.shape)) - self._labels.keys()):
            self._labels[name] = dims.symbol(self._size_names.take(name), None)
        sizes = (dims.substitute(size, self._labels) for size in type.shape)
        return f"{_ABBREVIATIONS[type.dtype]}[{', '.join(map(str, sizes))}]"

    def number(self, size: int) -> str:
        return str(size)

    def extent(self, tensor: str, axis: int) -> str:
        return self.assign(f"torch.ops.aten.sym_size.int({tensor}, {axis})")

    def calculate(self, function: str, a: Dim, b: Dim) -> str:
        left, right = self.size(a), self.size(dims.maximum(b, 1) if function == "//" else b)
        is_named = function in ("min", "max")
        return self.assign(f"torch.sym_{function}({left}, {right})" if is_named else f"{left} {function} {right}")
