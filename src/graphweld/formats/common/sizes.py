"""Sizes that must be fixed, and sizes that a run works out, as the source's floats round them."""

from __future__ import annotations

import functools
import itertools
import math
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from graphweld import ops
from graphweld.errors import GraphError, UnsupportedError
from graphweld.ir import Builder, Dim, DType, Node, Value, current, dims
from graphweld.ir.copying import copy_node
from graphweld.ir.types import F32, I64

_FINEST = 1000  # a larger denominator would leave the products of sizes little room in a writer's 32 bits
_LONGEST_FORMULA = 128  # nodes; a size that takes more is treated as data

# For each region: a number for each distinct formula of sizes, and the symbols of those that have become sizes.
_formulas: WeakKeyDictionary[Builder, tuple[dict[Any, int], dict[Any, tuple[Dim, bool]]]] = WeakKeyDictionary()


def fixed(size: Dim) -> int:
    if not isinstance(size, int):
        raise UnsupportedError(
            f"this operation needs a fixed size, not {size}", remedy="Fix it with shapes= or --shape."
        )
    return size


def ancestors(value: Value) -> Iterator[Value]:
    """`value` and all that it is computed from, nearest first, in the open regions."""
    outer: dict[Value, Value] = {}
    builder: Builder | None = current()
    while builder is not None:
        outer |= {inner: captured for captured, inner in builder.captured.items()}
        builder = builder.parent
    seen, pending = {value}, deque([value])
    while pending:
        yield (last := pending.popleft())
        earlier = {*(last.node.inputs if last.node else [outer.get(last, last)])} - seen
        seen |= earlier
        pending += earlier


def scaled_size(extent: Dim, scale: float, dtype: DType) -> Dim:
    """`floor(extent * scale)` with the product in `dtype`. If no fraction says the same, each run works it out."""
    if not 0 < scale < 2**31:
        raise GraphError(f"a size cannot be scaled by {scale}", remedy="Use a positive scale.")
    if isinstance(extent, int):
        return int(dtype.type(extent) * dtype.type(scale))
    if ratio := _as_ratio(scale, dtype):
        return extent * ratio.numerator // ratio.denominator
    bound = dims.ceil_div(extent * math.ceil(64 * scale + 1), 64)
    return computed_size(ops.scalar(extent, dtype) * scale, bound)


def computed_size(count: Value, bound: Dim | None = None) -> Dim:
    """`ops.define_size`. A count that is computed from sizes alone gets one symbol, however often it is computed.

    That symbol is defined as far out as can be, so that a loop's rows and a branch's results can have this size.
    """
    sources = list(itertools.islice(ancestors(count), _LONGEST_FORMULA + 1))
    if len(sources) > _LONGEST_FORMULA or not all(x.node and _is_formula(x.node) for x in sources):
        return ops.define_size(count, bound)
    used = [node.attrs["size"] for x in sources if (node := x.made_by(ops.size_value))]
    home = _outermost_knowing(frozenset[str]().union(*map(dims.symbols, [*used, bound or 0])))
    numbers, sizes = _formulas.setdefault(home, ({}, {}))

    @functools.cache
    def number(x: Value) -> int:
        assert x.node
        attrs = [attr.tobytes() if isinstance(attr, np.ndarray) else attr for attr in x.node.attrs.values()]
        return numbers.setdefault((x.node.op, x.type, *attrs, *map(number, x.node.inputs)), len(numbers))

    @functools.cache
    def copy(x: Value) -> Value:
        assert x.node
        return copy_node(x.node, list(map(copy, x.node.inputs)))[0]

    key = number(count), bound
    if key not in sizes and home is current():
        sizes[key] = ops.define_size(count, bound), False
    elif key not in sizes:
        with home.at(current().origin), home:  # it may be out of range in a run that never gets here
            whole = ops.maximum(ops.cast(copy(count), I64), 0)
            sizes[key] = ops.define_size(whole if bound is None else ops.minimum(whole, bound), bound), True
    size, is_clamped = sizes[key]
    if is_clamped:
        ops.check(ops.equal(ops.cast(count, I64), size), "a size computed from other sizes is out of range")
    return size


def _is_formula(node: Node) -> bool:
    if node.op is ops.constant:
        return node.attrs["name"] is None and node.attrs["value"].size <= _LONGEST_FORMULA
    views = ops.size_value, ops.reshape, ops.broadcast, ops.slice, ops.concat, ops.transpose, ops.reduce
    return node.output.type.is_static if node.op in views or isinstance(node.op, ops.Elementwise) else False


def defined_sizes(builder: Builder) -> frozenset[str]:
    return frozenset(str(node.attrs["symbol"]) for node in builder.nodes if "symbol" in node.attrs)


def _outermost_knowing(symbols: frozenset[str]) -> Builder:
    builder = current()
    while builder.parent and symbols.isdisjoint(defined_sizes(builder)):
        builder = builder.parent
    return builder


def _as_ratio(scale: float, dtype: DType) -> Fraction | None:
    exact = Fraction(scale)
    ratio = exact.limit_denominator(_FINEST)
    if dtype == F32:  # its 24 bits hold a size times a few halves or quarters, and little more
        return ratio if ratio == exact and (ratio.denominator == 1 or ratio.numerator < 8) else None
    # A product that should be whole must not fall short by more than rounding makes up. 0.6 passes, and 0.7 does not.
    return ratio if -ratio / 2**54 <= exact - ratio <= ratio / 2**53 else None
