"""Tensors that serve as sizes. Most are known while reading; the rest become sizes that each run defines."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from graphweld import ops
from graphweld.formats.common.sizes import ancestors, computed_size
from graphweld.formats.known import known, shape_tensor
from graphweld.formats.reading import Assembly
from graphweld.formats.tables import NotKnownError
from graphweld.ir import Array, Dim, DType, Op, Value, current, dims
from graphweld.ir.copying import copy_node
from graphweld.ir.types import BOOL, FLOATS, I64

SHAPE_SIZED = 64  # elements: a tensor up to this size is worked out while reading, where its operands are known
_DEEPEST = 6  # operations on a vector that are followed element by element


class Specialization(Assembly):
    """Assembles a graph for a caller who has the inputs at hand, and would rather fix those that decide a size."""


def as_tensor(array: Array, dtype: DType) -> Value:
    """Numbers or expressions of sizes as a tensor, which `known` can read back."""
    if array.dtype != object:
        return ops.constant(array, dtype)
    return ops.reshape(shape_tensor(array.ravel().tolist(), dtype), array.shape)


def known_sizes(value: Value) -> Array | None:
    """`known`, for a tensor that is small enough to be a shape."""
    return known(value) if value.type.size in range(SHAPE_SIZED + 1) else None


def elements(value: Value, depth: int = _DEEPEST) -> list[Any]:
    """Each element as a number or an expression of sizes if it is known, and else as a scalar tensor."""
    if (array := known(value)) is not None:
        return array.ravel().tolist()
    if value.rank == 1 and (node := value.made_by(ops.concat)):
        return [element for part in node.inputs for element in elements(part, depth)]
    if not isinstance(count := value.type.size, int) or _should_be_fixed(value):
        raise NotKnownError("a size", value)
    if depth and 1 < count <= SHAPE_SIZED and (node := value.node) and isinstance(node.op, ops.Elementwise):
        # Some elements may be known where others are not, as in a shape times [1, 1, 0.5, 0.5].
        columns = [[as_scalar(x, operand.dtype) for x in elements(operand, depth - 1)] for operand in node.inputs]
        return [elements(copy_node(node, row)[0])[0] for row in zip(*columns)]
    flat = ops.reshape(value, [count])
    return [ops.reshape(ops.narrow(flat, 0, at, 1), ()) for at in range(count)]


def as_scalar(element: Any, dtype: DType) -> Value:
    return element if isinstance(element, Value) else ops.scalar(element, dtype)


def _should_be_fixed(value: Value) -> bool:
    if not isinstance(current().root, Specialization):
        return False
    inputs = deciding_inputs(value).values()
    return bool(inputs) and all(x.rank <= 1 for x in inputs)


def as_size(element: Any, bound: Dim | None = None) -> Dim:
    return computed_size(element, bound) if isinstance(element, Value) else element


def sizes(value: Value) -> list[Dim]:
    return [as_size(element) for element in elements(value)]


def vector(given: Any) -> Value:
    """An operand that older operator sets give as an attribute."""
    return given if isinstance(given, Value) else ops.constant(np.array(given, np.int64))


def margin(flag: Value) -> Dim | None:
    """An expression of sizes that is at least 0 just when a flag holds. None if data decides."""
    while (node := flag.made_by(ops.reshape, ops.broadcast, ops.cast)) and flag.dtype in (BOOL, I64):
        flag = node.inputs[0]
    if flag.type.size != 1:
        return None
    if (array := known(flag)) is not None:
        return None if flag.dtype in FLOATS else dims.maximum(array.item() - 1, -1 - array.item())
    if (node := flag.node) is None or node.op not in _MARGINS or flag.dtype != BOOL:
        return None
    if node.inputs[0].dtype == BOOL:
        operands = [margin(x) for x in node.inputs if node.op in (ops.bit_not, ops.bit_and, ops.bit_or)]
    else:
        operands = [None if (array := known(x)) is None or x.dtype in FLOATS else array.item() for x in node.inputs]
    return _MARGINS[node.op](*operands) if operands and None not in operands else None


_MARGINS: dict[Op, Callable[..., Dim]] = {
    ops.equal: lambda a, b: dims.minimum(a - b, b - a),
    ops.not_equal: lambda a, b: dims.maximum(a - b, b - a) - 1,
    ops.less: lambda a, b: b - a - 1,
    ops.less_equal: lambda a, b: b - a,
    ops.bit_not: lambda a: -1 - a,
    ops.bit_and: dims.minimum,
    ops.bit_or: dims.maximum,
}


def deciding_inputs(value: Value) -> dict[str, Value]:
    """The graph's inputs from which `value` is computed."""
    root, sources = current().root, set(ancestors(value))
    assert isinstance(root, Assembly)
    return {name: x for name, x in root.inputs.items() if x in sources}


def deciding_sizes(value: Value) -> list[str]:
    """The variable sizes from which `value` is computed."""
    nodes = (node for source in ancestors(value) if (node := source.made_by(ops.size_value)))
    return sorted({name for node in nodes for name in dims.symbols(node.attrs["size"])})
