"""Cast elimination: a chain of casts loses each step that changes no value. One that rounds or wraps stays.

>>> show(lambda x: ops.cast(ops.cast(ops.cast(ops.cast(x, F64), F32), F16), F32))
before: cast(cast(cast(cast(x))))
after:  cast(cast(x))
"""

from __future__ import annotations

import ml_dtypes

from graphweld import ops
from graphweld.ir import DType, Node, Value
from graphweld.ir.types import BOOL, FLOATS, INTEGERS, NARROW_FLOATS, extremes
from graphweld.passes.rewriter import Rules

RULES = Rules()


@RULES.on(ops.cast)
def skip_exact_step(node: Node) -> Value | None:
    inner = node.inputs[0].made_by(ops.cast)
    if inner is None:
        return None
    x, middle, target = inner.inputs[0], inner.output.dtype, node.output.dtype
    if not _holds(middle, x.dtype):
        return None
    if x.dtype in INTEGERS and middle in FLOATS and target in INTEGERS and not _holds(target, x.dtype):
        return None  # a float saturates where an integer wraps
    if target == x.dtype and target in NARROW_FLOATS and x.node and x.node.op not in _ROUNDED:
        return None  # under the default precision, this cast is what rounds the arithmetic before it
    return ops.cast(x, target)


_ROUNDED = (ops.cast, ops.bitcast, ops.constant, ops.missing)


@RULES.on(ops.bitcast)
def join_bitcasts(node: Node) -> Value | None:
    inner = node.inputs[0].made_by(ops.bitcast)
    if inner is None or inner.inputs[0].dtype in NARROW_FLOATS:  # reading its bits rounds a 16-bit float
        return None
    return ops.bitcast(inner.inputs[0], node.output.dtype)


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is a value of `wide`."""
    if narrow == BOOL or wide == BOOL:
        return narrow == BOOL
    if narrow in FLOATS:
        return wide in FLOATS and (wide == narrow or wide.itemsize > narrow.itemsize)
    low, high = extremes(narrow)
    if wide in FLOATS:
        return max(-low, high) <= 2 ** (ml_dtypes.finfo(wide).nmant + 1)
    return extremes(wide)[0] <= low and high <= extremes(wide)[1]
