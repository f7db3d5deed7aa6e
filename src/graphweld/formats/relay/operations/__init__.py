"""Relay's operators, one family to a file. Attributes have TVM's names and defaults."""

from graphweld.formats.relay.operations import (  # noqa: F401
    anchors,
    arithmetic,
    images,
    indexing,
    layers,
    quantization,
    shapes,
    vision,
)
from graphweld.formats.relay.operations.table import OPERATIONS

__all__ = ["OPERATIONS"]
