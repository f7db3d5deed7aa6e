"""Dead branch elimination: a branch on a constant becomes the arm that it takes.

>>> show(lambda x: ops.branch(ops.constant(2) < 3, lambda: [ops.exp(x)], lambda: [ops.log(x)]))
before: branch(less(2, 3), x, {exp(p0)}, {log(p0)})
after:  exp(x)
"""

from __future__ import annotations

from collections.abc import Sequence

from graphweld import ops
from graphweld.constants import splat_value
from graphweld.ir import Node, Value
from graphweld.ir.copying import inline
from graphweld.passes.rewriter import Rules

RULES = Rules()


@RULES.on(ops.branch)
def take_known_arm(node: Node) -> Sequence[Value] | None:
    flag = splat_value(node.inputs[0])
    return None if flag is None else inline(node.attrs["then" if flag else "otherwise"], node.inputs[1:])
