"""Building regions. Operations add their nodes to the innermost open `Builder`.

with Builder() as b:
    x = b.parameter(TensorType((2, 3)))
    region = b.finish([ops.tanh(x) + 1])
"""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar, Token
from typing import Any, Self

import numpy as np

from graphweld.errors import Error, GraphError, Origin
from graphweld.ir.dims import Dim, Expr, proves, symbol
from graphweld.ir.nodes import Node, Op, Region, Value
from graphweld.ir.types import Array, TensorType, as_dtype

_current: ContextVar[Builder] = ContextVar("builder")


class Builder:
    """Collects nodes. One with a `parent` may use the parent's values, which become its last parameters."""

    def __init__(self, parent: Builder | None = None) -> None:
        self.parent = parent
        self.root: Builder = parent.root if parent else self
        self.origin: Origin = parent.origin if parent else Origin()
        self.params: list[Value] = []
        self.nodes: list[Node] = []
        self.captured: dict[Value, Value] = {}  # outer value -> the parameter that stands for it
        self._tokens: list[Token[Builder]] = []  # an open builder may be entered again from one inside it
        self._own: set[Value] = set()
        self._required: set[Dim] = set()
        self._symbols: set[str] = parent._symbols if parent else set()

    def __enter__(self) -> Self:
        self._tokens.append(_current.set(self))
        return self

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._tokens.pop())

    def at(self, origin: Origin) -> _At:
        """Attributes the nodes built inside, and any error that names no place, to `origin`."""
        return _At(self, origin)

    def parameter(self, type: TensorType) -> Value:
        value = Value(type)
        self.params.append(value)
        self._own.add(value)
        self._note_symbols(type)
        return value

    def emit(self, op: Op, inputs: Sequence[Value], /, **attrs: Any) -> tuple[Value, ...]:
        """Adds one node exactly as given, and returns its results."""
        types = [value.type for value in inputs]
        inferred = op.infer(*types, **attrs)
        results = [inferred] if isinstance(inferred, TensorType) else inferred
        for condition in op.conditions(*types, **attrs):
            if not proves(condition):
                self.require(condition, f"{op} does not fit {' and '.join(map(str, types))}")
        for result in results:
            self._note_symbols(result)
        if isinstance(attrs.get("symbol"), Expr):
            self._symbols |= attrs["symbol"].symbols
        node = Node(
            op, inputs if self._own.issuperset(inputs) else [*map(self.local, inputs)], attrs, results, self.origin
        )
        self.nodes.append(node)
        self._own.update(node.outputs)
        return node.outputs

    def require(self, condition: Dim, problem: str) -> None:
        """Insists that `condition >= 0`: now if that can be decided, and otherwise on every run."""
        if condition in self._required or proves(condition):
            return
        if proves(-condition - 1):
            raise GraphError(problem)
        self._required.add(condition)
        self.emit(require, [], condition=condition, problem=problem)

    def knows(self, condition: Dim) -> bool:
        """Whether `condition >= 0` is provable, or follows at once from a requirement made here or further out."""
        builder: Builder | None = self
        while builder is not None and isinstance(condition, Expr):
            if condition in builder._required or condition - 1 in builder._required:
                return True
            builder = builder.parent
        return proves(condition)

    def new_symbol(self, stem: str, low: int | None = 0, high: Dim | None = None) -> Expr:
        """A symbol whose name this graph has not used."""
        name = next(name for n in range(len(self._symbols) + 1) if (name := f"{stem}{n}") not in self._symbols)
        self._symbols.add(name)
        return symbol(name, low, high)

    def reserve_symbols(self, region: Region) -> None:
        """Keeps `new_symbol` clear of the names in a region that is about to be copied."""
        for node in region.walk():
            if isinstance(node.attrs.get("symbol"), Expr):
                self._symbols |= node.attrs["symbol"].symbols

    def local(self, value: Value) -> Value:
        """`value` as this region sees it."""
        if value in self._own:
            return value
        if self.parent is None:
            raise GraphError(f"{value} is used outside the region that defines it")
        if value not in self.captured:
            self.captured[value] = Value(value.type)
            self._own.add(self.captured[value])
        return self.captured[value]

    def finish(self, results: Sequence[Value]) -> Region:
        own = tuple(self.local(value) for value in results)
        return Region((*self.params, *self.captured.values()), tuple(self.nodes), own)

    def _note_symbols(self, type: TensorType) -> None:
        for size in () if type.is_static else type.shape:
            if isinstance(size, Expr):
                self._symbols |= size.symbols


class _At:
    """A class, since a generator's context costs as much as building a node."""

    __slots__ = ("_builder", "_origin", "_outer")

    def __init__(self, builder: Builder, origin: Origin) -> None:
        self._builder, self._origin = builder, origin

    def __enter__(self) -> None:
        self._outer, self._builder.origin = self._builder.origin, self._origin

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._builder.origin = self._outer
        if isinstance(error, Error):
            error.where = error.where or self._origin


def current() -> Builder:
    """The builder that operations are adding to."""
    return _current.get()


def holds(condition: Dim) -> bool:
    """Whether `condition >= 0` in every run that gets this far. False means "not known"."""
    builder = _current.get(None)
    return builder.knows(condition) if builder else proves(condition)


class Constant(Op):
    """A known tensor. One with a name is a weight, and lives in the outermost region."""

    def __call__(self, value: Any, dtype: Any = None, *, name: str | None = None) -> Value:
        if dtype is None:
            array = np.asarray(value)
        else:
            with np.errstate(over="ignore"):
                array = np.asarray(value, as_dtype(dtype))
        return (current() if name is None else current().root).emit(self, [], value=array, name=name)[0]

    def infer(self, *, value: Array, name: str | None) -> TensorType:
        return TensorType(value.shape, value.dtype)

    def evaluate(self, *, value: Array, name: str | None) -> Array:
        return value


class Missing(Op):
    """A constant that the source names but does not contain."""

    is_repeatable = False

    def __call__(self, name: str, type: TensorType) -> Value:
        root = current().root
        with root.at(current().origin):
            return root.emit(self, [], name=name, type=type)[0]

    def infer(self, *, name: str, type: TensorType) -> TensorType:
        return type


class Require(Op):
    """Fails the run unless an expression of sizes is at least 0."""

    has_effect = True

    def __call__(self, condition: Dim, problem: str) -> None:
        current().require(condition, problem)

    def infer(self, *, condition: Dim, problem: str) -> Sequence[TensorType]:
        return ()


constant = Constant("constant")
missing = Missing("missing")
require = Require("require")
