"""The table that every family adds its rules to.

A rule takes a node's inputs in order and its attributes by name, so an attribute that a later opset made an input needs
no second rule. It may also name `opset`, and `outputs` for how many are wanted. Several results are a tuple.
"""

from collections.abc import Callable
from typing import Any

from graphweld.formats.tables import Table

OPERATIONS = Table()
rule, rule_each = OPERATIONS.rule, OPERATIONS.rule_each

Subgraph = Callable[..., list[Any]]  # builds a graph attribute on the given inputs, and returns its outputs
