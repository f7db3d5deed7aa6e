"""The range from which to draw each input and missing constant.

A fixed rule such as 1 / sqrt(fan-in) lets a deep network fade away, or double at every residual block. So a small
sample of typical values is carried through the graph in place of each tensor, and every weight is scaled for the
magnitude that really reaches it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphweld import ops
from graphweld.ir import Array
from graphweld.ir.types import BOOL, FLOATS
from graphweld.synthetic.dataflow import VIEWS, Dataflow, Step, Tensor
from graphweld.synthetic.roles import Role, compressed_parts, index_limits, masks, positives, role_of

_SAMPLE = 2048  # estimates a magnitude to about 2%
_UNIT = math.sqrt(3)  # uniform values between this and its negative have variance 1
_LARGEST_GAIN = 16  # an estimate further from 1 than this is more likely wrong than the graph is
_MOST_RIVALS = 32  # a maximum over more values than this hardly grows


class Range(NamedTuple):
    """Uniform from `low` up to, but without, `high`. A mask is 0 or 1, and mostly 1. A palette's mean is 0."""

    low: float
    high: float
    whole: bool = False
    mask: bool = False
    palette: bool = False

    def times(self, factor: float) -> Range:
        return self._replace(low=self.low * factor, high=self.high * factor)


_MASK = Range(0, 2, whole=True, mask=True)
_POSITIVE = Range(0.5, 0.95)
_FLOAT_RANGES = {
    Role.BIAS: Range(-0.1, 0.1),
    Role.DATA: Range(-_UNIT, _UNIT),
    Role.SCALE: Range(0.75, 1.25),
    Role.WEIGHT: Range(-_UNIT, _UNIT),
}


def choose_ranges(flow: Dataflow) -> dict[Tensor, Range]:
    limits, positive = index_limits(flow), positives(flow)
    roles = {leaf: role_of(leaf) for leaf in (*flow.inputs.values(), *flow.missing.values())}
    ranges = {leaf: _usual_range(leaf, role, limits.get(leaf), leaf in positive) for leaf, role in roles.items()}
    ranges |= {leaf: _MASK for leaf in masks(flow) if limits.get(leaf) != 1}
    unscaled = {leaf: role for leaf, role in roles.items() if role >= Role.SCALE and not ranges[leaf].whole}
    with np.errstate(all="ignore"):
        gains = _Calibration(ranges, unscaled).run(flow.steps) if unscaled or flow.missing else {}
    palettes = {leaf for leaf in gains if roles[leaf] is Role.DATA and leaf not in positive}
    return {leaf: range.times(gains.get(leaf, 1))._replace(palette=leaf in palettes) for leaf, range in ranges.items()}


def _usual_range(leaf: Tensor, role: Role, limit: int | None, positive: bool) -> Range:
    if leaf.dtype == BOOL or limit == 2:
        return _MASK
    if limit is not None:
        return Range(int(positive and limit > 1), limit, whole=True)
    if leaf.dtype in FLOATS:
        return _POSITIVE if positive else _FLOAT_RANGES[role]
    if leaf.dtype.itemsize == 1 and role is Role.BIAS:
        middle = np.iinfo(leaf.dtype).min + 128
        return Range(middle - 1, middle + 1, whole=True)
    if leaf.dtype.itemsize == 1:  # pixels or quantised weights
        return Range(1 if positive else np.iinfo(leaf.dtype).min, np.iinfo(leaf.dtype).max + 1, whole=True)
    return _MASK if role is Role.MASK and not positive else Range(1, 5, whole=True)


class _Calibration:
    """Runs steps on samples, and finds the factor for each weight or scale at its first use."""

    def __init__(self, ranges: dict[Tensor, Range], unscaled: dict[Tensor, Role]) -> None:
        self.rng = np.random.default_rng(0)
        self.unscaled = unscaled
        self.gains: dict[Tensor, float] = {}
        self.settled: set[Tensor] = set()  # the leaves that a product has scaled
        self.samples: dict[Tensor, Array] = {
            leaf: self.rng.uniform(range.low, range.high, _SAMPLE) for leaf, range in ranges.items()
        }
        self.samples |= {leaf: np.floor(self.samples[leaf]) for leaf, range in ranges.items() if range.whole}

    def run(self, steps: Sequence[Step]) -> dict[Tensor, float]:
        for step in steps:
            if step.op is not ops.missing and step.op not in VIEWS:
                self._scale_operands(step)
                self.samples |= dict.fromkeys(step.outputs, self._result(step))
        return self.gains

    def _scale_operands(self, step: Step) -> None:
        role = {ops.matmul: Role.WEIGHT, ops.conv: Role.WEIGHT, ops.mul: Role.SCALE}.get(step.op)
        for operand, other in (step.inputs[::-1], step.inputs) if role else ():
            joined = operand.base.made_by(ops.concat)
            parts = [part.base for part in (joined.inputs if joined else [operand])]
            for leaf in parts:
                if self.unscaled.get(leaf) is role:
                    del self.unscaled[leaf]
                    self.gains[leaf] = _gain(step, _magnitude(self.samples[other.base]))
                    self.samples[leaf] = self.samples[leaf] * self.gains[leaf]
                    self.settled |= {leaf} if role is Role.WEIGHT else set()
            if joined:
                self.samples[operand.base] = self._result(joined)
            if role is Role.WEIGHT and other.varies:
                self._scale_compressed(step, operand, other)

    def _scale_compressed(self, step: Step, weight: Tensor, other: Tensor) -> None:
        if (parts := compressed_parts(weight)) and self.settled.isdisjoint(parts):
            factor = _gain(step, _magnitude(self.samples[other.base])) / _magnitude(self.samples[weight.base])
            self.gains |= {leaf: self.gains.get(leaf, 1) * factor for leaf in parts}
            self.samples[weight.base] = self.samples[weight.base] * factor
            self.settled |= parts

    def _result(self, step: Step) -> Array:
        op, operands = step.op, [self.samples[tensor.base] for tensor in step.inputs]
        if op is ops.constant and step.attrs["value"].size:
            values = step.attrs["value"]
            return values.flat[self.rng.integers(values.size, size=_SAMPLE)].astype(np.float64)
        if isinstance(op, ops.Elementwise) and step.inputs[-1].dtype in FLOATS and op is not ops.bitcast:
            return op.evaluate(*operands).astype(np.float64)
        if op in (ops.matmul, ops.conv):
            return self._noise() * math.sqrt(_fan_in(step)) * _magnitude(operands[0]) * _magnitude(operands[1])
        if op in (ops.reduce, ops.pool):
            count = math.prod(step.attrs.get("sizes") or [step.inputs[0].shape[axis] for axis in step.attrs["axes"]])
            return self._combined(operands[0], step.attrs["kind"], max(count, 1))
        if op is ops.concat:
            shares = np.cumsum([tensor.size or 1 for tensor in step.inputs])
            return np.stack(operands)[np.searchsorted(shares, self.rng.random(_SAMPLE) * shares[-1]), range(_SAMPLE)]
        if op is ops.size_value:
            return np.ones(_SAMPLE)
        return operands[0] if operands else self._noise()

    def _combined(self, sample: Array, kind: str, count: int) -> Array:
        if kind == "sum":
            return count * sample.mean() + math.sqrt(count) * sample.std() * self._noise()
        rivals = self.rng.choice(sample, (min(count, _MOST_RIVALS), _SAMPLE))
        return getattr(rivals, kind)(axis=0)

    def _noise(self) -> Array:
        return self.rng.standard_normal(_SAMPLE)


def _gain(step: Step, other: float) -> float:
    """The factor that brings the step's result to about 1, given the magnitude of its other operand."""
    if step.op is ops.mul:  # only a scale that undoes quantisation is far from 1
        return 1 / other if other > _LARGEST_GAIN else 1
    return 1 / (math.sqrt(_fan_in(step)) * max(other, 1 / _LARGEST_GAIN))


def _fan_in(step: Step) -> int:
    x, weight = step.inputs
    if step.op is ops.matmul:
        return max(x.shape[-1], 1)
    return max(weight.shape[1] * math.prod(map(min, weight.shape[2:], x.shape[2:])), 1)  # padding adds nothing


def _magnitude(sample: Array) -> float:
    """The root mean square, or 1 where that says nothing."""
    magnitude = math.sqrt(sample @ sample / sample.size)
    return magnitude if 0 < magnitude < math.inf else 1
