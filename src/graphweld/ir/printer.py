"""A graph as text, for people to read."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from graphweld.ir.nodes import Node, Region, Value

_SHOWN_ELEMENTS = 8


class Printer:
    """Gives each value a name, the source's where it has one, and prints nodes with those names."""

    def __init__(self) -> None:
        self._names: dict[Value, str] = {}
        self._taken: dict[str, int] = {}

    def name(self, value: Value, hint: str | None = None) -> str:
        if value not in self._names:
            node = value.node
            stem = hint or (node and (node.attrs.get("name") or node.origin.name or node.op.name)) or "arg"
            stem = stem if re.fullmatch(r"[\w./:]+", stem) else repr(stem)
            self._taken[stem] = self._taken.get(stem, -1) + 1
            self._names[value] = f"%{stem}" + (f"'{self._taken[stem]}" if self._taken[stem] else "")
        return self._names[value]

    def declare(self, value: Value, hint: str | None = None) -> str:
        return f"{self.name(value, hint)}: {value.type}"

    def node(self, node: Node) -> Iterator[str]:
        operands = [self.name(value) for value in node.inputs]
        operands += [
            f"{key}={_attribute(attr)}"
            for key, attr in node.attrs.items()
            if attr is not None and key not in ("name", "type") and not isinstance(attr, Region)
        ]
        results = ", ".join(self.declare(value) for value in node.outputs)
        comment = f"  # line {node.origin.line}" if node.origin.line is not None else ""
        yield f"{results}{' = ' if results else ''}{node.op}({', '.join(operands)}){comment}"
        for key, region in node.regions.items():
            yield f"  {key}({', '.join(self.declare(param) for param in region.params)}):"
            yield from (f"    {line}" for inner in region.nodes for line in self.node(inner))
            yield f"    yield {', '.join(self.name(value) for value in region.results)}"


def _attribute(attr: Any) -> str:
    if isinstance(attr, np.ndarray):
        return "..." if attr.size > _SHOWN_ELEMENTS else " ".join(str(attr).split())
    return repr(attr) if isinstance(attr, str) else str(attr)


def format_graph(body: Region, input_names: Sequence[str], result_names: Sequence[str]) -> str:
    printer = Printer()
    lines = [f"graph({', '.join(printer.declare(param, name) for param, name in zip(body.params, input_names))}):"]
    lines += [f"  {line}" for node in body.nodes for line in printer.node(node)]
    lines.append("  return " + ", ".join(f"{n!r}: {printer.name(v)}" for n, v in zip(result_names, body.results)))
    return "\n".join(lines)
