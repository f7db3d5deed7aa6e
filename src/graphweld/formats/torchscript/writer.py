"""Writes TorchScript IR. The weights are the graph's last inputs, since the text has no other way to be given them."""

from __future__ import annotations

import keyword
import re
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from graphweld import ops
from graphweld.formats.aten.emission import Call, Indices, aten_dialect
from graphweld.formats.aten.scalars import DTYPE_CODES, PRINTED_DTYPES
from graphweld.formats.aten.writing import AtenWriter
from graphweld.formats.writing import Names, Written, group
from graphweld.formats.writing.emitter import symbols_used
from graphweld.formats.writing.files import HEADER_KEY
from graphweld.formats.writing.naming import identifier
from graphweld.formats.writing.substitutes.control import by_counting, is_counting
from graphweld.ir import Dim, Expr, Graph, Node, TensorType, Value, dims

TORCHSCRIPT = aten_dialect("torchscript")
TORCHSCRIPT.substitute(ops.scan)(by_counting)

_KEYWORDS = {*keyword.kwlist, "NoneType", "Ellipsis"}
_DTYPE_NAMES = {dtype: name for name, dtype in PRINTED_DTYPES.items()}
_ARITHMETIC = {"+": "aten::add", "*": "aten::mul", "//": "aten::floordiv", "min": "prim::min", "max": "prim::max"}
_ENDLESS = 2**63 - 1


def write(graph: Graph, path: Path | None) -> Written:
    return _Writer(graph, TORCHSCRIPT, Names(_variable, [HEADER_KEY]), path).text()


def _variable(name: str) -> str:
    """Words and numbers with dots between them. A word cannot follow a leading number."""
    if re.fullmatch(r"[0-9]{1,18}(\.[0-9]{1,18})*", name):
        return name
    parts = [
        part if at and re.fullmatch(r"[0-9]+", part) else identifier(part) for at, part in enumerate(name.split("."))
    ]
    return ".".join(f"{part}_" if part in _KEYWORDS else part for part in parts)


def _type(type: TensorType) -> str:
    sizes = (str(size) if isinstance(size, int) else "*" for size in type.shape)
    return f"{_DTYPE_NAMES[type.dtype]}({', '.join(sizes)})"


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"%{name}" for name in names)


def _declared(values: Sequence[tuple[str, str]], separator: str = ", ") -> str:
    return separator.join(f"%{name} : {type}" for name, type in values)


class _Writer(AtenWriter):
    def text(self) -> Written:
        graph = self.graph
        self.subgraphs: list[str] = []
        sources, outputs = self.names.interface(graph, self.constants)
        inputs = [sources[name] for name in graph.inputs]
        results = [self.use(value) for value in self.body(inputs, sources, list(outputs.values()))]
        if len(results) != 1:  # a function has exactly one result
            types = ", ".join(map(_type, graph.outputs.values()))
            results = [self.assign(f"({types})", "prim::TupleConstruct", results)]
        params = [(sources[name], _type(type)) for name, type in (graph.inputs | self.constants).items()]
        return self.finish(self._graph(params, results) + "".join(self.subgraphs), sources)

    def _graph(self, params: Sequence[tuple[str, str]], results: Sequence[str]) -> str:
        head = "graph(" + _declared(params, ",\n      ") + "):\n"
        return head + "".join(f"  {line}\n" for line in (*self.lines, f"return ({_listed(results)})"))

    def assign(self, type: str, kind: str, operands: Sequence[str] = ()) -> str:
        name = self.names.fresh()
        self.lines.append(f"%{name} : {type} = {kind}({_listed(operands)})")
        return name

    def _results(self, values: Sequence[Value]) -> list[tuple[str, str]]:
        return [(self.define(value), _type(value.type)) for value in values]

    def call(self, call: Call, results: Sequence[Value]) -> None:
        operands = [self._argument(x) for x in (*call.args, *call.kwargs.values())]
        kind = call.target.partition(".")[0]
        self.lines.append(f"{_declared(self._results(results))} = aten::{kind}({_listed(operands)})")

    def _argument(self, x: Any) -> str:
        if isinstance(x, Value):
            return self.use(x)
        if isinstance(x, Expr):
            return self.size(x)
        if isinstance(x, list) and not (x and all(isinstance(item, int | float) for item in x)):
            item = "Tensor?" if isinstance(x, Indices) else "Tensor" if x and isinstance(x[0], Value) else "int"
            return self.assign(f"{item}[]", "prim::ListConstruct", list(map(self._argument, x)))
        type, attribute = _constant(DTYPE_CODES[x] if isinstance(x, np.dtype) else x)
        return self.once((type, attribute), lambda: self.assign(type, f"prim::Constant{attribute}"))

    def number(self, size: int) -> str:
        return self._argument(size)

    def extent(self, tensor: str, axis: int) -> str:
        return self.assign("int", "aten::size", [tensor, self.number(axis)])

    def calculate(self, function: str, a: Dim, b: Dim) -> str:
        operands = [self.size(a), self.size(dims.maximum(b, 1) if function == "//" else b)]
        return self.assign("int", _ARITHMETIC[function], operands)

    def flag(self, x: Value) -> str:
        return self.assign("bool", "aten::Bool", [self.use(x)])

    @contextmanager
    def _block(self, number: int, params: Sequence[tuple[str, str]], lines: list[str]) -> Iterator[list[str]]:
        """Adds a block to `lines`. Gives the list for the names of its results."""
        outer, self.lines, results = self.lines, [], list[str]()
        with self.scope():
            yield results
        lines.append(f"  block{number}({_declared(params)}):")
        lines += [f"    {line}" for line in (*self.lines, f"-> ({_listed(results)})")]
        self.lines = outer

    def branch(self, node: Node, flag: Value, *shared: Value) -> None:
        condition, blocks = self.flag(flag), list[str]()
        for number, key in enumerate(("then", "otherwise")):
            with self._block(number, [], blocks) as results:
                results += map(self.use, self.run(node.attrs[key], shared))
        self.lines += [f"{_declared(self._results(node.outputs))} = prim::If(%{condition})", *blocks]

    def loop(self, node: Node, *operands: Value) -> None:
        """Rows are appended to lists. A loop with a flag also carries the number of its steps, if anything needs it."""
        body, count, has_flag = node.attrs["body"], node.attrs["carried"], node.op is ops.while_loop
        limit = node.attrs["limit" if has_flag else "length"]
        initial, fixed = operands[has_flag:][:count], operands[has_flag + count :]
        is_counted = has_flag and str(node.attrs["symbol"]) in symbols_used(self.graph.body)
        start = [self.size(_ENDLESS if limit is None else limit)]
        start += [self.flag(operands[0]) if has_flag else self._argument(True), *map(self.use, initial)]
        start += [self.number(0)] if is_counted else []
        lists = [self.assign("Tensor[]", "prim::ListConstruct") for _ in node.outputs[count:]]
        index, carried, blocks = self.names.fresh(), [Value(x.type) for x in initial], list[str]()
        params = [(index, "int"), *self._results(carried), *[(self.names.fresh(), "int") for _ in range(is_counted)]]
        with self._block(0, params, blocks) as results:
            step = self.assign("Long()", "prim::NumToTensor", [index]) if body.use_counts()[body.params[0]] else index
            following = self.run(body, [step, *carried, *fixed])
            results += [self.flag(following[0]) if has_flag else start[1], *map(self.use, following[has_flag:][:count])]
            results += [self.assign("int", "aten::add", [index, self.number(1)])] if is_counted else []
            for rows, row in zip(lists, following[has_flag + count :]):
                self.assign("Tensor[]", "aten::append", [rows, self.use(row)])
        final = [*self._results(node.outputs[:count]), *[(self.names.fresh(), "int") for _ in range(is_counted)]]
        self.lines += [f"{_declared(final)} = prim::Loop({_listed(start)})", *blocks]
        for rows, stack in zip(lists, node.outputs[count:]):
            axis = self.number(0)
            self.lines.append(f"{_declared(self._results([stack]))} = aten::stack({_listed([rows, axis])})")
        if is_counted:
            self.name_size(node.attrs["symbol"], final[-1][0])

    def fusion_group(self, node: Node, *operands: Value) -> None:
        """A subgraph sees nothing outside, so the sizes that it needs are further operands."""
        body, kind = node.attrs["body"], f"prim::FusionGroup_{len(self.subgraphs)}"
        sizes = [dims.symbol(name) for name in sorted(symbols_used(body))]
        arguments = [*map(self.use, operands), *map(self.size, sizes)]
        outer, self.lines, written, self.written = self.lines, [], self.written, ChainMap()
        params = self._results(body.params)
        self.written.update({size: self.names.fresh() for size in sizes})
        params += [(self.written[size], "int") for size in sizes]
        results = [self.use(value) for value in self.run(body, [])]
        self.subgraphs.append(f"with {kind} = {self._graph(params, results)}")
        self.lines, self.written = outer, written
        self.lines.append(f"{_declared(self._results(node.outputs))} = {kind}({_listed(arguments)})")


def _constant(x: Any) -> tuple[str, str]:
    """The type of a constant, and its attribute."""
    if x is None:
        return "NoneType", ""
    if isinstance(x, list):
        return f"{type(x[0]).__name__}[]", f"[value={x}]"
    text = f'"{x}"' if isinstance(x, str) else int(x) if isinstance(x, bool) else x
    return type(x).__name__, f"[value={text}]"


@TORCHSCRIPT.row(ops.define_size)
def _define_size(out: _Writer, node: Node, count: Value) -> None:
    out.name_size(node.attrs["symbol"], out.assign("int", "aten::Int", [out.use(count)]))


TORCHSCRIPT.row(ops.branch)(_Writer.branch)
TORCHSCRIPT.row(ops.scan, when=lambda node: is_counting(node) and node.attrs["length"] != 0)(_Writer.loop)
TORCHSCRIPT.row(ops.while_loop)(_Writer.loop)
TORCHSCRIPT.row(group)(_Writer.fusion_group)
