"""Values that are already known while reading: constants, and arithmetic on shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphweld import ops
from graphweld.formats.reading import Assembly
from graphweld.interpreter import Interpreter
from graphweld.ir import Array, Dim, Expr, Node, Op, Value, current, dims
from graphweld.ir.types import BOOL, INTEGERS, extremes

# NumPy evaluates these on arrays of size expressions just as it does on numbers.
_EXACT_ON_SIZES = (ops.reshape, ops.transpose, ops.broadcast, ops.slice, ops.concat, ops.add, ops.sub, ops.mul, ops.neg)


def shape_tensor(shape: Sequence[Dim], dtype: Any) -> Value:
    """A vector of sizes, which `known` can read back."""
    if all(isinstance(size, int) for size in shape):
        return ops.constant(shape, dtype)
    return ops.stack([ops.scalar(size, dtype) for size in shape], 0)


def known(value: Value) -> Array | None:
    """The elements of `value`, which may be expressions of sizes, or None if they depend on data."""
    arrays: dict[Value, Array] = {}
    pending = [value]
    while pending:
        node = pending[-1].node
        if node is None or node.regions:
            return None
        if waiting := [operand for operand in node.inputs if operand not in arrays]:
            pending.append(waiting[0])
            continue
        results = _evaluate(node, [arrays[operand] for operand in node.inputs])
        if results is None:
            return None
        arrays.update(zip(node.outputs, results))
        pending.pop()
    return arrays[value]


def _evaluate(node: Node, operands: list[Array]) -> list[Array] | None:
    if node.op is ops.missing:
        root = current().root
        given = root.request.weights.get(node.attrs["name"]) if isinstance(root, Assembly) else None
        return None if given is None else [given.astype(node.output.dtype)]
    if node.op is ops.size_value:
        return [np.array(node.attrs["size"], object)] if node.output.dtype in INTEGERS else None
    if not node.is_repeatable or not all(value.type.is_static for value in (*node.inputs, *node.outputs)):
        return None
    if any(isinstance(start, Expr) for start in node.attrs.get("starts", ())):
        return None
    if all(array.dtype != object for array in operands):
        return Interpreter("strict").run_node(node, operands)
    result = _on_sizes(node, operands)
    if result is None:
        return None
    result = np.asarray(result, object)
    return [result if any(isinstance(size, Expr) for size in result.flat) else result.astype(node.output.dtype)]


def _on_sizes(node: Node, operands: list[Array]) -> Array | None:
    op, sizes = node.op, [array.astype(object) for array in operands]
    if op in _EXACT_ON_SIZES:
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
    return True if dims.proves(b - a - 1) else False if dims.proves(a - b) else None


def _equal(a: Dim, b: Dim) -> bool | None:
    return True if a == b else False if _less(a, b) or _less(b, a) else None


def _quotient(a: Dim, b: Dim) -> Dim | None:
    """Tensors divide toward zero and sizes toward minus infinity, which agree from zero up."""
    if b == 0 or not dims.proves(b):
        return None
    ops.require(b - 1, "a size is divided by zero")
    return dims.maximum(a, 0) // b - dims.maximum(-a, 0) // b


# Each gives None where the answer depends on the sizes' values.
_IF_PROVED: dict[Op, Callable[[Dim, Dim], Dim | None]] = {
    ops.less: _less,
    ops.less_equal: lambda a, b: _less(a, b + 1),
    ops.equal: _equal,
    ops.not_equal: lambda a, b: None if (same := _equal(a, b)) is None else not same,
    ops.div: _quotient,
    ops.rem: lambda a, b: None if (whole := _quotient(a, b)) is None else a - whole * b,
}
