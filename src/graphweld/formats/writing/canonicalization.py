"""Canonicalization: undoes the steps that a writer and a reader add, so that a second round trip changes nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from graphweld import ops
from graphweld.constants import evaluate, literal
from graphweld.formats.writing.dialect import sliced_axis, splat_of
from graphweld.ir import Dim, Node, Op, Region, Value, dims
from graphweld.ir.copying import copy_node, rebuild
from graphweld.ir.types import INTEGERS, NARROW_FLOATS
from graphweld.ops.contractions import without_accumulator
from graphweld.ops.precision import widened


def canonicalize(region: Region) -> Region:
    """The region with every rule applied, before a substitute can hide one of the operations that a rule looks for."""

    def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if (simpler := canonical_form(node, *inputs)) is not None:
            return [simpler]
        return copy_node(node, inputs, **{key: canonicalize(inner) for key, inner in node.regions.items()})

    return rebuild(region, visit).pruned()


def canonical_form(node: Node, *operands: Value) -> Value | None:
    """A simpler way to the node's result, if there is one."""
    return _RULES[node.op](node, *operands) if node.op in _RULES else None


def _reshape(node: Node, x: Value) -> Value | None:
    earlier = x.made_by(ops.reshape)
    return ops.reshape(earlier.inputs[0], node.output.shape) if earlier else None


def _broadcast(node: Node, x: Value) -> Value | None:
    earlier = x.made_by(ops.broadcast)
    return ops.broadcast(earlier.inputs[0], node.output.shape) if earlier else None


def _divide(node: Node, a: Value, b: Value) -> Value | None:
    """An average is read with its sum in float32, where it cannot overflow."""
    if a.dtype in NARROW_FLOATS and (pool := a.made_by(ops.pool)) and isinstance(count := splat_of(b), float):
        return ops.cast(copy_node(pool, [widened(pool.inputs[0])])[0] / count, a.dtype)
    return a if splat_of(b) == 1 else None


def _multiply(node: Node, a: Value, b: Value) -> Value | None:
    """A dialect that pools by averaging writes a sum as the average times the window's size."""
    if (quotient := a.made_by(ops.div)) and (pool := quotient.inputs[0].made_by(ops.pool)):
        taps = dims.product(pool.attrs["sizes"])
        if a.dtype not in INTEGERS and splat_of(b) == splat_of(quotient.inputs[1]) == taps:
            return pool.output
    return a if splat_of(b) == 1 or _is_all(b, 1) else _gelu(a, b)


def _gelu(a: Value, b: Value) -> Value | None:
    """ONNX's Gelu is read as `0.5 * x * erfc(x * -sqrt(0.5))`."""
    half, tail = a.made_by(ops.mul), b.made_by(ops.erfc)
    if not (half and tail and (scaled := tail.inputs[0].made_by(ops.mul))):
        return None
    (x, scale), (factor, same) = scaled.inputs, half.inputs
    is_gelu = x is same and splat_of(factor) == 0.5 and splat_of(scale) == float(x.dtype.type(-math.sqrt(0.5)))
    return ops.gelu(x) if is_gelu else None


def _add(node: Node, a: Value, b: Value) -> Value | None:
    is_zero = splat_of(b) == 0 if a.dtype in INTEGERS else _is_all(b, -0.0)  # adding 0.0 would change -0.0
    return a if is_zero else None


def _is_all(x: Value, number: float) -> bool:
    """Whether `x` is an anonymous constant, in any arrangement, of which each element has this number's bits."""
    while view := x.made_by(ops.broadcast, ops.reshape):
        x = view.inputs[0]
    if (source := x.made_by(ops.constant)) is None or source.attrs["name"] is not None:
        return False
    array = source.attrs["value"]
    return bool(array.size and array.flat[0] == number and array.tobytes() == np.full_like(array, number).tobytes())


def _slice(node: Node, x: Value) -> Value | None:
    """One whole operand of a concat, as when a recurrent layer's biases are read back."""
    joined, cut = x.made_by(ops.concat), sliced_axis(node)
    if not (joined and cut):
        return None
    axis = joined.attrs["axis"]
    start: Dim = 0
    for part in joined.inputs:
        if cut == (axis, start, part.shape[axis], 1):
            return part
        start += part.shape[axis]
    return None


def _gather(node: Node, x: Value, *indices: Value) -> Value | None:
    """One known index is a slice."""
    source = indices[0].made_by(ops.constant)
    if len(indices) > 1 or source is None or source.attrs["name"] is not None or source.attrs["value"].size != 1:
        return None
    place = source.attrs["value"].item()
    is_inside = place >= 0 and dims.proves(x.shape[0] - place - 1)
    return ops.reshape(ops.narrow(x, 0, place, 1), node.output.shape) if is_inside else None


def _scatter(node: Node, x: Value, updates: Value, *indices: Value) -> Value | None:
    """What "append" promises beyond "set" is only for the compiler."""
    return ops.scatter(x, indices, updates) if node.attrs["kind"] == "append" else None


def _unpack(node: Node, x: Value) -> Value | None:
    """Packed integers are written a byte each, unless the bytes are themselves a named weight."""
    source = x.made_by(ops.constant)
    if source is None or source.attrs["name"] is not None:
        return None
    return ops.constant(evaluate(copy_node(node, [x])[0]))


def _depalettize(node: Node, *operands: Value) -> Value | None:
    array = evaluate(copy_node(node, operands)[0])
    return None if array is None else ops.constant(array)


def _compressed_weight(node: Node, x: Value) -> Value:
    """Unpacked integers keep their name. A dequantised weight is written as its parts, under theirs."""
    return x if (array := literal(x)) is None else ops.constant(array, name=node.attrs["name"])


_RULES: dict[Op, Callable[..., Value | None]] = {
    ops.reshape: _reshape,
    ops.broadcast: _broadcast,
    ops.div: _divide,
    ops.mul: _multiply,
    ops.add: _add,
    ops.slice: _slice,
    ops.gather: _gather,
    ops.scatter: _scatter,
    ops.unpack: _unpack,
    ops.depalettize: _depalettize,
    ops.compressed_weight: _compressed_weight,
    ops.matmul: without_accumulator,
    ops.conv: without_accumulator,
}
