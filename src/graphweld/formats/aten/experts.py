"""What a mixture of experts needs: counting each expert's tokens, and multiplying them by its matrix."""

from __future__ import annotations

from typing import Any

from graphweld import ops
from graphweld.errors import GraphError, UnsupportedError
from graphweld.formats import common
from graphweld.formats.aten.table import row
from graphweld.ir import Value
from graphweld.ir.types import FLOATS, I64


@row()
def histc(self: Value, bins: int = 100, min: float = 0, max: float = 0) -> Value:
    """Equal bounds stand for the data's own. Elements outside the bounds are not counted."""
    if bins <= 0 or min > max or self.dtype not in FLOATS:
        raise GraphError(f"cannot count {self.type} in {bins} bins from {min} to {max}")
    x = ops.reshape(self, [-1])
    low, high = ops.scalar(min, x.dtype), ops.scalar(max, x.dtype)
    if min == max and x.shape != (0,):
        low, high = ops.reduce(x, "min"), ops.reduce(x, "max")
        ops.check(high - low < float("inf"), "histc needs finite data, or else its bounds")
    is_point = ops.equal(low, high)
    low, high = ops.select(is_point, low - 1, low), ops.select(is_point, high + 1, high)
    inside = (x >= low) & (x <= high)
    places = ops.minimum(ops.cast(ops.select(inside, (x - low) * bins / (high - low), 0), I64), bins - 1)
    return ops.cast(ops.scatter(ops.full([bins], 0, I64), [places], ops.cast(inside, I64), "sum"), self.dtype)


@row("_grouped_mm", "transformers.grouped_mm_fallback")
def grouped_mm(self: Value, mat2: Value, offs: Value | None = None, bias: None = None, out_dtype: Any = None) -> Value:
    """Rows `offs[i - 1]:offs[i]` are multiplied by `mat2[i]`. Rows after the last group give zeros."""
    if offs is None:
        return self @ mat2
    if (self.rank, mat2.rank) != (2, 3):
        problem = f"only rows can be grouped, and the operands are {self.type} and {mat2.type}"
        raise UnsupportedError(problem, remedy="Use one `mm` for each group.")

    ends = ops.cast(offs, I64)
    starts = ops.narrow(ops.pad(ends, [(1, 0)]), 0, 0, ends.shape[0])
    (busy,) = common.nonzero(ends > starts)  # while decoding, most experts are idle and stay unread

    def group(_: Value, carried: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        # The product is transposed, since layers store their matrices that way and a left operand needs no packing.
        start, end, matrix = (ops.gather(x, rows) for x in (starts, ends, ops.swap_axes(mat2)))
        places = ops.iota(ops.define_size(end - start, self.shape[0])) + start
        product = ops.swap_axes(matrix @ ops.swap_axes(ops.gather(self, [places])))
        return [ops.scatter(carried[0], [places], product)], []

    (result,), _ = ops.scan(group, busy.shape[0], [ops.full([self.shape[0], mat2.shape[2]], 0, self.dtype)], [busy])
    return result
