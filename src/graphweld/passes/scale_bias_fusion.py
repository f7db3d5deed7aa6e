"""Scale and bias fusion: a batch norm or the like after a convolution or a matmul becomes new weights and one bias.

>>> show(lambda x: ((x @ weight(3, 4) + weight(4)) * 3 - 1) / 7)
before: div(sub(mul(add(matmul(x, [3x4]), [4]), 3), 1), 7)
after:  add(matmul(x, [3x4]), [4])

A chain is followed through reshapes and transposes, and from each slice of channels if those do not overlap. Where
the weight is shared, 16-bit or not constant, the chain becomes one multiplication and one addition.

This is not exact in IEEE arithmetic: the roundings fall elsewhere. A chain ends before any step whose constant is
not finite, or is so large that it could make a value overflow or round away. A product of whole weights, as in a
box filter or a count, may be exact in the source, and is left alone.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np

from graphweld import ops
from graphweld.constants import broadcast_literal, is_large
from graphweld.ir import Array, Node, Region, Value, dims
from graphweld.ir.copying import copy_node
from graphweld.ir.types import F32, F64
from graphweld.passes.linear_layers import LinearLayer, WeightUses, regions_of
from graphweld.passes.rewriter import Rewrites

# A scale stays a normal float32, and far enough from the largest that no ordinary activation overflows by it.
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-126, 2.0**40
# Adding more than this rounds off a third of a float32's digits, which a model may do on purpose.
_LARGEST_SHIFT = 2.0**16
_SHALLOW = 64  # terms of a sum, beside which one more multiplication counts

Users = Mapping[Value, Sequence[Node | None]]  # None stands for the region's results


@dataclass
class _Chain:
    """Steps that together compute `head * scale + shift`, with one number for each of the head's channels."""

    head: Node
    channels: slice
    scale: Array
    shift: Array
    steps: dict[Node, int] = field(default_factory=dict)  # and the operand by which the chain enters each


def find_rewrites(root: Region, *, keeps_weights: bool = False) -> Rewrites:
    """A compiled model `keeps_weights` as they are where a scale is cheap, or it would have to store both forms."""
    found: Rewrites = {}
    weights = WeightUses(root)
    for region in regions_of(root):
        users: dict[Value, list[Node | None]] = defaultdict(list, {value: [None] for value in region.results})
        for node in region.nodes:
            for value in node.inputs:
                users[value].append(node)
        for layer in filter(None, map(LinearLayer.of, region.nodes)):
            result = layer.node.output
            if result.dtype in (F32, F64) and isinstance(result.shape[layer.axis], int) and not _is_whole(layer):
                chains = [_follow(head, channels, layer.axis, users) for head, channels in _heads(layer, users)]
                found |= _collapse(layer, chains, None if keeps_weights and _is_deep(layer) else weights)
    return found


def _is_deep(layer: LinearLayer) -> bool:
    weight = layer.weight
    return weight is not None and is_large(weight) and weight.size > _SHALLOW * weight.shape[layer.weight_axis]


def _is_whole(layer: LinearLayer) -> bool:
    """Whether the weights are whole numbers. Trained ones fail on the first few."""
    weight = broadcast_literal(layer.node.inputs[1])
    return weight is not None and all((np.rint(part) == part).all() for part in (weight.flat[:64], weight))


def _heads(layer: LinearLayer, users: Users) -> list[tuple[Node, slice]]:
    """The slices that share out the product's channels, if nothing else reads it; otherwise the product itself."""
    whole = [(layer.node, slice(0, layer.node.output.shape[layer.axis]))]
    parts = []
    for user in users[layer.node.output]:
        if user is None or user.op is not ops.slice:
            return whole
        start, size, step = (user.attrs[key][layer.axis] for key in ("starts", "sizes", "steps"))
        if not isinstance(start, int) or not isinstance(size, int) or step != 1:
            return whole
        parts.append((user, slice(start, start + size)))
    parts.sort(key=lambda part: part[1].start)
    return parts if all(a.stop <= b.start for (_, a), (_, b) in pairwise(parts)) else whole


def _follow(head: Node, channels: slice, axis: int, users: Users) -> _Chain:
    count = channels.stop - channels.start
    chain, value = _Chain(head, channels, np.ones(count), np.zeros(count)), head.output
    while count and len(users[value]) == 1 and (node := users[value][0]) is not None:
        if node.op is ops.transpose:
            axis = node.attrs["axes"].index(axis)
        elif node.op is ops.reshape:
            shape, after = node.output.shape, dims.product(value.shape[axis + 1 :])
            places = [at for at, size in enumerate(shape) if size == count and dims.product(shape[at + 1 :]) == after]
            if not places:
                break
            axis = places[0]
        else:
            with np.errstate(all="ignore"):
                step = _as_affine(node, value, axis)
                if step is None:
                    break
                scale, shift = chain.scale * step[0], chain.shift * step[0] + step[1]
            if not _is_moderate(scale, shift):
                break
            chain.scale, chain.shift, chain.steps[node] = scale, shift, node.inputs.index(value)
        value = node.output
    return chain


def _as_affine(node: Node, x: Value, axis: int) -> tuple[Array, Array] | None:
    """The scale and the shift, each a number or one for each channel, with which the node is `x * scale + shift`."""
    if node.op is ops.batch_norm:
        return _batch_norm_as_affine(node, x, axis)
    if node.op is ops.neg:
        return -1, 0
    if node.op not in (ops.add, ops.sub, ops.mul, ops.div):
        return None
    is_first = node.inputs[0] is x
    array = broadcast_literal(node.inputs[is_first])
    if array is None or any(size != 1 and at != axis for at, size in enumerate(array.shape, x.rank - array.ndim)):
        return None
    c = array.astype(F64).ravel()
    if node.op is ops.div:
        return (1 / c, 0) if is_first and np.isfinite(c).all() else None
    if node.op is ops.sub:
        return (1, -c) if is_first else (-1, c)
    return (1, c) if node.op is ops.add else (c, 0)


def _batch_norm_as_affine(node: Node, x: Value, axis: int) -> tuple[Array, Array] | None:
    arrays = [broadcast_literal(value) if value.shape == (x.shape[axis],) else None for value in node.inputs[1:]]
    if node.inputs[0] is not x or node.attrs["axis"] % x.rank != axis or any(array is None for array in arrays):
        return None
    operands: list[Array] = [np.asarray(array, F64) for array in arrays]
    for at in node.attrs["absent"] or ():
        operands.insert(at - 1, 1 if at == 1 else 0)
    scale, bias, mean, variance = operands
    factor = scale / np.sqrt(variance + node.attrs["epsilon"])
    return factor, bias - mean * factor


def _is_moderate(scale: Array, shift: Array) -> bool:
    size = np.abs(scale)
    in_range = (size <= _LARGEST_SCALE) & ((size >= _SMALLEST_SCALE) | (size == 0))
    return bool(in_range.all() and (np.abs(shift) <= _LARGEST_SHIFT).all())


def _collapse(layer: LinearLayer, chains: Sequence[_Chain], weights: WeightUses | None) -> Rewrites:
    found: Rewrites = {}
    result, weight = layer.node.output, layer.weight
    scale = np.ones(result.shape[layer.axis])  # type: ignore[arg-type]
    for chain in chains:
        scale[chain.channels] = chain.scale
    in_weight = weight is not None and weight.dtype == result.dtype and (scale != 1).any()
    in_weight = in_weight and weights is not None and weights.has_one_use(layer)
    if in_weight:
        found[layer.node] = partial(_finish, axis=layer.axis, weight_scale=scale)
    for chain in chains:
        left = None if in_weight or (chain.scale == 1).all() else chain.scale
        if in_weight or len(chain.steps) > (left is not None) + chain.shift.any():
            found |= {step: partial(_operand, at=at) for step, at in chain.steps.items()}
            before = scale if in_weight and chain.head is layer.node else None
            found[chain.head] = partial(_finish, axis=layer.axis, weight_scale=before, scale=left, shift=chain.shift)
    return found


def _operand(node: Node, at: int) -> Value:
    return node.inputs[at]


def _finish(node: Node, axis: int, weight_scale: Array = None, scale: Array = None, shift: Array = None) -> Value:
    """Builds a product or a slice of one, with its weights scaled, and then its own scale and shift."""
    result = node.output

    def per_channel(vector: Array) -> Value:
        return ops.constant(vector.reshape(-1, *[1] * (result.rank - 1 - axis)), result.dtype)

    layer = LinearLayer.of(node)
    weight = _scaled(layer, weight_scale) if layer and weight_scale is not None else None
    if layer is None or weight is None:
        (y,) = copy_node(node, node.inputs)
        scale = scale if weight_scale is None else weight_scale
    elif layer.bias is None:
        y = layer.with_weight(weight)
    else:
        bias = layer.bias * per_channel(weight_scale)
        return layer.with_weight(weight, bias if shift is None else bias + per_channel(shift))
    y = y if scale is None else y * per_channel(scale)
    return y + per_channel(shift) if shift is not None and shift.any() else y


def _scaled(layer: LinearLayer, scale: Array) -> Array | None:
    """The scaled weight, or None if it would overflow."""
    weight: Array = layer.weight
    factors = scale.astype(weight.dtype).reshape(-1, *[1] * (weight.ndim - 1 - layer.weight_axis))
    try:
        with np.errstate(all="ignore", over="raise"):
            return weight * factors
    except FloatingPointError:
        return None
