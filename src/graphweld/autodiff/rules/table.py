"""The table of derivatives."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from graphweld import ops
from graphweld.ir import Node, Op, Value

# `rule(node, at, g)` builds the cotangent of operand `at` from `g`, that of the node's first result. None is zero.
# Rules are made of ordinary operations, so they can be differentiated in turn.
Rule: TypeAlias = Callable[[Node, int, Value], Value | None]

RULES: dict[Op, Rule] = {}


def derivative(*subjects: Op) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(subjects, rule))
        return rule

    return register


def zeros_like(x: Value) -> Value:
    return ops.full(x.shape, 0, x.dtype)
