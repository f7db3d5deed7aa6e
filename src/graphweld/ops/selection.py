"""Keeping the elements that a mask selects."""

from __future__ import annotations

from graphweld.ir import Value
from graphweld.ir.types import I64
from graphweld.ops.composite import composite
from graphweld.ops.elementwise import cast, select
from graphweld.ops.indexing import indices_along, positions, scatter
from graphweld.ops.reductions import cumulate, reduce
from graphweld.ops.samples import Sample, bools
from graphweld.ops.sources import full
from graphweld.ops.views import narrow


@composite(Sample(bools(2, 37)), Sample(bools(0)))
def compact(mask: Value) -> tuple[Value, Value]:
    """Along the last axis: the positions where `mask` holds, in order and followed by zeros, and how many they are."""
    *rows, size = mask.shape
    ones = cast(mask, I64)
    slots = select(mask, cumulate(ones, "sum", -1) - 1, size)  # the others go to a spare slot at the end
    found = scatter(full((*rows, size + 1), 0, I64), indices_along(slots, -1), positions(mask.shape, -1))
    return narrow(found, -1, 0, size), reduce(ones, "sum", -1)
