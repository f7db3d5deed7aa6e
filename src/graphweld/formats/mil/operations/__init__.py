"""MIL's operations, one family to a file. Arguments have Core ML's names and defaults."""

from graphweld.formats.mil.operations import arithmetic, layers, shapes, storage  # noqa: F401
from graphweld.formats.mil.operations.table import OPERATIONS

__all__ = ["OPERATIONS"]
