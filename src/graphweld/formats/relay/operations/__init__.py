"""Relay's operators, one family to a file. Attributes have TVM's names and defaults."""

from graphweld.formats.relay.operations import anchors, arithmetic, indexing, layers, quantisation, shapes, vision  # noqa: F401
from graphweld.formats.relay.operations.table import OPERATIONS

__all__ = ["OPERATIONS"]
