"""The cache of keys or values that a decoder passes from call to call."""

from __future__ import annotations

from graphweld.errors import GraphError
from graphweld.ir import Dim, Value
from graphweld.ops.composite import composite
from graphweld.ops.elementwise import select
from graphweld.ops.indexing import positions, scatter
from graphweld.ops.samples import Sample, floats, ints
from graphweld.ops.views import pad, reshape


@composite(
    Sample(floats(2, 3, 4, 5), floats(2, 3, 2, 5), ints(2, low=0, high=5), length=6),
    Sample(floats(1, 2, 7, 19), floats(1, 2, 1, 19), ints(1, low=0, high=7), length=7),
)
def write_cache(past: Value, new: Value, starts: Value, *, length: Dim) -> Value:
    """A cache of [batch, heads, `length`, features]. Item b has `starts[b]` rows of `past`, then `new`, then zeros.

    It is one operation so that a stream can write the new rows in place.
    """
    if past.rank != 4 or new.rank != 4:
        raise GraphError(f"a cache and its new rows must have rank 4, not {past.type} and {new.type}")
    whole, rows = pad(past, [(0, 0), (0, 0), (0, length - past.shape[2]), (0, 0)]), new.shape[:3]
    kept = select(positions(whole.shape, 2) < reshape(starts, (rows[0], 1, 1, 1)), whole, 0)
    places = positions(rows, 2) + reshape(starts, (rows[0], 1, 1))
    return scatter(kept, [positions(rows, 0), positions(rows, 1), places], new)
