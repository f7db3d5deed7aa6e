"""The kernels that no formula can express: running totals, sorting, and non-maximum suppression."""

from __future__ import annotations

from typing import Any

from graphweld.backends.cuda.codegen import arithmetic
from graphweld.backends.cuda.codegen.source import INDEX, Function, Source, Var
from graphweld.backends.cuda.schedule.sorting import RUN
from graphweld.backends.cuda.schedule.tiles import power_of_two
from graphweld.fusion.indices import ample
from graphweld.fusion.steps import Opaque
from graphweld.ir import Dim, DType, TensorType, dims
from graphweld.ir.types import BOOL, F64, FLOATS, I32, U8
from graphweld.ops.reductions import identity

_TILE = 1024  # elements
_RIVALS = 32  # that a run's elements are compared with at a time


def emit(kernel: Opaque, operands: int) -> Source:
    code, attrs = Function(operands), dict(kernel.attrs)
    code.operand(kernel.types[0].size + _TILE)  # which bounds every offset
    name = "merge" if attrs.get("before") else kernel.op.name
    generate: Any = {"cumulate": _cumulate, "top_k": _sort_runs, "merge": _merge_runs, "suppress": _suppress}[name]
    return code.finish(name, generate(code, kernel.types[0], **attrs))


def _stored(dtype: DType) -> DType:
    """Flags are sorted and combined as the bytes that they are in memory."""
    return U8 if dtype == BOOL else dtype


def _cumulate(code: Function, x: TensorType, kind: str, axis: int) -> Dim:
    length, inner, dtype = x.shape[axis], dims.product(x.shape[axis + 1 :]), _stored(x.dtype)
    lines = dims.product(x.shape[:axis]) * inner
    width = min(power_of_two(ample(length)), _TILE if inner == 1 else _TILE // 32)
    height = min(power_of_two(ample(lines)), _TILE // width)
    wide = F64 if kind == "sum" and dtype in FLOATS else I32 if dtype.itemsize < 4 else dtype
    count, apart, nothing = code.index(length), code.index(inner), identity(kind, dtype)
    code.put(
        f"line = tl.program_id(0).to({INDEX}) * {height} + tl.arange(0, {height})[:, None]",
        f"lane = tl.arange(0, {width})[None, :]",
        f"start = line // {apart} * {count} * {apart} + line % {apart}",
        f"carried = {arithmetic.literal(nothing, wide, (height, 1))}",
        f"for first in range(0, {count}, {width}):",
        f"    places = start + (first + lane) * {apart}",
        f"    mask = (line < {code.index(lines)}) & (first + lane < {count})",
        f"    loaded = tl.load(p0 + places, mask, {arithmetic.literal(nothing, dtype)})",
        f"    values = scan({arithmetic.cast('loaded', dtype, wide)}, {kind!r})",
        f"    totals = {arithmetic.apply(arithmetic.COMBINERS[kind], wide, 'carried', 'values')}",
        f"    tl.store(p1 + places, {arithmetic.cast('totals', wide, dtype)}, mask)",
        f"    carried = reduce(tl.where(lane == {width - 1}, totals, {arithmetic.literal(0, wide)}), 'sum')",
    )
    return dims.ceil_div(lines, height)


def _precedes(a: str, b: str, is_earlier: str, dtype: DType, largest: bool) -> str:
    """Whether `a` is sorted before `b`. NaN is the largest, and equal values keep their order."""

    def beats(a: str, b: str) -> str:
        low, high = (b, a) if largest else (a, b)
        return f"({low} < {high})" + f" | ({high} != {high}) & ({low} == {low})" * (dtype in FLOATS)

    return f"({beats(a, b)}) | ({is_earlier}) & (({beats(b, a)}) == 0)"


def _open_run(code: Function, x: TensorType) -> tuple[int, Var, Dim]:
    """Gives each program one run of one row. Returns a run's size, the rows' length, and the count of programs."""
    size = min(power_of_two(ample(x.shape[-1])), RUN) if isinstance(x.shape[-1], int) else RUN
    runs, length = dims.ceil_div(x.shape[-1], size), code.index(x.shape[-1])
    code.put(
        f"row = tl.program_id(0).to({INDEX}) // {code.index(runs)}",
        f"first = tl.program_id(0).to({INDEX}) % {code.index(runs)} * {size}",
        f"own = first + tl.arange(0, {size})[:, None]",
    )
    return size, length, dims.product(x.shape[:-1]) * runs


def _sort_runs(code: Function, x: TensorType, k: Dim, largest: bool, before: None, after: int | None) -> Dim:
    """An element's place is the count of those that precede it. Only a run's first k are kept."""
    (size, length, programs), kept = _open_run(code, x), code.index(k)
    rivals, start = min(size, _RIVALS), f"row * {length} + first" if after else f"row * {kept}"
    code.put(
        f"value = tl.load(p0 + row * {length} + own, own < {length})",
        f"rank = tl.full(({size}, 1), 0, tl.int32)",
        f"for others in range(first, tl.minimum(first + {size}, {length}), {rivals}):",
        f"    other = others + tl.arange(0, {rivals})[None, :]",
        f"    rival = tl.load(p0 + row * {length} + other, other < {length})",
        f"    precedes = {_precedes('rival', 'value', 'other < own', x.dtype, largest)}",
        f"    rank += reduce((precedes & (other < {length})).to(tl.int32), 'sum')",
        f"is_kept = (own < {length}) & (rank < {kept})",
        f"tl.store(p1 + {start} + rank, value, is_kept)",
        f"tl.store(p2 + {start} + rank, own.to(tl.int64), is_kept)",
    )
    return programs


def _merge_runs(code: Function, x: TensorType, k: Dim, largest: bool, before: int, after: int | None) -> Dim:
    """From sorted runs of one length to longer ones, or to the result.

    A binary search of each other run tells how many of its elements precede.
    """
    (size, length, programs), kept = _open_run(code, x), code.index(k)
    halvings = (min(before, k) if isinstance(k, int) else before).bit_length()
    code.operand(x.size + (after or before))
    start, end = (f"first // {after} * {after}", f"tl.minimum(start + {after}, {length})") if after else (0, length)
    code.put(
        f"mine = first // {before} * {before}",
        f"if first - mine < {kept}:",
        f"    is_kept = (own < {length}) & (own - mine < {kept})",
        f"    value = tl.load(p0 + row * {length} + own, is_kept)",
        "    rank = own - mine",
        f"    start = {start}",
        f"    for other in range(start, {end}, {before}):",
        f"        count = tl.where(other == mine, 0, tl.minimum(tl.minimum({length} - other, {before}), {kept}))",
        f"        found = tl.full(({size}, 1), 0, {INDEX})",
        f"        for halving in range({halvings}):",
        f"            probe = found + ({1 << halvings >> 1} >> halving)",
        f"            is_inside = is_kept & (rank < {kept}) & (probe <= count)",
        f"            rival = tl.load(p0 + row * {length} + other + probe - 1, is_inside)",
        f"            precedes = {_precedes('rival', 'value', 'other < mine', x.dtype, largest)}",
        "            found = tl.where(is_inside & precedes, probe, found)",
        "        rank += found",
        f"    is_kept = is_kept & (rank < {kept})",
        f"    place = row * {length if after else kept} + start + rank",
        "    tl.store(p2 + place, value, is_kept)",
        f"    tl.store(p3 + place, tl.load(p1 + row * {length} + own, is_kept), is_kept)",
    )
    return programs


def _suppress(code: Function, boxes: TensorType, inclusive: bool) -> Dim:
    """One program takes an image. The result's flags tell its threads which boxes are still alive."""
    (images, length, _), dtype = boxes.shape, boxes.dtype
    count, size = code.index(length), min(power_of_two(ample(length)), _TILE)

    def side(at: int) -> str:
        end, start = (arithmetic.apply(op, dtype, f"b{n}", f"c{n}") for op, n in (("minimum", at + 2), ("maximum", at)))
        return arithmetic.apply("maximum", dtype, f"{end} - {start}", arithmetic.literal(0, dtype))

    code.put(
        f"image = tl.program_id(0).to({INDEX}) * {count}",
        f"end = image + {count}",
        "threshold = tl.load(p3)",
        f"for first in range(image, end, {size}):",
        f"    every = first + tl.arange(0, {size})",
        "    tl.store(p4 + every, tl.load(p2 + every, every < end), every < end)",
        "tl.debug_barrier()",
        "for best in range(image, end):",
        "    if tl.load(p4 + best, volatile=True) != 0:",
        *(f"        b{at} = tl.load(p0 + best * 4 + {at})" for at in range(4)),
        f"        for start in range(best + 1, end, {size}):",
        f"            later = start + tl.arange(0, {size})",
        "            mask = later < end",
        *(f"            c{at} = tl.load(p0 + later * 4 + {at}, mask)" for at in range(4)),
        f"            overlap = {side(0)} * {side(1)}",
        "            union = (b2 - b0) * (b3 - b1) + (c2 - c0) * (c3 - c1) - overlap",
        f"            ratio = tl.where(union > 0, libdevice.div_rn(overlap, union), {arithmetic.literal(0, dtype)})",
        f"            is_close = ratio {'>=' if inclusive else '>'} threshold",
        "            falls = mask & is_close & (tl.load(p1 + later, mask) == tl.load(p1 + best))",
        f"            tl.store(p4 + later, tl.full(({size},), 0, tl.uint8), falls)",
        "        tl.debug_barrier()",
    )
    return images
