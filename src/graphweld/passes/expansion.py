"""The last rewrites before fusion, which restate a few primitives in forms that kernels run well.

>>> show(lambda x: ops.erf(x / 2))
before: erf(div(x, 2))
after:  erf(mul(x, 0.5))

They are not simplifications, so they run once and nothing tidies up after them. A back end's own are tried first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from graphweld import ops
from graphweld.constants import viewed_literal
from graphweld.ir import Graph, Node, Op, Region, Value, dims
from graphweld.ir.copying import copy_node, rebuild
from graphweld.ir.types import F32, F64, FLOATS, I64
from graphweld.passes.speculation import can_fail

# Each takes a node and its new operands, and gives its results, or None to leave it as it is.
Expansions: TypeAlias = Mapping[Op, Callable[..., Sequence[Value] | None]]

_LONG_ROW = 128
_LOOKAHEAD = 32  # nodes
_FEW_CHANNELS = 16  # below this, one tap is too short a run for a GEMM
_FEW_INDICES = 1 << 14  # a scatter with no more than this adds them up in float32 to about 1e-5


def expand(graph: Graph, extra: Expansions) -> Graph:
    def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        for expansions in (extra, _PORTABLE):
            if node.op in expansions and (results := expansions[node.op](node, *inputs)) is not None:
                return results
        return copy_node(node, inputs, **{key: expanded(region) for key, region in node.regions.items()})

    def expanded(region: Region) -> Region:
        region = rebuild(region, visit).pruned()
        return Region(region.params, tuple(_vectors_first(region.nodes)), region.results)

    return graph.with_body(expanded(graph.body))


def _vectors_first(nodes: Sequence[Node]) -> Iterator[Node]:
    """Moves a product's scales and biases ahead of it. A kernel that came after it could not feed its epilogue."""
    done: set[Node] = set()
    for at, node in enumerate(nodes):
        if node.op in (ops.matmul, ops.conv) and node.output.rank > 1:
            for later in nodes[at + 1 : at + _LOOKAHEAD]:
                is_ready = later not in done and all(x.node is None or x.node in done for x in later.inputs)
                if is_ready and _is_vector(later, node.output):
                    done.add(later)
                    yield later
        if node not in done:
            done.add(node)
            yield node


def _is_vector(node: Node, product: Value) -> bool:
    """Whether it is plain arithmetic on no more than one number for each of the product's channels."""
    if not (isinstance(node.op, ops.Elementwise) or node.op in (ops.constant, ops.broadcast, ops.reshape)):
        return False
    shape = node.output.shape
    is_small = sum(size != 1 for size in shape) <= 1 < sum(size != 1 for size in product.shape)
    return is_small and node.output.type.is_static and not can_fail(node)


def _arg_reduce(node: Node, x: Value) -> Sequence[Value]:
    """Two plain reductions: the best value, and then the first place that has it."""
    kind, axis = node.attrs["kind"], node.attrs["axis"]
    is_best = ops.equal(x, ops.reduce(x, kind, axis, keepdims=True))
    if x.dtype in FLOATS:
        is_best |= ops.not_equal(x, x)
    return [ops.reduce(ops.select(is_best, ops.positions(x.shape, axis), x.shape[axis]), "min", axis, keepdims=True)]


def _reduce(node: Node, x: Value) -> Sequence[Value] | None:
    """The extreme of a whole tensor is found row by row first, which threads can share."""
    kind, axes = node.attrs["kind"], node.attrs["axes"]
    if kind not in ("min", "max") or len(axes) != x.rank or x.rank < 2 or not dims.proves(x.shape[-1] - _LONG_ROW):
        return None
    return copy_node(node, [ops.reduce(x, kind, -1, keepdims=True)])


def _check(node: Node, ok: Value) -> Sequence[Value]:
    return copy_node(node, [ops.reduce(ok, "min")])


def _scatter(node: Node, x: Value, updates: Value, *indices: Value) -> Sequence[Value] | None:
    """Sums in float64 where many updates may meet in few places. A large table with few of them is not worth it."""
    count, places = indices[0].type.size, dims.product(x.shape[: len(indices)])
    if node.attrs["kind"] != "sum" or x.dtype != F32 or dims.proves(_FEW_INDICES - count):
        return None
    if not dims.proves(count - places) and dims.proves(places - _FEW_INDICES):
        return None
    return [ops.cast(copy_node(node, [ops.cast(x, F64), ops.cast(updates, F64), *indices])[0], F32)]


def divide_after_product(node: Node, a: Value, b: Value) -> Sequence[Value] | None:
    """A softmax's division waits until the product has made the rows shorter: (e * r) @ v becomes (e @ v) * r."""
    rounding = a.made_by(ops.cast) if node.attrs.get("accumulator") == F32 else None
    scaling = (rounding.inputs[0] if rounding else a).made_by(ops.mul)
    weights, factors = scaling.inputs if scaling else (a, a)
    spread = factors.made_by(ops.broadcast)
    if not (spread and weights.made_by(ops.exp) and spread.inputs[0].shape == (*a.shape[:-1], 1)):
        return None
    factor, length = spread.inputs[0], a.shape[-1]
    if not dims.proves(length - 1):  # an empty row's factor is infinite, and its product is 0 all the same
        factor = ops.select(ops.scalar(length, I64) > 0, factor, 0)
    return [copy_node(node, [ops.cast(weights, a.dtype), b])[0] * factor]


def _erf(node: Node, x: Value) -> Sequence[Value] | None:
    """Exporters write gelu with a division. erf never magnifies an error, so the faster product does as well."""
    quotient = x.made_by(ops.div)
    spread = quotient and quotient.inputs[1].made_by(ops.broadcast)
    divisor = viewed_literal(spread.inputs[0]) if spread else None
    if quotient is None or divisor is None or divisor.size != 1 or not 1 <= abs(divisor.item()) <= 2:
        return None
    return copy_node(node, [quotient.inputs[0] * (1 / divisor.item())])


def pad_narrow_image(conv: Node, x: Value, weight: Value) -> Sequence[Value] | None:
    """With channels last and its padding in memory, a whole row of a window is one run."""
    if conv.attrs["groups"] > 1 or not isinstance(x.shape[1], int) or x.shape[1] >= _FEW_CHANNELS:
        return None
    *others, last = conv.attrs["pads"]
    return copy_node(conv, [ops.pad(x, [(0, 0)] * (x.rank - 1) + [last]), weight], pads=(*others, (0, 0)))


def store_outputs_last(conv: Node, x: Value, weight: Value) -> Sequence[Value] | None:
    """For a kernel that reads one tap of many output channels at once."""
    if (array := viewed_literal(weight)) is None:
        return None
    return copy_node(conv, [x, ops.move_axis(ops.cast(ops.constant(np.moveaxis(array, 0, -1)), x.dtype), -1, 0)])


_PORTABLE: Expansions = {
    ops.arg_reduce: _arg_reduce,
    ops.reduce: _reduce,
    ops.check: _check,
    ops.scatter: _scatter,
    ops.matmul: divide_after_product,
    ops.erf: _erf,
}
