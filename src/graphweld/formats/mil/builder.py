"""Collects the statements of a MIL function while a graph is being emitted."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from graphweld.errors import UnsupportedError
from graphweld.formats.mil.dtypes import element_named
from graphweld.formats.mil.syntax import Block, Declaration, Literal, Statement, Type, Variable
from graphweld.formats.writing import Dialect, Names
from graphweld.ir import Array, Dim, DType, Expr, Node, Region, TensorType, Value, dims
from graphweld.ir.types import I32, I64, extremes

Operand = Variable | Literal

MOST_AXES = 5  # of a tensor in Core ML
SIZE = TensorType((1,), I32)  # concat joins sizes into a shape, and takes no scalars
_SIZE_FUNCTIONS = {"//": "floor_div", "min": "minimum", "max": "maximum"}


def held_as(dtype: DType) -> DType:
    """Core ML computes with no integer wider than 32 bits."""
    return I32 if dtype == I64 else dtype


def type_of(type: TensorType, name: str = "a value") -> Type:
    if type.rank > MOST_AXES:
        remedy = "Merge some of its axes in the model, or choose another dialect."
        raise UnsupportedError(f"MIL has no tensor of more than {MOST_AXES} axes, but {name} is {type}", remedy=remedy)
    return Type(element_named(held_as(type.dtype)), tuple(n if isinstance(n, int) else None for n in type.shape))


def narrowed(array: Array) -> Array:
    """`array` in the type that holds it. The ends of int64 stand for "no limit", as those of int32 then do."""
    if array.dtype != I64:
        return array
    clipped = np.clip(array, *extremes(I32))
    if (lost := array[(clipped != array) & ~np.isin(array, extremes(I64))]).size:
        remedy = "Choose another dialect."
        raise UnsupportedError(f"MIL computes with 32-bit integers, which cannot hold {lost.flat[0]}", remedy=remedy)
    return np.asarray(clipped, I32)


def literal(value: Any) -> Literal:
    """A string, an array, or Python's integers or flags."""
    if isinstance(value, str):
        return Literal(Type("string"), value)
    array = narrowed(np.asarray(value))
    return Literal(type_of(TensorType(array.shape, array.dtype)), array)


class FunctionBuilder:
    """What a row of the table writes to. `store` says how a constant node is written."""

    def __init__(self, dialect: Dialect, names: Names, store: Callable[[Node], Operand]) -> None:
        self.names, self.store, self._dialect = names, store, dialect
        self.outermost = self._statements = list[Statement]()
        self.wanted: dict[Value, str] = {}  # the names that the graph's outputs must have
        self.sizes: ChainMap[Dim, Operand] = ChainMap()  # those computed so far; a map for each open block
        self.counts: dict[Dim, Operand] = {}  # the scalar that each symbol of a node stands for
        self._axes: dict[str, tuple[Operand, TensorType, int]] = {}  # where each symbol can be read off an input

    def run(self, region: Region, arguments: Sequence[Operand]) -> list[Operand]:
        operands = dict(zip(region.params, arguments, strict=True))
        for node in region.nodes:
            try:
                found = self._dialect.emit(self, node, [operands[value] for value in node.inputs])
            except UnsupportedError as error:
                error.where = error.where or node.origin
                raise
            operands.update(zip(node.outputs, found if isinstance(found, list) else [found], strict=True))
        return [operands[value] for value in region.results]

    def emit(self, operation: str, results: list[Declaration], blocks: Sequence[Block] = (), /, **given: Any) -> None:
        """Arguments that are None are left out, and a plain tuple holds several operands."""
        arguments = {key: _argument(given[key]) for key in sorted(given) if given[key] is not None}
        self._statements.append(Statement(results, operation, arguments, list(blocks)))

    def step(self, operation: str, result: Value | TensorType, /, **arguments: Any) -> Variable:
        """A statement on the way to a node's results, or one that gives one of them."""
        declared = self._declaration(result, operation)
        self.emit(operation, [declared], **arguments)
        return Variable(declared.name)

    def define(self, node: Node, operation: str, /, **arguments: Any) -> Variable:
        """The statement that gives a node's result."""
        (result,) = self.declare(node, [node.output])
        self.emit(operation, [result], **arguments)
        return Variable(result.name)

    def declare(self, node: Node, results: Sequence[Value | TensorType]) -> list[Declaration]:
        """Names for a statement's results, of which some may not be the node's."""
        declared: list[Declaration] = []
        for at, result in enumerate(results):
            stem = f"{declared[0].name}_{at}" if at else node.origin.name or node.op.name
            declared.append(self._declaration(result, stem))
        return declared

    def _declaration(self, result: Value | TensorType, stem: str) -> Declaration:
        name = self.wanted.get(result) if isinstance(result, Value) else None
        return Declaration(type_of(TensorType(result.shape, result.dtype)), name or self.names.take(stem))

    def block(self, types: Sequence[TensorType], body: Callable[..., Sequence[tuple[Operand, TensorType]]]) -> Block:
        """The block of what `body` writes, given parameters of these types. It returns results with their types."""
        parameters = [Declaration(type_of(type), self.names.fresh("carried")) for type in types]
        outer, self._statements, self.sizes = self._statements, [], self.sizes.new_child()
        found = body(*(Variable(name) for _, name in parameters))
        own = {name for statement in self._statements for _, name in statement.results}
        results: list[Any] = []
        for operand, type in found:
            is_own = isinstance(operand, Variable) and operand.name in own and operand not in results
            results.append(operand if is_own else self.step("identity", type, x=operand))
        block = Block(parameters, self._statements, results)
        self._statements, self.sizes = outer, self.sizes.parents
        return block

    def note_sizes(self, x: Operand, type: TensorType) -> None:
        for axis, size in enumerate(type.shape):
            if isinstance(size, Expr) and len(size.symbols) == 1:
                (name,) = size.symbols
                if name not in self._axes and isinstance(dims.coefficient(size, name), int):
                    self._axes[name] = x, type, axis

    def vector(self, sizes: Sequence[Dim]) -> Operand:
        """Sizes as an int32 tensor."""
        if all(isinstance(size, int) for size in sizes):
            return literal(np.array(sizes, I64))
        parts = tuple(map(self.size, sizes))
        if len(parts) == 1:
            return parts[0]
        return self.step("concat", TensorType([len(parts)], I32), values=parts, axis=0, interleave=False)

    def scalar(self, size: Dim) -> Operand:
        if isinstance(size, int):
            return literal(size)
        return self.step("squeeze", TensorType((), I32), x=self.size(size), axes=[0])

    def size(self, size: Dim) -> Operand:
        """A size as a tensor of one element."""
        if isinstance(size, int):
            return literal([size])
        if size not in self.sizes:
            self.sizes[size] = self._compute(size)
        return self.sizes[size]

    def _compute(self, size: Expr) -> Operand:
        if size in self.counts:
            return self.step("expand_dims", SIZE, x=self.counts[size], axes=[0])
        match sorted(size.terms.items(), key=lambda term: self._order(dims.from_terms({term[0]: 1}))):
            case [((dims.Symbol(name=name),), 1)]:
                return self._measure(name)
            case [((dims.Call(function="//", a=Expr() as a, b=int(b)),), 1)] if (
                len(a.terms) == 1 < max(a.terms.values())
            ):
                # Dividing first keeps a size times a fraction inside 32 bits.
                ((atoms, factor),) = a.terms.items()
                count, top, bottom = map(self.size, (dims.from_terms({atoms: 1}), factor, b))
                whole, rest = (
                    self._combine("mul", self._combine(by, count, bottom), top) for by in ("floor_div", "mod")
                )
                return self._combine("add", whole, self._combine("floor_div", rest, bottom))
            case [((dims.Call() as call,), 1)]:
                pair = [call.a, call.b] if call.function == "//" else sorted((call.a, call.b), key=self._order)
                return self._combine(_SIZE_FUNCTIONS[call.function], *map(self.size, pair))
            case [(atoms, factor)]:
                factors: list[Dim] = sorted((Expr({(atom,): 1}) for atom in atoms), key=self._order)
                factors += [factor] * (factor != 1)
                return reduce(partial(self._combine, "mul"), map(self.size, factors))
            case terms:
                return reduce(partial(self._combine, "add"), (self.size(dims.from_terms(dict([t]))) for t in terms))

    def _order(self, size: Dim) -> list[Any]:
        """A key to sort sizes by. Symbols count by their places, since a reader gives them other names."""
        places = [*self._axes, *(name for count in self.counts for name in dims.symbols(count))]

        def place(atom: Any) -> list[Any]:
            if isinstance(atom, dims.Call):
                keys = [self._order(atom.a), self._order(atom.b)]
                return [len(places) + 1, atom.function, keys if atom.function == "//" else sorted(keys)]
            return [places.index(atom.name) if atom.name in places else len(places)]

        terms = size.terms if isinstance(size, Expr) else {(): size}
        return sorted((sorted(map(place, atoms)), factor) for atoms, factor in terms.items())

    def _measure(self, name: str) -> Operand:
        if name not in self._axes:
            problem = f"MIL cannot work out the size {name} from the shapes of the inputs"
            raise UnsupportedError(problem, remedy="Fix it with shapes= or --shape.")
        x, type, axis = self._axes[name]
        shape = self.step("shape", TensorType([type.rank], I32), x=x)
        found: Operand = self.step("slice_by_size", SIZE, x=shape, begin=[axis], size=[1])
        if offset := dims.substitute(type.shape[axis], {name: 0}):
            found = self._combine("sub", found, self.size(offset))
        factor: Any = dims.coefficient(type.shape[axis], name)
        return found if factor == 1 else self._combine("floor_div", found, self.size(factor))

    def _combine(self, operation: str, x: Operand, y: Operand) -> Operand:
        return self.step(operation, SIZE, x=x, y=y)


def _argument(given: Any) -> Any:
    if isinstance(given, Variable | Literal):
        return given
    return [_argument(item) for item in given] if isinstance(given, tuple) else literal(given)
