"""The GPU's kernel as plain data: a formula, and how each of its axes is cut into tiles.

Beyond what fusion makes, a formula here may have a reduction of the kind "dot", whose two arguments are multiplied on
the way. A store is made only where the guards of an "after" term that it names hold.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from graphweld.fusion.formula import Formula, Term
from graphweld.fusion.indices import Axis

DOWN, ACROSS = 0, 1


class Tile(NamedTuple):
    """Every value in a kernel is a scalar or a matrix, and each axis runs down such matrices or across them."""

    axis: Axis
    size: int  # 1 takes a scalar at a time
    side: int = DOWN
    is_spread: bool = True  # over the programs of the grid. Otherwise each program loops over the axis


@dataclass(frozen=True)
class Tiled:
    formula: Formula
    tiles: tuple[Tile, ...]  # of those that are spread, the last varies fastest
    warps: int = 4
    stages: int = 1  # of a loop's pipeline through shared memory
    has_tf32: bool = False  # products of float32 may round their operands to 11 bits
    needs_success: bool = False  # it overwrites an input, and so does nothing after another kernel has failed


def is_dot(term: Term) -> bool:
    return term.op == "reduction" and term.detail.kind == "dot"
