"""The NumPy interpreter: the definition of what a graph computes."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from graphweld import ops
from graphweld.errors import Error, InputError, RunError, size_error
from graphweld.ir import Array, DType, Graph, Node, Region, Value, dims
from graphweld.ir.arguments import match_arguments
from graphweld.ir.nodes import with_sizes
from graphweld.ir.types import BF16, F32, F64, FLOATS, NARROW_FLOATS, U32
from graphweld.ir.variants import Variants

PRECISIONS = ("default", "strict", "bfloat16", "tf32", "float64")

# How these precisions round a product's operands. TF32 is a float32 without its last 13 bits.
COARSE: dict[str, Callable[[Array], Array]] = {
    "bfloat16": lambda x: x.astype(BF16).astype(F32),
    "tf32": lambda x: (x.view(U32) & 0xFFFFE000).view(F32),
}

Observer = Callable[[Value, Array], None]


def interpret(
    graph: Graph, *arguments: Any, precision: str = "default", state: dict[str, Array] | None = None
) -> tuple[Array, ...]:
    """Runs a graph in NumPy. Arguments come in order or as one mapping, as for a compiled model.

    "default" does 16-bit arithmetic in float32, and rounds at explicit casts and outputs. "strict" rounds after every
    operation. "float64" does all floating-point arithmetic in float64, never rounds, and returns float64. Only
    what finds sizes and indices from other sizes keeps its own precision. "bfloat16" and "tf32" are as "default", but
    round both operands of every product, which is the most that compiled code may do.

    A graph never changes, so this is a model's first call. To go on from call to call, pass one dict as `state`.
    """
    if precision not in PRECISIONS:
        raise InputError(f"there is no precision {precision!r}", remedy=f"Choose one of {', '.join(PRECISIONS)}.")
    graph.require_complete()

    def function(graph: Graph) -> Callable[..., tuple[Array, ...]]:
        return functools.partial(_interpret, graph, precision, state)

    usual = function(graph)
    return Variants(graph, function).call(usual, *arguments) if graph.reread else usual(*arguments)


def _interpret(graph: Graph, precision: str, state: dict[str, Array] | None, *arguments: Any) -> tuple[Array, ...]:
    arrays, sizes = match_arguments(graph.inputs, graph.written, arguments)
    given, carried = dict(zip(graph.inputs, arrays)), {} if state is None else state
    types = {name: type for name, type in graph.parameters.items() if name in graph.state}
    given |= zip(types, match_arguments(types, (), [{**graph.state, **carried}])[0])
    native = [given[name].astype(type.dtype, copy=False) for name, type in graph.parameters.items()]
    results = Interpreter(precision, sizes).run(graph.body, native)
    with np.errstate(all="ignore"), _within_memory():
        owned = [
            np.array(array, F64 if precision == "float64" and value.dtype in FLOATS else value.dtype, order="C")
            for array, value in zip(results, graph.body.results)
        ]
        count = len(graph.output_names)
        for name, array in zip(graph.written, owned[count:]):
            if name in types:
                carried[name] = array.astype(types[name].dtype)
            else:
                given[name][...] = array
    return tuple(owned[:count])


class Interpreter:
    """Runs regions and nodes on arrays, which may be wider than their values' types. `observe` sees every result."""

    def __init__(self, precision: str, sizes: dict[str, int] | None = None, observe: Observer | None = None) -> None:
        self.precision = precision
        self.sizes = {} if sizes is None else sizes
        self.observe = observe
        self._counting: set[Node] = set()

    def run(self, region: Region, arguments: Sequence[Array]) -> list[Array]:
        known = dict(zip(region.params, arguments, strict=True))
        pending = region.use_counts()
        if self.precision == "float64":
            self._counting |= _index_arithmetic(region)
        for node in region.nodes:
            results = self.run_node(node, [known[value] for value in node.inputs])
            for value, array in zip(node.outputs, results, strict=True):
                if self.observe:
                    self.observe(value, array)
                if pending[value]:
                    known[value] = array
            for value in node.inputs:
                pending[value] -= 1
                if not pending[value]:
                    del known[value]
        return [known[value] for value in region.results]

    def run_node(self, node: Node, operands: Sequence[Array]) -> list[Array]:
        if node in self._counting:
            return Interpreter("default", self.sizes).run_node(node, operands)
        try:
            with np.errstate(all="ignore"), _within_memory():
                results = self._evaluate(node, operands)
                return [self._settle(np.asarray(array), value.dtype) for array, value in zip(results, node.outputs)]
        except Error as error:
            error.where = error.where if error.where and any(error.where) else node.origin
            raise

    def _working_type(self, dtype: DType) -> DType:
        if self.precision == "float64" and dtype in FLOATS:
            return F64
        return F32 if dtype in NARROW_FLOATS else dtype

    def _settle(self, array: Array, dtype: DType) -> Array:
        if array.dtype == dtype or self.precision == "strict":
            return array.astype(dtype, copy=False)
        return array.astype(self._working_type(dtype), copy=False)

    def _evaluate(self, node: Node, operands: Sequence[Array]) -> Sequence[Any]:
        op = node.op
        attrs = {key: attr if key == "symbol" else with_sizes(attr, self.sizes) for key, attr in node.attrs.items()}
        if op in _CONTROL:
            return getattr(self, f"_{op.name}")(*operands, **attrs)
        if isinstance(op, ops.Recurrent):
            steps = op.decomposition(*(value.type for value in node.inputs), **node.attrs)
            return Interpreter(self.precision, self.sizes).run(steps, operands)
        if isinstance(op, ops.Composite):
            # One operation, so even "strict" rounds only its results.
            inner = Interpreter("default" if self.precision == "strict" else self.precision, self.sizes)
            return inner.run(op.working_decomposition(*(value.type for value in node.inputs), **node.attrs), operands)
        if op is ops.bitcast:
            operands = [operands[0].astype(node.inputs[0].dtype)]
        elif op not in _MOVES:
            operands = [array.astype(self._working_type(array.dtype), copy=False) for array in operands]
        if self.precision in COARSE and op in (ops.matmul, ops.conv):
            operands = [COARSE[self.precision](array) if array.dtype == F32 else array for array in operands]
        if op is ops.size_value or (op is ops.cast and self.precision == "float64"):
            attrs["dtype"] = self._working_type(attrs["dtype"])
        results = op.evaluate(*operands, **attrs)
        return results if isinstance(results, tuple) else (results,)

    def _require(self, *, condition: int, problem: str) -> Sequence[Array]:
        if condition < 0:
            raise size_error(problem, self.sizes)
        return ()

    def _check(self, ok: Array, *, problem: str) -> Sequence[Array]:
        if not ok.all():
            raise RunError(problem, remedy=CHECK_REMEDY)
        return ()

    def _define_size(self, count: Array, *, symbol: dims.Expr, bound: int | None) -> Sequence[Array]:
        if count < 0 or (bound is not None and count > bound):
            raise RunError(f"{SIZE_PROBLEM}: {count}", remedy=CHECK_REMEDY)
        self.sizes[str(symbol)] = int(count)
        return ()

    def _branch(self, flag: Array, *shared: Array, then: Region, otherwise: Region) -> Sequence[Array]:
        return self.run(then if flag else otherwise, shared)

    def _scan(
        self, *operands: Array, body: Region, length: int, carried: int, scanned: int, reverse: bool
    ) -> Sequence[Array]:
        state, sequences = list(operands[:carried]), operands[carried : carried + scanned]
        rows = []
        for step in range(length)[:: -1 if reverse else 1]:
            current = [sequence[step, ...] for sequence in sequences]
            results = self.run(body, [np.asarray(step), *state, *current, *operands[carried + scanned :]])
            state = results[:carried]
            rows.append(results[carried:])
        return [*state, *self._stack(rows[:: -1 if reverse else 1], body.results[carried:])]

    def _while_loop(
        self, flag: Array, *operands: Array, body: Region, carried: int, limit: int | None, symbol: dims.Expr
    ) -> Sequence[Array]:
        state = list(operands[:carried])
        rows: list[list[Array]] = []
        while flag and (limit is None or len(rows) < limit):
            flag, *results = self.run(body, [np.asarray(len(rows)), *state, *operands[carried:]])
            state = results[:carried]
            rows.append(results[carried:])
        self.sizes[str(symbol)] = len(rows)
        return [*state, *self._stack(rows, body.results[1 + carried :])]

    def _stack(self, rows: Sequence[Sequence[Array]], values: Sequence[Value]) -> list[Array]:
        if not rows:
            return [np.empty((0, *with_sizes(value.shape, self.sizes)), value.dtype) for value in values]
        return [np.stack(column) for column in zip(*rows)]


@contextmanager
def _within_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, OverflowError, ValueError) as error:
        if isinstance(error, ValueError) and not _TOO_LARGE.search(str(error)):
            raise
        raise RunError("out of memory, or a size overflows 64 bits", remedy="Use smaller inputs.") from None


def _index_arithmetic(region: Region) -> set[Node]:
    """The nodes that turn sizes and plain numbers into integers, such as the pixels that a resize picks.

    Their rounding is part of the program: more precision would give other shapes and other neighbours.
    """
    plain: set[Node | None] = set()
    for node in region.nodes:
        if node.is_repeatable and not node.attrs.get("name") and all(x.node in plain for x in node.inputs):
            plain.add(node)
    found: set[Node] = set()
    wanted: set[Value] = set()
    for node in reversed(region.nodes):
        if node in plain and any(x in wanted or x.dtype not in FLOATS for x in node.outputs):
            found.add(node)
            wanted.update(node.inputs)
    return found


_TOO_LARGE = re.compile("too big|too large|Maximum allowed|array of size 0")  # as NumPy refuses vast shapes
_CONTROL = (ops.require, ops.check, ops.define_size, ops.branch, ops.scan, ops.while_loop)
# Widening the operands of these first would only cost memory.
_MOVES = (ops.reshape, ops.transpose, ops.broadcast, ops.slice, ops.gather, ops.concat)

SIZE_PROBLEM = "a size computed from the data is out of range"
CHECK_REMEDY = "Check the inputs that reach this operation."
