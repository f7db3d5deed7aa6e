"""Values that are already known while reading: constants, the user's weights, and arithmetic on shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphweld import ops
from graphweld.constants import evaluate
from graphweld.formats.reading import Assembly
from graphweld.ir import Array, Dim, Value, current


def shape_tensor(shape: Sequence[Dim], dtype: Any) -> Value:
    """A vector of sizes, which `known` can read back."""
    if all(isinstance(size, int) for size in shape):
        return ops.constant(shape, dtype)
    return ops.stack([ops.scalar(size, dtype) for size in shape], 0)


def known(value: Value) -> Array | None:
    """The elements of `value`, which may be expressions of sizes, or None if they depend on data."""
    return node.attrs["value"] if (node := value.made_by(ops.constant)) else evaluate(value, _given)


def _given(value: Value) -> Value | Array | None:
    if (node := value.made_by(ops.missing)) is None or not isinstance(root := current().root, Assembly):
        return value
    array = root.request.weights.get(node.attrs["name"])
    return None if array is None else array.astype(value.dtype)
