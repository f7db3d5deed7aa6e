"""The CPU's own last rewrites, which leave only products that some kernel takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from graphweld import ops
from graphweld.backends.byte_products import in_floats, largest, on_bytes, uncentered
from graphweld.backends.cpu.machine import Machine
from graphweld.backends.cpu.microkernels import Problem, find_microkernel
from graphweld.constants import viewed_literal
from graphweld.fusion.contractions import conv_matrices
from graphweld.fusion.indices import ample, typical
from graphweld.fusion.kinds import is_contraction, is_depthwise
from graphweld.ir import Array, DType, Node, Value
from graphweld.ir.copying import copy_node
from graphweld.ir.types import BF16, I8, I32, U8
from graphweld.ops.contractions import without_accumulator
from graphweld.passes.expansion import Expansions, pad_narrow_image, store_outputs_last

_ROUNDING_INSTRUCTIONS = 10  # to make a vector bfloat16, with its load and its store


def expansions(machine: Machine) -> Expansions:
    return dict.fromkeys((ops.matmul, ops.conv), partial(_product, machine))


def _product(machine: Machine, node: Node, x: Value, weight: Value) -> Sequence[Value] | None:
    weights = viewed_literal(weight) if weight.dtype == I8 and is_contraction(node) else None
    if node.attrs.get("accumulator") == I32:
        result = None if weights is None else _integer_product(machine, node, x, weights)
        return [result or in_floats(node, x, weight)]
    if weight.dtype == BF16 and _gains_by_bfloat16(machine, node):
        return copy_node(node, [ops.cast(x, BF16), weight])
    if weights is None and (widened := without_accumulator(node, x, weight)):
        return (widened.node and _product(machine, widened.node, *widened.node.inputs)) or [widened]
    if node.op is ops.matmul:
        return None
    return (pad_narrow_image if is_contraction(node) else store_outputs_last)(node, x, weight)


def _gains_by_bfloat16(machine: Machine, node: Node) -> bool:
    """Whether a dot instruction saves more on the products of an element of the lhs than it costs to round that."""
    if not is_contraction(node) or node.attrs.get("groups", 1) > 1:
        return False
    shape = node.inputs[1].shape
    columns, depth, *window = map(typical, shape if node.op is ops.conv else shape[:-3:-1])
    problem = Problem(ample(node.output.type.size // columns), math.prod(window), depth)
    if not (kind := find_microkernel(machine, BF16, BF16, "panels", problem)) or not problem.fills(kind):
        return False
    return columns * problem.taps * (1 - kind.multiplies / kind.depth_group) >= _ROUNDING_INSTRUCTIONS


def _byte_type(machine: Machine, matrices: Array) -> DType | None:
    problem = Problem(depth=matrices.shape[-2], weights=matrices)
    return next((dtype for dtype in (U8, I8) if find_microkernel(machine, dtype, I8, "panels", problem)), None)


def _integer_product(machine: Machine, node: Node, x: Value, weights: Array) -> Value | None:
    if node.op is ops.conv and is_depthwise(node):  # whose kernel sums in float32
        bytes, zero_point = uncentered(x)
        is_exact = math.prod(weights.shape[1:]) * largest(x) * 128 <= 2**24
        return copy_node(node, [x if zero_point else bytes, ops.constant(weights)])[0] if is_exact else None
    groups = node.attrs.get("groups")
    return on_bytes(node, x, weights, lambda w: _byte_type(machine, conv_matrices(w, groups) if groups else w))
