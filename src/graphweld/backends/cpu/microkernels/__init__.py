"""The innermost loops of GEMMs. One function serves every GEMM with the same tile.

Each takes a table with a pointer for each tap and row of the lhs, and leaves its sums in a small tile in memory, where
the epilogue finds them. A new dot instruction is a row in `table` and a function in `dots`.
"""

from graphweld.backends.cpu.microkernels.dot_products import DOT_SIDE
from graphweld.backends.cpu.microkernels.interface import MOST_ROWS, Microkernel, Packing, Tile
from graphweld.backends.cpu.microkernels.table import Problem, find_microkernel

__all__ = ["DOT_SIDE", "MOST_ROWS", "Microkernel", "Packing", "Problem", "Tile", "find_microkernel"]
