"""The derivatives of the operations, one family to a file. A composite with no rule takes that of its decomposition."""

from graphweld.autodiff.rules import contractions, elementwise, indexing, layers, pooling, reductions, views
from graphweld.autodiff.rules.table import RULES

__all__ = ["RULES", "contractions", "elementwise", "indexing", "layers", "pooling", "reductions", "views"]
