"""Telling what quantisation does to a model from a fault in it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import cast

import numpy as np

from graphweld import ops
from graphweld.constants import evaluate
from graphweld.explain.recording import MOVES
from graphweld.ir import Array, Graph, Node, Value, current
from graphweld.ir.copying import copy_node, rebuild
from graphweld.ir.types import F32, F64, FLOATS, I8, U8, extremes
from graphweld.ops.quantization import aligned

_Function = Callable[[Array], Array]

_ON_CODES = (*MOVES, ops.cast, ops.add, ops.sub, ops.matmul, ops.conv, ops.pool, ops.dequantize, ops.quantize)
_PROBES = 256  # elements compared before a whole weight is
_FURTHEST = 1.01  # steps from a weight to its code: a symmetric range is one step short at one end


def is_quantized(graph: Graph) -> bool:
    return any(node.op in (ops.quantize, ops.dequantize, ops.round_blocks) for node in graph.body.walk())


def differs_by_ties(theirs: Array, quantize: _Function, x: Array, tolerance: float) -> bool:
    """Whether each of `theirs` is what `quantize` gives within the tolerance of `x`, and at most a step from ours."""
    slack = tolerance * np.abs(x[np.isfinite(x)]).max(initial=0)
    with np.errstate(all="ignore"):
        low, ours, high = (quantize(near).astype(np.int64) for near in (x - slack, x, x + slack))
    return theirs.shape == ours.shape and bool(((low <= theirs) & (theirs <= high) & (abs(theirs - ours) <= 1)).all())


def unrounded(graph: Graph, other: Graph) -> Graph:
    """The graph with the same scales and zero points, but with fractions where it had codes.

    Activations are not rounded. A weight takes the values in `other` that it was rounded from, if there are any.
    """
    constants = [node.attrs["value"] for node in other.body.walk() if node.op is ops.constant]
    weights = [array for array in constants if array.dtype in FLOATS]
    limits = (node.inputs[-1] for node in other.body.walk() if node.op in (ops.clamp, ops.minimum))
    ceilings = [x.item() for x in map(evaluate, limits) if x is not None and x.size == 1 and x.dtype in FLOATS]
    fractions: dict[Value, Value] = {}  # for the original's integers
    fixed: set[Value] = set()
    summed = {matrix.sum(0, F32).tobytes(): matrix for matrix in _matrices_of_codes(graph)}

    def fraction(value: Value) -> Value | None:
        is_weight = value in fixed and value not in fractions and value.dtype in (I8, U8) and value.rank > 1
        if is_weight and (codes := evaluate(value)) is not None and (fitted := _fitted(codes, weights)) is not None:
            fractions[value] = ops.constant(fitted, F64)
        return fractions.get(value)

    def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        copy = copy_node(node, inputs, **{key: rebuild(inner, visit) for key, inner in node.regions.items()})
        if is_fixed := fixed.issuperset(node.inputs):
            fixed.update(node.outputs)
        if node.op is ops.constant and node.output.rank == 1:  # the sums that carry a row's offset past a product
            codes = summed.get(node.attrs["value"].tobytes())
            fitted = None if codes is None else _fitted(codes, weights)
            return copy if fitted is None else [ops.constant(fitted.sum(0), node.output.dtype)]
        if node.op is ops.round_blocks:
            return inputs
        if node.op not in _ON_CODES:
            return copy
        if node.op is ops.dequantize and is_fixed and (weight := _original(node, weights)) is not None:
            return [ops.constant(weight, node.output.dtype)]
        count = len(inputs) if node.op in (ops.add, ops.sub, ops.matmul, ops.conv, ops.concat, ops.pad) else 1
        found = [fraction(value) for value in node.inputs[:count]]
        if node.op is not ops.quantize and not any(found):
            return copy
        operands = [*(x or ops.cast(given, F64) for x, given in zip(found, inputs)), *inputs[count:]]
        if node.op in (ops.quantize, ops.dequantize):  # a zero point may have been computed too
            operands[2:] = [fractions.get(value, given) for value, given in zip(node.inputs[2:], inputs[2:])]
        if node.op is ops.quantize:
            result = _steps(node, operands, ceilings)
        elif node.op is ops.cast:
            result = operands[0]
        elif node.op is ops.dequantize:
            result = _scaled(node, *operands)
        else:
            (result,) = current().emit(node.op, operands, **{k: v for k, v in node.attrs.items() if k != "accumulator"})
        if node.output.dtype in FLOATS:
            return [ops.cast(result, node.output.dtype)]
        fractions[node.output] = result
        return copy

    return graph.with_body(rebuild(graph.body, visit).pruned())


def _matrices_of_codes(graph: Graph) -> Iterator[Array]:
    arrays = (node.attrs["value"] for node in graph.body.walk() if node.op is ops.constant)
    return (array for array in arrays if array.dtype == I8 and array.ndim == 2)


def _parameters(node: Node, x: Value, *parameters: Value) -> list[Value]:
    given = [ops.cast(aligned(p, x, node.attrs["axis"], node.attrs["blocks"]), F64) for p in parameters]
    return [*given, ops.scalar(0, F64)][:2]


def _steps(node: Node, operands: Sequence[Value], ceilings: Sequence[float]) -> Value:
    """`quantize`, which clamps only where it may have replaced a ReLU, with or without a ceiling."""
    x, (scale, zero_point) = operands[0], _parameters(node, *operands)
    scale = 1 / scale if node.attrs["reciprocal"] else scale
    low, high = node.attrs["limits"] or extremes(node.output.dtype)
    zeros, steps = evaluate(zero_point), evaluate(scale)
    if zeros is not None and steps is not None and (zeros == low).all():
        above = [ceiling for ceiling in ceilings if ceiling >= (high - low - 1) * steps.max()]
        x = ops.clip(x, 0, min(above, default=None))
    return x / scale + zero_point


def _scaled(node: Node, x: Value, *parameters: Value) -> Value:
    """`dequantize`. Zero points cancel first, since beside an attention mask all else is a tiny part of a step."""
    scale, zero_point = _parameters(node, x, *parameters)
    if total := x.made_by(ops.add):
        return (total.inputs[0] + (total.inputs[1] - zero_point)) * scale
    return (x - zero_point) * scale


def _alike(array: Array, weights: Sequence[Array]) -> Iterator[Array]:
    """The weights that have the array's size, in each layout that it may have given them."""
    for weight in weights:
        if weight.size == array.size > 0:
            yield weight.reshape(array.shape)
            if weight.ndim == 2:
                yield weight.T.reshape(array.shape) if weight.T.shape != array.shape else weight.T


def _probes(array: Array) -> Array:
    return array.flat[np.arange(min(array.size, _PROBES)) * 1_000_003 % array.size].astype(F64)


def _original(node: Node, weights: Sequence[Array]) -> Array | None:
    """The weight that is within a step of a dequantized constant."""
    if (rounded := evaluate(node.output)) is None:
        return None
    step = evaluate(
        aligned(ops.constant(evaluate(node.inputs[1])), node.output, node.attrs["axis"], node.attrs["blocks"])
    )
    with np.errstate(all="ignore"):
        best = min(_alike(rounded, weights), key=lambda x: abs(_probes(x) - _probes(rounded)).sum(), default=None)
        is_near = (
            best is not None and step is not None and (abs(best.astype(F32) - rounded) <= _FURTHEST * abs(step)).all()
        )
    return best if is_near else None


def _fitted(codes: Array, weights: Sequence[Array]) -> Array | None:
    """A weight in the units of `codes`, by least squares: for the whole, or for each row or column."""
    with np.errstate(all="ignore"):

        def likeness(weight: Array) -> float:
            x, y = (probes - probes.mean() for probes in (_probes(weight), _probes(codes)))
            return float(np.nan_to_num(x @ y / np.sqrt(x @ x)))

        if (best := max(_alike(codes, weights), key=likeness, default=None)) is None:
            return None
        for axes in (None, tuple(range(codes.ndim - 1)), tuple(range(1, codes.ndim))):
            total, largest = (cast(_Function, partial(f, axis=axes, keepdims=True)) for f in (np.sum, np.max))
            x = best - best.mean(axes, F64, keepdims=True)
            slope = np.nan_to_num(total(x * codes) / total(x * x))
            zero_point = np.rint((codes - best * slope).mean(axes, keepdims=True))
            steps = codes - zero_point
            # Most quantisers give the largest weight the last code, and then this slope is exact.
            exact = np.nan_to_num(largest(abs(steps)) / largest(abs(best)))
            is_exact = largest(abs(best * exact - steps)) < 0.501
            slope = np.where(is_exact, exact, np.nan_to_num(total(best * steps) / total(best * best)))
            if (abs(best * slope - steps) <= _FURTHEST).all():
                return np.asarray(best * slope + zero_point)
    return None
