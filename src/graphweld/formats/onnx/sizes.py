"""Tensors that serve as sizes. Most are known while reading; the rest become sizes that each run defines."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from graphweld import ops
from graphweld.formats.known import known, shape_tensor
from graphweld.formats.reading import Assembly
from graphweld.formats.tables import NotKnownError
from graphweld.ir import Array, Builder, Dim, DType, Value, current, dims

SHAPE_SIZED = 64  # elements: a tensor up to this size is worked out while reading, where its operands are known


class Specialization(Assembly):
    """Assembles a graph for a caller who has the inputs at hand, and would rather fix those that decide a size."""


def as_tensor(array: Array, dtype: DType) -> Value:
    """Numbers or expressions of sizes as a tensor, which `known` can read back."""
    if array.dtype != object:
        return ops.constant(array, dtype)
    return ops.reshape(shape_tensor(array.ravel().tolist(), dtype), array.shape)


def elements(value: Value) -> list[Any]:
    """Each element as a number or an expression of sizes if it is known, and else as a scalar tensor."""
    if (array := known(value)) is not None:
        return array.ravel().tolist()
    if value.rank == 1 and (node := value.made_by(ops.concat)):
        return [element for part in node.inputs for element in elements(part)]
    if not isinstance(count := value.type.size, int) or _should_be_fixed(value):
        raise NotKnownError("a size", value)
    flat = ops.reshape(value, [count])
    return [ops.reshape(ops.narrow(flat, 0, at, 1), ()) for at in range(count)]


def _should_be_fixed(value: Value) -> bool:
    if not isinstance(current().root, Specialization):
        return False
    inputs = deciding_inputs(value).values()
    return bool(inputs) and all(x.rank <= 1 for x in inputs)


def as_size(element: Any, bound: Dim | None = None) -> Dim:
    return ops.define_size(element, bound) if isinstance(element, Value) else element


def sizes(value: Value) -> list[Dim]:
    return [as_size(element) for element in elements(value)]


def vector(given: Any) -> Value:
    """An operand that older operator sets give as an attribute."""
    return given if isinstance(given, Value) else ops.constant(np.array(given, np.int64))


def deciding_inputs(value: Value) -> dict[str, Value]:
    """The graph's inputs from which `value` is computed."""
    root, sources = current().root, _sources(value)
    assert isinstance(root, Assembly)
    return {name: x for name, x in root.inputs.items() if x in sources}


def deciding_sizes(value: Value) -> list[str]:
    """The variable sizes from which `value` is computed."""
    nodes = (node for source in _sources(value) if (node := source.made_by(ops.size_value)))
    return sorted({name for node in nodes for name in dims.symbols(node.attrs["size"])})


def _sources(value: Value) -> set[Value]:
    outer = {inner: captured for builder in _enclosing(current()) for captured, inner in builder.captured.items()}
    seen, pending = {value}, [value]
    while pending:
        last = pending.pop()
        earlier = {*(last.node.inputs if last.node else [outer.get(last, last)])} - seen
        seen |= earlier
        pending += earlier
    return seen


def _enclosing(builder: Builder | None) -> Iterator[Builder]:
    while builder is not None:
        yield builder
        builder = builder.parent
