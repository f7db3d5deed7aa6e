"""What is known about a value at compile time, and the constant evaluator that readers, writers and passes share."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from graphweld import ops, rearranging
from graphweld.interpreter import Interpreter
from graphweld.ir import Array, Dim, Expr, Node, Op, Value, dims
from graphweld.ir.builder import holds
from graphweld.ir.types import BOOL, F32, FLOATS, INTEGERS, NARROW_FLOATS, extremes

# A constant with more elements than this is a weight: it is not read without need, and stays as narrow as it is.
_LARGE = 4096

_VIEWS = (ops.reshape, ops.transpose, ops.broadcast, ops.slice)
_MOVES = (*_VIEWS, ops.concat)  # NumPy evaluates these on arrays of any type, size expressions included


def evaluate(value: Value, resolve: Callable[[Value], Value | Array | None] = lambda value: value) -> Array | None:
    """The elements of `value`, or None if they depend on data. An array of objects holds expressions of sizes.

    `resolve` sees each value on the way. It may give its elements, another value to take for it, or None to give up.
    """
    arrays: dict[Value, Array] = {}
    pending = [value]
    while pending:
        source = resolve(pending[-1])
        if isinstance(source, Value):
            if (node := source.node) is None or node.regions:
                return None
            if waiting := [operand for operand in node.inputs if operand not in arrays]:
                pending.append(waiting[0])
                continue
            arrays.update(zip(node.outputs, fold(node, [arrays[operand] for operand in node.inputs]) or ()))
            source = arrays.get(source)
        if source is None:
            return None
        arrays[pending.pop()] = source
    return arrays[value]


def fold(node: Node, operands: Sequence[Array], precision: str = "strict") -> list[Array] | None:
    """The node's results for these operands, or None if only a run can tell. Raises the error that a run would."""
    if node.op is ops.constant:
        return [np.asarray(node.attrs["value"])]
    if node.op is ops.size_value and node.output.dtype in INTEGERS and isinstance(node.attrs["size"], Expr):
        return [np.array(node.attrs["size"], object)]
    if not is_foldable(node):
        return None
    if any(array.dtype == object for array in operands):
        if (result := _on_sizes(node, operands)) is None:
            return None
        result = np.asarray(result, object)
        return [result if any(isinstance(size, Expr) for size in result.flat) else result.astype(node.output.dtype)]
    if operands and is_large(operands[0]) and (weight := _rearranged(node, operands)) is not None:
        return [weight]
    if node.op in _MOVES and (operands[0].dtype != node.output.dtype or node.output.dtype in NARROW_FLOATS):
        # A weight stays as narrow as it is stored.
        return [np.asarray(node.op.evaluate(*operands, **node.attrs))]
    return Interpreter(precision).run_node(node, operands)


def _rearranged(node: Node, operands: Sequence[Array]) -> Array | None:
    x, attrs = operands[0], node.attrs
    if node.op is ops.reshape:
        return rearranging.reshaped(x, attrs["shape"])
    if node.op is ops.concat:
        return rearranging.concatenated(operands, attrs["axis"])
    if node.op is ops.pad and x.dtype == node.output.dtype:
        return rearranging.padded(x, attrs["pads"], operands[1])
    if node.op is ops.unpack and attrs["bits"] in (1, 2, 4):
        count = math.prod(attrs["shape"])
        return rearranging.unpacked(x, attrs["bits"], count, signed=attrs["signed"]).reshape(attrs["shape"])
    return None


def is_foldable(node: Node) -> bool:
    """Whether the node's results depend only on its operands, and not on a symbolic size."""
    if node.op.has_effect or not node.op.is_repeatable or node.regions:
        return False
    return all(x.type.is_static for x in (*node.inputs, *node.outputs)) and _is_fixed(tuple(node.attrs.values()))


def _is_fixed(attr: Any) -> bool:
    return all(map(_is_fixed, attr)) if isinstance(attr, tuple) else not isinstance(attr, Expr)


def is_large(array: Array) -> bool:
    return array.size > _LARGE


def unbroadcast(value: Value) -> Value:
    """What `value` repeats, or `value` itself."""
    return node.inputs[0] if (node := value.made_by(ops.broadcast)) else value


def literal(value: Value) -> Array | None:
    """The array of a constant."""
    return node.attrs["value"] if (node := value.made_by(ops.constant)) else None


def broadcast_literal(value: Value) -> Array | None:
    """An array that broadcasts to `value`, if that is a constant or a broadcast of one."""
    return literal(unbroadcast(value))


def splat_value(value: Value) -> Any:
    """The Python number that every element of `value` is known to equal, or None."""
    array = broadcast_literal(value)
    if array is None or not array.size or is_large(array):
        return None
    first = array.flat[0]
    return first.item() if array.size == 1 or (array == first).all() else None


def is_view(node: Node) -> bool:
    """Whether reading the result costs no more than reading the operand."""
    return node.op in _VIEWS or (
        node.op is ops.cast and node.inputs[0].dtype in NARROW_FLOATS and node.output.dtype == F32
    )


def viewed(value: Value) -> Value:
    """What a chain of views looks at."""
    while value.node and is_view(value.node):
        value = value.node.inputs[0]
    return value


def viewed_literal(value: Value, captured: Mapping[Value, Value] = {}) -> Array | None:
    """The elements of a view of a constant, as narrow as they are stored. `captured` leads out of regions."""

    def resolve(value: Value) -> Value | None:
        while value in captured or (value.node and value.node.op is ops.cast and is_view(value.node)):
            value = value.node.inputs[0] if value.node else captured[value]
        return value if value.made_by(ops.constant, *_VIEWS) else None

    return evaluate(value, resolve)


def narrow_source(value: Value) -> Value | None:
    """The 16-bit constant of which `value` is a widened copy."""
    node = value.made_by(ops.cast)
    if node is None or value.dtype not in FLOATS - NARROW_FLOATS:
        return None
    (source,) = node.inputs
    return source if source.dtype in NARROW_FLOATS and source.made_by(ops.constant) else None


def _on_sizes(node: Node, operands: Sequence[Array]) -> Array | None:
    op, sizes = node.op, [array.astype(object) for array in operands]
    if op in (*_MOVES, ops.add, ops.sub, ops.mul, ops.neg):
        return op.evaluate(*sizes, **node.attrs)
    if op is ops.gather and all(index.dtype != object for index in operands[1:]):
        return op.evaluate(*operands)
    if op is ops.scatter and node.attrs["kind"] == "set" and all(index.dtype != object for index in operands[2:]):
        return op.evaluate(*sizes[:2], *operands[2:], kind="set")
    if op is ops.cast and node.output.dtype in INTEGERS:
        if node.output.dtype.itemsize < 4:  # converters pass shapes through 16 bits, which is exact while they fit
            low, high = extremes(node.output.dtype)
            for margin in (margin for size in sizes[0].flat for margin in (size - low, high - size)):
                ops.require(margin, f"a size does not fit the {node.output.dtype} that the model holds it in")
        return sizes[0]
    if op in (ops.minimum, ops.maximum):
        return np.frompyfunc(dims.minimum if op is ops.minimum else dims.maximum, 2, 1)(*sizes)
    if op is ops.select and operands[0].dtype != object:
        return np.where(operands[0], *sizes[1:])
    if op is ops.reduce and node.attrs["kind"] in ("sum", "prod"):
        return (np.sum if node.attrs["kind"] == "sum" else np.prod)(sizes[0], node.attrs["axes"], keepdims=True)
    if op is ops.cast and node.output.dtype == BOOL:
        op, sizes = ops.not_equal, [*sizes, np.array(0, object)]
    if op in _IF_PROVED:
        results = np.asarray(np.frompyfunc(_IF_PROVED[op], 2, 1)(*sizes), object)
        return None if any(result is None for result in results.flat) else results
    return None


def _less(a: Dim, b: Dim) -> bool | None:
    return True if holds(b - a - 1) else False if holds(a - b) else None


def _equal(a: Dim, b: Dim) -> bool | None:
    return True if a == b else False if _less(a, b) or _less(b, a) else None


def _quotient(a: Dim, b: Dim) -> Dim | None:
    """Tensors divide toward zero and sizes toward minus infinity, which agree from zero up."""
    if b == 0 or not holds(b):
        return None
    ops.require(b - 1, "a size is divided by zero")
    return a // b if holds(a) else dims.maximum(a, 0) // b - dims.maximum(-a, 0) // b


# Each gives None where the answer depends on the sizes' values.
_IF_PROVED: dict[Op, Callable[[Dim, Dim], Dim | None]] = {
    ops.less: _less,
    ops.less_equal: lambda a, b: _less(a, b + 1),
    ops.equal: _equal,
    ops.not_equal: lambda a, b: None if (same := _equal(a, b)) is None else not same,
    ops.div: _quotient,
    ops.rem: lambda a, b: None if (whole := _quotient(a, b)) is None else a - whole * b,
}
