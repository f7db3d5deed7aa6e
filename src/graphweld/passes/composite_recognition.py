"""Composite recognition: attention and RMS norms that an exporter wrote out become one node each.

>>> show(lambda x: ops.softmax(x @ ops.swap_axes(x) * 0.5) @ x)
before: matmul(softmax(mul(matmul(x, transpose(x)), 0.5)), x)
after:  attention(x, transpose(transpose(x)), x)
>>> show(lambda x: x * (1 / ops.sqrt(ops.mean(x * x, axes=[1], keepdims=True) + 0.5)))
before: mul(x, div(1, sqrt(add(mean(mul(x, x)), 0.5))))
after:  rms_norm(x)

A pattern matches only if the composite decomposes into the same arithmetic, so no value and no kernel changes. That
leaves out 16-bit floats, whose steps "strict" precision rounds, and a division where the composite multiplies.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

from graphweld import ops
from graphweld.constants import splat_value, unbroadcast
from graphweld.ir import Node, Op, Region, Value
from graphweld.ir.types import F32, F64
from graphweld.ops.operands import axes_of
from graphweld.passes.linear_layers import regions_of
from graphweld.passes.rewriter import Rewrites

# `producer(value, *ops)` is like `value.made_by(*ops)`, but may refuse a node that has to stay for another user.
Producer = Callable[..., Node | None]
# Each match is a function that builds the replacement.
Matches = Iterator[Callable[[], Value]]


def find_rewrites(root: Region) -> Rewrites:
    uses = {value: count for region in regions_of(root) for value, count in region.use_counts().items()}

    def producer(value: Value, *wanted: Op) -> Node | None:
        return value.made_by(*wanted) if uses[value] == 1 else None

    return {node: _replace for node in root.walk() if any(_matches(node, producer))}


def _replace(node: Node) -> Value | None:
    return next((build() for build in _matches(node, Value.made_by)), None)


def _matches(node: Node, producer: Producer) -> Matches:
    if node.op is ops.matmul and node.output.dtype in (F32, F64):
        yield from _attention(node, producer)
    elif node.op is ops.mul and node.output.dtype in (F32, F64):
        yield from _rms_norm(node, producer)
        yield from _scaled_rms_norm(node, producer)


def _attention(node: Node, producer: Producer) -> Matches:
    weights, value = node.inputs
    softmax = producer(weights, ops.softmax, ops.safe_softmax)
    if softmax is None or softmax.attrs["axis"] not in (-1, weights.rank - 1) or _is_weight(value):
        return

    def build(product: Node, scale: float, mask: Callable[[], Value | None]) -> Value:
        query, key = product.inputs[0], ops.swap_axes(product.inputs[1])
        return ops.attention(query, key, value, mask(), scale=scale, safe=softmax.op is ops.safe_softmax)

    for scores, mask in _unmasked(softmax.inputs[0], producer):
        for unscaled, scale in ((scores, 1.0), *_with_number(producer(scores, ops.mul))):
            if (product := producer(unscaled, ops.matmul)) and not _is_weight(product.inputs[1]):
                yield partial(build, product, scale, mask)


def _is_weight(value: Value) -> bool:
    """Two linear layers with a softmax between them stay layers."""
    return unbroadcast(value).made_by(ops.constant, ops.missing) is not None


def _unmasked(scores: Value, producer: Producer) -> Iterator[tuple[Value, Callable[[], Value | None]]]:
    """Each way to see `scores` as earlier scores and a mask, with a function that builds the mask."""
    yield scores, lambda: None
    for earlier, added in _either_way(producer(scores, ops.add)):
        yield earlier, partial(unbroadcast, added)
    if select := producer(scores, ops.select):
        flags, chosen, otherwise = select.inputs
        if splat_value(otherwise) == -math.inf:
            yield chosen, lambda: unbroadcast(flags)
        if splat_value(chosen) == -math.inf:
            yield otherwise, lambda: ~unbroadcast(flags)


def _rms_norm(node: Node, producer: Producer) -> Matches:
    for x, factor in _either_way(node):
        spread = producer(factor, ops.broadcast)
        reciprocal = spread and producer(spread.inputs[0], ops.div)
        root = reciprocal and splat_value(reciprocal.inputs[0]) == 1 and producer(reciprocal.inputs[1], ops.sqrt)
        for power, epsilon in _with_number(producer(root.inputs[0], ops.add) if root else None):
            mean = producer(power, ops.mean)
            square = mean and mean.attrs["keepdims"] and producer(mean.inputs[0], ops.mul)
            if mean and square and square.inputs == (x, x):
                yield partial(ops.rms_norm, x, axes=axes_of(mean.attrs["axes"], x.rank), epsilon=epsilon)


def _scaled_rms_norm(node: Node, producer: Producer) -> Matches:
    for normed, factor in _either_way(node):
        norm, scale = producer(normed, ops.rms_norm), unbroadcast(factor)
        if norm and len(norm.inputs) == 1 and scale.shape == normed.shape[-len(norm.attrs["axes"]) :]:
            yield partial(ops.rms_norm, *norm.inputs, scale, axes=norm.attrs["axes"], epsilon=norm.attrs["epsilon"])


def _either_way(node: Node | None) -> list[tuple[Value, ...]]:
    """The two operands of a commutative operation, in both orders."""
    return [node.inputs, node.inputs[::-1]] if node else []


def _with_number(node: Node | None) -> list[tuple[Value, float]]:
    """The same, where the second is one known number."""
    return [(x, number) for x, other in _either_way(node) if (number := splat_value(other)) is not None]
