"""The table that every family adds its rules to.

A rule takes a node's inputs in order and its attributes by name, so an attribute that a later opset made an input needs
no second rule. It may also name `opset`, and `outputs` for how many are wanted. Several results are a tuple.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from graphweld.formats.tables import Rule, Table

OPERATIONS = Table()
rule = OPERATIONS.rule

Subgraph = Callable[..., list[Any]]  # builds a graph attribute on the given inputs, and returns its outputs


def rule_each(shared: Rule, variants: Mapping[str, Any]) -> None:
    """Registers one rule under several names, each with its own first argument."""
    for name, variant in variants.items():
        rule(name)(functools.partial(shared, variant))
