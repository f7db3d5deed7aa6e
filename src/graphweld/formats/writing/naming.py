"""Identifiers for a written model. A name from a source is never trusted to be one."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable

from graphweld import ops
from graphweld.ir import Graph, Node


def identifier(name: str) -> str:
    """`name` in ASCII letters, digits and underscores, starting with no digit."""
    plain = re.sub(r"[^A-Za-z0-9_]", "_", name)
    return plain if re.match(r"[A-Za-z_]", plain) else f"_{plain}"


class Names:
    """Hands out each identifier once. `safe` turns any text into one that the dialect allows."""

    def __init__(self, safe: Callable[[str], str] = identifier, reserved: Collection[str] = ()) -> None:
        self._safe = safe
        self._taken = set(reserved)
        self._counts: Counter[str] = Counter()

    def keep(self, names: Iterable[str]) -> dict[str, str]:
        """An identifier for each distinct name. Those that are already allowed stay as they are."""
        wanted = list(dict.fromkeys(names))
        kept = {name for name in wanted if self._safe(name) == name and name not in self._taken}
        self._taken |= kept
        return {name: name if name in kept else self.take(name) for name in wanted}

    def interface(self, graph: Graph, weights: Iterable[str] | None = None) -> tuple[dict[str, str], dict[str, str]]:
        """The identifiers of the inputs and weights, and those of the outputs, which never share one with them."""
        if weights is None:
            weights = (name for node in graph.body.walk() if (name := weight_name(node)) is not None)
        given = [*graph.input_names, *weights]
        kept = self.keep([*given, *graph.output_names])
        sources = {name: kept[name] for name in given}
        return sources, {name: self.take(name) if name in sources else kept[name] for name in graph.output_names}

    def take(self, name: str) -> str:
        """An unused identifier as near to `name` as can be."""
        safe = self._safe(name)
        if safe in self._taken:
            return self.fresh(self._safe(f"{safe}_"))
        self._taken.add(safe)
        return safe

    def fresh(self, stem: str = "v") -> str:
        """The stem, which must be safe, with the next free number."""
        while (name := f"{stem}{self._counts[stem]}") in self._taken:
            self._counts[stem] += 1
        self._taken.add(name)
        return name


def weight_name(node: Node) -> str | None:
    """The name of a weight or of a missing constant. Any other node has none."""
    return node.attrs["name"] if node.op in (ops.constant, ops.missing) else None
