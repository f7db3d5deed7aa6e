"""What a kernel is and what it costs, for `show` and `profile`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping

from graphweld.backends.cuda.schedule.specs import Tiled, is_dot
from graphweld.fusion.buffers import Address, Buffer
from graphweld.fusion.steps import Launch, Opaque
from graphweld.ir import Dim, DType, dims
from graphweld.ir.types import I8, NARROW_FLOATS

KINDS: tuple[Collection[DType] | None, ...] = None, {I8}, NARROW_FLOATS  # all operations, and two kinds of product


def describe(kernel: Tiled | Opaque) -> str:
    if isinstance(kernel, Opaque):
        return f"{kernel.op} of {', '.join(map(str, kernel.types))}"
    formula, tiles = kernel.formula, [tile for tile in kernel.tiles if tile.axis.extent != 1]
    dots = [formula.terms[term.args[0]].dtype for term in formula.terms if is_dot(term)]
    name = f"{'product' if len(dots) == 1 else 'attention'} of {dots[0]}" if dots else "loops"
    kinds = "".join(f", {reduction.kind}" for reduction in formula.reductions if reduction.kind != "dot")
    return f"{name} {[tile.axis.extent for tile in tiles]}{kinds}, tile {[tile.size for tile in tiles]}"


def arithmetic(kernel: Tiled | Opaque, kind: Collection[DType] | None) -> Dim:
    """Its operations on floats and in products, or those in products of some types. Each counts once."""
    total: Dim = 0
    if isinstance(kernel, Tiled):
        formula = kernel.formula
        for term, need in zip(formula.terms, formula.needs):
            axes = need.union(dict(term.detail.axes) if term.op == "reduction" else ())
            count = dims.product(formula.extents[name] for name in axes)
            if is_dot(term):
                total += 2 * count * (kind is None or formula.terms[term.args[0]].dtype in kind)
            elif kind is None and term.args and term.dtype.kind == "f" and term.op not in ("after", "cast", "select"):
                total += count
    return total


def traffic(launch: Launch, sizes: Mapping[str, int]) -> int:
    """The bytes that it must move. Each element that it touches counts once."""
    buffers = {at: x.buffer for at, x in enumerate(launch.operands) if isinstance(x, Address)}
    touched: Counter[Buffer] = Counter()
    if isinstance(launch.kernel, Tiled):
        formula = launch.kernel.formula
        accesses = [(term.operand, need) for term, need in zip(formula.terms, formula.needs) if term.op == "load"]
        accesses += [(store.operand, frozenset(formula.extents)) for store in formula.stores]
        for operand, need in accesses:
            touched[buffers[operand]] += dims.evaluate(dims.product(formula.extents[name] for name in need), sizes)
    counts = {buffer: dims.evaluate(buffer.size, sizes) for buffer in buffers.values()}
    return sum(min(touched.get(buffer, count), count) * buffer.dtype.itemsize for buffer, count in counts.items())
