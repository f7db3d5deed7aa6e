"""Primitives in terms of other primitives, for dialects that lack them.

A substitute takes the node and its operands, and gives the results, or None if it does not apply. An operation's
substitutes are tried in order, until one leads to operations that the dialect has.
"""

from graphweld.formats.writing.substitutes import arithmetic, control, tensors  # noqa: F401
from graphweld.formats.writing.substitutes.table import substitutes

__all__ = ["substitutes"]
