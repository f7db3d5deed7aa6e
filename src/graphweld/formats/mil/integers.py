"""Core ML holds an int64 in 32 bits. Arithmetic that may outgrow them is refused, or checked on every run."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphweld import ops
from graphweld.errors import UnsupportedError
from graphweld.ir import Dim, Node, Op, Region, Value, dims
from graphweld.ir.copying import copy_node, rebuild
from graphweld.ir.types import F16, F32, FLOATS, I32, I64, extremes

_LIMIT = 2**31


class _Bounds(NamedTuple):
    """How large the integers that come from outside are taken to be."""

    value: float
    size: float


_POSSIBLE = _Bounds(_LIMIT, 2**28)
_ORDINARY = _Bounds(2**18, 2**12)  # a token's id, and a sequence's length

_SELECTING: tuple[Op, ...] = (ops.reshape, ops.transpose, ops.broadcast, ops.slice, ops.concat, ops.pad, ops.select)
_SELECTING += (ops.maximum, ops.minimum, ops.neg, ops.abs, ops.relu, ops.stop_gradient)
# Where these overflow, the low 32 bits of the result are still right.
_MODULAR = (ops.add, ops.sub, ops.mul, ops.select, ops.reshape, ops.transpose, ops.broadcast, ops.slice, ops.concat)


def with_overflow_checked(region: Region) -> Region:
    if not any(x.dtype == I64 for node in region.walk() for x in node.outputs):
        return region
    _refuse_large_dividends(region)
    largest, indices = _magnitudes(region, _POSSIBLE, lambda size: min(size, _LIMIT)), _only_indices(region)

    def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if any(largest.get(x, 0) > _LIMIT and x not in indices for x in node.outputs):
            inputs = [_finite(*inputs)] if node.op is ops.cast else inputs
            ops.check(_fits(node, inputs), f"{_name(node)} does not fit int32")
        return copy_node(node, inputs, **{key: with_overflow_checked(r) for key, r in node.regions.items()})

    return rebuild(region, visit)


def _refuse_large_dividends(region: Region) -> None:
    """A remainder is taken to bring a large number down, as in a hash. That would fail on nearly every run."""
    largest = _magnitudes(region, _ORDINARY, lambda size: size)
    for node in region.nodes:
        if node.op is ops.rem and (source := node.inputs[0].node) and largest.get(node.inputs[0], 0) > _LIMIT:
            raise UnsupportedError(
                f"MIL computes with 32-bit integers, which may not hold {_name(source)}, an int64 that can reach "
                f"{largest[node.inputs[0]]:.3g} from inputs of {_ORDINARY.value:,}",
                where=source.origin,
                remedy="Take remainders before multiplying, or choose another dialect.",
            )


def _name(node: Node) -> str:
    return repr(node.origin.name) if node.origin.name else f"the result of {node.op}"


def _finite(x: Value) -> Value:
    """No integer holds an infinity, so a model that casts one drops the result, as T5 does with log(0)."""
    return ops.select(ops.abs(x) < math.inf, x, ops.clip(x, -_LIMIT / 2, _LIMIT / 2))


def _fits(node: Node, inputs: Sequence[Value]) -> Value:
    """Judged by the same operation in floats, with a margin for their rounding."""
    if node.op is ops.cast:
        return ~(ops.abs(inputs[0]) >= _LIMIT)
    count = 2 if node.op is ops.scatter else len(inputs)
    (estimate,) = copy_node(node, [*(ops.cast(x, F32) for x in inputs[:count]), *inputs[count:]])
    return ops.abs(estimate) < _LIMIT - 1024


def _only_indices(region: Region) -> set[Value]:
    """The values that serve only as indices. Those fit wherever the source accepts them."""
    exact = set(region.results)
    for node in reversed(region.nodes):
        if node.op in (ops.gather, ops.scatter):
            exact.update(node.inputs[: 1 if node.op is ops.gather else 2])
        elif node.op not in _MODULAR or node.output in exact:
            exact.update(node.inputs)
    return {x for node in region.nodes for x in node.outputs} - exact


def _magnitudes(region: Region, bounds: _Bounds, passed_on: Callable[[float], float]) -> dict[Value, float]:
    """A bound on the magnitude of each int64 result."""
    largest: dict[Value, float] = {}
    for node in region.nodes:
        if len(node.outputs) == 1 and node.output.dtype == I64:
            operands = [passed_on(largest.get(x, bounds.value)) for x in node.inputs if x.dtype == I64]
            largest[node.output] = _magnitude(node, operands, bounds)
    return largest


def _magnitude(node: Node, operands: Sequence[float], bounds: _Bounds) -> float:
    op: Op = node.op
    if op is ops.constant:
        array = node.attrs["value"]
        return min(max(-float(array.min(initial=0)), float(array.max(initial=0))), _LIMIT)
    if op in (ops.iota, ops.size_value):
        return _count([node.attrs["size"]], bounds)
    if op is ops.arg_reduce:
        return _count([node.inputs[0].shape[node.attrs["axis"]]], bounds)
    if op is ops.cast:
        source = node.inputs[0].dtype
        if source in FLOATS:
            return math.inf if source != F16 and bounds == _POSSIBLE else bounds.value
        return bounds.value if source == I32 else max(map(abs, extremes(source)))
    if op in _SELECTING:
        return max(operands)
    if op in (ops.gather, ops.div):
        return operands[0]
    if op is ops.rem:
        return min(operands)
    if op in (ops.add, ops.sub):
        return sum(operands)
    if op is ops.mul:
        return math.prod(operands)
    if op is ops.pow:
        return _power(*operands)
    if op in (ops.matmul, ops.conv, ops.linear):
        return operands[0] * operands[1] * _count(node.inputs[1].shape, bounds) + sum(operands[2:])
    if op in (ops.reduce, ops.cumulate, ops.pool, ops.scatter, ops.mean):
        term, terms = max(operands[:2]), _terms(node, bounds)
        return {"sum": term * terms, "prod": _power(term, terms)}.get(node.attrs.get("kind", "sum"), term)
    return bounds.value


def _terms(node: Node, bounds: _Bounds) -> float:
    """At most how many elements are combined into one."""
    shape, attrs = node.inputs[0].shape, node.attrs
    if node.op is ops.scatter:
        return _count(node.inputs[2].shape, bounds) + 1
    if node.op is ops.pool:
        return _count(attrs["sizes"], bounds)
    axes = [attrs["axis"]] if node.op is ops.cumulate else attrs["axes"] or range(len(shape))
    return _count([shape[axis] for axis in axes], bounds)


def _count(sizes: Sequence[Dim], bounds: _Bounds) -> float:
    count = dims.product(sizes)
    return abs(count) if isinstance(count, int) else bounds.size


def _power(base: float, exponent: float) -> float:
    return 1 if base <= 1 else 2.0 ** min(math.log2(base) * exponent, 64)
