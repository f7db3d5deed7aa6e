"""Walking a legalized graph for a dialect whose values and sizes are named, and whose blocks see what is outside."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from graphweld import ops
from graphweld.errors import UnsupportedError
from graphweld.formats.writing.dialect import Dialect
from graphweld.formats.writing.naming import Names
from graphweld.ir import Array, Dim, Expr, Graph, Node, Region, Value, dims


class Emitter(ABC):
    """Anonymous constants and sizes are written where they are first needed, and only once for each scope.

    A row's rule gets the node's inputs as they are, and asks `use` for their names.
    """

    def __init__(self, graph: Graph, dialect: Dialect, names: Names) -> None:
        self.graph, self.dialect, self.names = graph, dialect, names
        self.bound: dict[Value, str | Value] = {}  # a value's name, or the outer value that it stands for
        self.wanted: dict[Value, str] = {}  # the names that the graph's outputs are to have
        self.symbols: dict[str, Callable[[], str]] = {}
        self.written: ChainMap[Hashable, str] = ChainMap()

    @abstractmethod
    def literal(self, array: Array) -> str: ...

    @abstractmethod
    def number(self, size: int) -> str: ...

    @abstractmethod
    def extent(self, tensor: str, axis: int) -> str: ...

    @abstractmethod
    def calculate(self, function: str, a: Dim, b: Dim) -> str:
        """Of two sizes, the "+", "*", "//", "min" or "max"."""

    def emit(self, node: Node) -> None:
        self.dialect.emit(self, node, node.inputs)

    def run(self, region: Region, arguments: Iterable[str | Value]) -> Sequence[Value]:
        self.bound.update(zip(region.params, arguments))
        for node in region.nodes:
            if node.op not in (ops.constant, ops.missing):
                self.emit(node)
        return region.results

    def define(self, value: Value) -> str:
        """Names a value that is about to be written."""
        self.bound[value] = name = self.wanted.get(value) or self.names.fresh()
        return name

    def use(self, value: Value) -> str:
        while isinstance(found := self.bound.get(value), Value):
            value = found
        if found is not None:
            return found
        assert value.node is not None
        return self.constant(value.node.attrs["value"])

    def constant(self, array: Array) -> str:
        return self.once((array.dtype, array.shape, array.tobytes()), lambda: self.literal(array))

    def once(self, key: Hashable, write: Callable[[], str]) -> str:
        if key not in self.written:
            self.written[key] = write()
        return self.written[key]

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.written = self.written.new_child()
        yield
        self.written = self.written.parents

    def claim_outputs(self, outputs: Iterable[tuple[str, Value]]) -> None:
        """Gives each output's name to the node that makes it, unless another output was there first."""
        for name, value in outputs:
            if value.node is not None and value.node.op not in (ops.constant, ops.missing):
                self.wanted.setdefault(value, name)

    def learn_sizes(self, inputs: Sequence[tuple[str, Value]]) -> None:
        """Finds each symbol in a dimension of an input, where it is the only one that is still unknown."""
        places = [(name, axis, size) for name, x in inputs for axis, size in enumerate(x.shape) if dims.symbols(size)]
        for name, axis, size in sorted(places, key=lambda place: len(str(place[2]))):
            if len(unknown := dims.symbols(size) - self.symbols.keys()) == 1:
                (symbol,) = unknown
                if (slope := dims.coefficient(size, symbol)) is not None and dims.proves(slope - 1):
                    self.symbols[symbol] = partial(self._solve, name, axis, slope, dims.substitute(size, {symbol: 0}))

    def _solve(self, tensor: str, axis: int, slope: Dim, rest: Dim) -> str:
        """The `x` of a dimension that is `slope * x + rest`."""
        if (slope, rest) == (1, 0):
            return self.extent(tensor, axis)
        self.symbols[whole := f"{tensor}[{axis}]"] = partial(self.extent, tensor, axis)
        return self.size((dims.symbol(whole) - rest) // slope)

    def name_size(self, symbol: Expr, name: str) -> None:
        (text,) = symbol.symbols
        self.symbols[text] = lambda: name

    def size(self, size: Dim) -> str:
        return self.number(size) if isinstance(size, int) else self.once(size, lambda: self._expression(size))

    def _expression(self, size: Expr) -> str:
        terms = sorted(size.terms.items(), key=lambda term: (not term[0], sorted(map(self._place, term[0]))))
        *others, (atoms, factor) = terms
        if others:
            return self.calculate("+", dims.from_terms(dict(others)), dims.from_terms({atoms: factor}))
        if factor != 1:
            return self.calculate("*", dims.from_terms({atoms: 1}), factor)
        if len(atoms) > 1:
            at = atoms.index(max(atoms, key=self._place))
            rest = atoms[:at] + atoms[at + 1 :]
            return self.calculate("*", dims.from_terms({rest: 1}), dims.from_terms({(atoms[at],): 1}))
        (atom,) = atoms
        if isinstance(atom, dims.Call):
            return self.calculate(atom.function, atom.a, atom.b)
        assert isinstance(atom, dims.Symbol)
        if atom.name not in self.symbols:
            remedy = "Fix it with shapes= or --shape."
            raise UnsupportedError(f"the size {atom.name} cannot be told from the inputs' shapes", remedy=remedy)
        return self.symbols[atom.name]()

    def _place(self, atom: dims.Atom) -> tuple[list[int], dims.Atom]:
        """Orders factors by where their symbols are found. Their names would not do, as some dialects keep none."""
        return [at for at, name in enumerate(self.symbols) if name in atom.symbols], atom


def symbols_used(region: Region) -> frozenset[str]:
    """The symbols that nodes compute with, which their types alone do not show."""
    return _symbols(tuple(attr for node in region.walk() for key, attr in node.attrs.items() if key != "symbol"))


def _symbols(attr: Any) -> frozenset[str]:
    if isinstance(attr, tuple):
        return frozenset().union(*map(_symbols, attr))
    return attr.symbols if isinstance(attr, Expr) else frozenset()
