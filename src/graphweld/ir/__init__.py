"""The graph: one pure, typed SSA form that every reader produces and every later stage consumes."""

from graphweld.ir.builder import Builder, current
from graphweld.ir.dims import Dim, Expr, symbol
from graphweld.ir.graph import Graph
from graphweld.ir.nodes import Node, Op, Region, Value
from graphweld.ir.types import Array, DType, Shape, TensorType
from graphweld.ir.verifier import verify

__all__ = [
    "Array",
    "Builder",
    "DType",
    "Dim",
    "Expr",
    "Graph",
    "Node",
    "Op",
    "Region",
    "Shape",
    "TensorType",
    "Value",
    "current",
    "symbol",
    "verify",
]
