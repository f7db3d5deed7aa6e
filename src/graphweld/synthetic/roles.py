"""What a tensor's uses say about it: that it is a weight, a scale or a bias, must be positive, or is an index."""

from __future__ import annotations

import enum
from collections.abc import Iterator

import numpy as np

from graphweld import ops
from graphweld.ir.nodes import with_sizes
from graphweld.ir.types import BOOL, FLOATS, INTEGERS
from graphweld.ops.arithmetic import Arithmetic
from graphweld.synthetic.dataflow import VIEWS, Dataflow, Step, Tensor

_CARRY_SIGN = (*VIEWS, ops.concat, ops.add, ops.mul, ops.div, ops.minimum, ops.reduce, ops.pool, ops.cumulate)
_CARRY_INDEX = (*VIEWS, ops.concat, ops.select, ops.maximum, ops.abs, ops.floor, ops.trunc, ops.round, ops.ceil)
_HUGE = 1000  # added to a score with this weight, a number only switches it off


class Role(enum.IntEnum):
    """Of a tensor's several uses, the later role wins."""

    BIAS = enum.auto()
    DATA = enum.auto()
    MASK = enum.auto()
    SCALE = enum.auto()
    WEIGHT = enum.auto()


def role_of(leaf: Tensor) -> Role:
    """The role of an input or a missing constant."""
    return max((_role_in(leaf, step, at) for step, at in _real_uses(leaf)), default=Role.DATA)


def _real_uses(leaf: Tensor) -> Iterator[tuple[Step, int]]:
    """The steps that compute with the leaf's values, however those were moved about before."""
    pending, seen = [leaf], {leaf}
    while pending:
        for step, at in pending.pop().uses:
            if step.op not in (*VIEWS, ops.concat) or step.outputs[0].dtype == BOOL:
                yield step, at
            elif step.outputs[0] not in seen:
                seen.add(step.outputs[0])
                pending.append(step.outputs[0])


def _role_in(leaf: Tensor, step: Step, at: int) -> Role:
    if leaf.dtype.itemsize == 1 and not leaf.varies and step.op is ops.sub and at == 1:
        return Role.BIAS  # a zero point
    if leaf.dtype not in FLOATS:
        return Role.MASK if step.outputs and step.outputs[0].dtype not in INTEGERS else Role.DATA
    if step.op in (ops.matmul, ops.conv):
        return Role.WEIGHT if _is_weight(step, at) else Role.DATA
    # Traced graphs take their parameters as inputs. What sets those apart is that they are broadcast.
    if step.outputs and (not leaf.varies or len(leaf.shape) < len(step.outputs[0].shape)):
        if step.op is ops.mul:
            return Role.SCALE
        if step.op in (ops.add, ops.sub):
            return Role.BIAS
    return Role.DATA


def _is_weight(step: Step, at: int) -> bool:
    """Of a product's two operands, the weight is the constant one, then the one not computed, then the second."""

    def claim(position: int) -> tuple[bool, bool, int]:
        base = step.inputs[position].base
        return not base.varies, base.maker is None or base.maker.op in (ops.missing, ops.concat), position

    return claim(at) > claim(1 - at)


def masks(flow: Dataflow) -> set[Tensor]:
    """The inputs that must be 0 or 1: those named so, and those whose complement switches scores off."""
    return {
        leaf for name, leaf in flow.inputs.items() if "mask" in name.lower() or _switches_off(leaf, complemented=False)
    }


def _switches_off(tensor: Tensor, *, complemented: bool) -> bool:
    """Whether it meets `(1 - m) * huge`, `m * -huge`, or a test of `1 - m`, or else only tests for 0 or 1."""
    tests = []
    for step, at in _real_uses(tensor):
        other = _number(step.inputs[1 - at]) if len(step.inputs) == 2 else None
        if step.op is ops.sub and other == 1 and not complemented and _switches_off(step.outputs[0], complemented=True):
            return True
        if step.op is ops.mul and other is not None and (-abs(other) if complemented else other) <= -_HUGE:
            return True
        tests.append(step.op is ops.cast or (step.op in (ops.equal, ops.not_equal) and other in (0, 1)))
    return any(tests) and (complemented or all(tests))


def _number(tensor: Tensor) -> float | None:
    constant = tensor.base.made_by(ops.constant)
    return float(constant.attrs["value"].item()) if constant and constant.attrs["value"].size == 1 else None


def compressed_parts(weight: Tensor) -> set[Tensor]:
    """The missing palettes or scales to which a constant is proportional."""
    step = weight.base.maker
    if weight.varies or step is None or weight.base.dtype not in FLOATS:
        return set()
    if step.op is ops.mul:
        return compressed_parts(step.inputs[1]) or compressed_parts(step.inputs[0])
    sources = {ops.concat: step.inputs, ops.gather: step.inputs[:1]}.get(step.op, ())
    return {weight.base} if step.op is ops.missing else set().union(*map(compressed_parts, sources))


def positives(flow: Dataflow) -> set[Tensor]:
    """The tensors whose sign reaches a root, a logarithm or a divisor."""
    found: set[Tensor] = set()
    for step in reversed(flow.steps):
        if step.op is ops.pow:
            found.update(() if _is_whole(step.inputs[1]) else step.inputs[:1])
        elif isinstance(step.op, Arithmetic) and step.op.domain[0] >= 0:
            found.add(step.inputs[-1])
        if not found.isdisjoint(step.outputs):
            if step.op in _CARRY_SIGN and not _is_square(step):
                found.update(step.inputs)
            elif step.op is ops.sub and any(tensor.base.made_by(ops.constant) for tensor in step.inputs):
                found.update(step.inputs)  # as in 1 - beta: positive stand-ins are also below 1
            elif step.op in (ops.matmul, ops.conv) and any(map(_is_magnitude, step.inputs)):
                found.update(step.inputs)  # as in the filter bank over a power spectrum
    return found


def _is_magnitude(tensor: Tensor) -> bool:
    """Whether the tensor is a power, an absolute value or a square, or a sum of such."""
    while step := tensor.base.made_by(ops.reduce, ops.add):
        tensor = step.inputs[0]
    step = tensor.base.maker
    return step is not None and (step.op in (ops.pow, ops.abs, ops.sqrt) or _is_square(step))


def _is_whole(tensor: Tensor) -> bool:
    constant = tensor.base.made_by(ops.constant)
    return constant is not None and bool(np.all(constant.attrs["value"] % 1 == 0))


def _is_square(step: Step) -> bool:
    """Whether the step is `x * x` or `(c * x) * x`, in any order."""
    if step.op is not ops.mul:
        return False
    a, b = (tensor.base for tensor in step.inputs)
    return a is b or a in _factors(b) or b in _factors(a)


def _factors(tensor: Tensor) -> list[Tensor]:
    return [factor.base for factor in step.inputs] if (step := tensor.made_by(ops.mul)) else []


def index_limits(flow: Dataflow) -> dict[Tensor, int]:
    """For each tensor that reaches an index, an n such that its values 0..n-1 keep that index in range."""
    limits: dict[Tensor, int] = {}
    for step in reversed(flow.steps):
        for tensor, limit in _limits_of_operands(step, limits, flow):
            if tensor.dtype in INTEGERS:
                limit = min(limit, int(np.iinfo(tensor.dtype).max) + 1)
            elif tensor.dtype in FLOATS:
                limit = min(limit, 256 ** (tensor.dtype.itemsize - 1))  # whole numbers are exact this far
            if limit > 0 and tensor.dtype != BOOL:
                limits[tensor] = min(limit, limits.get(tensor, limit))
    return limits


def _limits_of_operands(step: Step, limits: dict[Tensor, int], flow: Dataflow) -> Iterator[tuple[Tensor, int]]:
    op, inputs = step.op, step.inputs
    if op in (ops.gather, ops.scatter):
        yield from zip(inputs[1 if op is ops.gather else 2 :], inputs[0].shape)
    if op is ops.define_size and isinstance(bound := with_sizes(step.attrs["bound"], flow.sizes), int):
        yield inputs[0], bound + 1
    if not step.outputs or (limit := limits.get(step.outputs[0])) is None:
        return
    if op in _CARRY_INDEX or (op is ops.reduce and step.attrs["kind"] != "sum"):
        yield from ((tensor, limit) for tensor in inputs)
    elif op in (ops.gather, ops.sub, ops.div):
        yield inputs[0], limit
    elif op in (ops.reduce, ops.cumulate):
        terms = inputs[0].shape[step.attrs["axis"]] if op is ops.cumulate else inputs[0].size // step.outputs[0].size
        yield inputs[0], (limit - 1) // max(terms, 1) + 1
    elif op in (ops.add, ops.mul):
        for tensor, other in (inputs, inputs[::-1]):
            most = _largest(other, flow)
            if op is ops.add:  # adding the whole size leaves no room: that arm only wraps negative indices
                yield tensor, (limit + 1) // 2 if most is None else limit - most
            else:
                yield tensor, int(limit**0.5) if most is None else (limit - 1) // max(most, 1) + 1


def _largest(tensor: Tensor, flow: Dataflow) -> int | None:
    """The largest element, where it is known before the run."""
    if step := tensor.base.made_by(ops.constant):
        return int(np.nan_to_num(step.attrs["value"].max(initial=0)))
    step = tensor.base.made_by(ops.iota, ops.size_value)
    if step and isinstance(size := with_sizes(step.attrs["size"], flow.sizes), int):
        return size - (step.op is ops.iota)
    return None
