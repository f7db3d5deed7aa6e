"""Common subexpression elimination: the rewriter builds a node only if it has none with the same identity.

>>> show(lambda x: ops.tanh(x + 1) * ops.tanh(1 + x))
before: mul(tanh(add(x, 1)), tanh(add(1, x)))
after:  mul(a, a) where a = tanh(add(x, 1))
"""

from __future__ import annotations

from collections.abc import Hashable

from graphweld import ops
from graphweld.constants import is_large
from graphweld.ir import Node

_COMMUTATIVE = (ops.add, ops.mul, ops.equal, ops.not_equal, ops.bit_and, ops.bit_or, ops.bit_xor)


def identity(node: Node) -> Hashable | None:
    """Equal for nodes that are sure to give the same results. None for a node that must run each time."""
    op, attrs = node.op, node.attrs
    if op is ops.constant:
        array = attrs["value"]
        # Reading a weight to hash it would cost more than all the rewrites together.
        content = (array.__array_interface__["data"][0], array.strides) if is_large(array) else array.tobytes()
        return op, attrs["name"], array.dtype, array.shape, content
    if op in _COMMUTATIVE:
        return op, frozenset(node.inputs)
    if op.has_effect or not op.is_repeatable or node.regions:
        return None
    # A composite's attributes may be floats, of which 0.0 and -0.0 compare equal.
    return op, node.inputs, tuple(attrs.items()), isinstance(op, ops.Composite) and repr(attrs)
