"""Which constants are folded before writing: those that a reader would fold, and those that a dialect cannot hold."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress

from graphweld import ops
from graphweld.constants import evaluate, fold, unbroadcast
from graphweld.errors import Error
from graphweld.ir import Array, DType, Node, Region, Value
from graphweld.ir.copying import copy_node, rebuild


def folded(node: Node, most: int) -> list[Array] | None:
    """The node's results, if its operands are anonymous constants and no tensor has more than `most` elements."""
    if node.op is ops.dequantize or not (most and node.inputs and all(_is_small(x, most) for x in node.outputs)):
        return None
    arrays = [array for x in node.inputs if (array := _small_constant(x, most)) is not None]
    with suppress(Error):  # such as an index out of range, in a branch that may never be taken
        return fold(node, arrays) if len(arrays) == len(node.inputs) else None
    return None


def captured_constants(node: Node, most: int) -> list[Array | None]:
    """For each operand of a branch or a loop that its regions see unchanged, its elements if it is such a constant."""
    changing = (node.op is not ops.scan) + node.attrs.get("carried", 0) + node.attrs.get("scanned", 0)
    return [_small_constant(x, most) for x in node.inputs[changing:]] if most else []


def within_dtypes(region: Region, dtypes: Collection[DType]) -> Region:
    """Folds what constants compute by way of other types, such as a resize's indices in float64."""

    def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        results = copy_node(node, inputs, **{key: within_dtypes(r, dtypes) for key, r in node.regions.items()})
        if len(results) == 1 and results[0].dtype in dtypes and any(x.dtype not in dtypes for x in inputs):
            with suppress(Error):
                if (array := evaluate(results[0])) is not None and array.dtype != object:
                    return [ops.constant(array)]
        return results

    is_plain = all(x.dtype in dtypes for node in region.walk() for x in node.outputs)
    return region if is_plain else rebuild(region, visit).pruned()


def _is_small(x: Value, most: int) -> bool:
    return x.type.is_static and x.type.size in range(most + 1)


def _small_constant(x: Value, most: int) -> Array | None:
    source = unbroadcast(x).made_by(ops.constant)
    return evaluate(x) if source and source.attrs["name"] is None and _is_small(x, most) else None
