"""How many bytes a kernel must move: each element that it touches, counted once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from graphweld.backends.cpu.schedule.nests import LoopNest
from graphweld.backends.cpu.schedule.specs import SCALES, ZERO_POINTS, Blockwise, Kernel, TileFusion
from graphweld.fusion.buffers import Address, Buffer
from graphweld.fusion.formula import Formula
from graphweld.fusion.steps import Launch, Opaque
from graphweld.ir import Dim, dims


def traffic(launch: Launch, value: Callable[[Dim], int]) -> int:
    touched: dict[Buffer, int] = defaultdict(int)
    for number, elements in _accesses(launch.kernel, range(len(launch.operands))):
        if isinstance(operand := launch.operands[number], Address):
            touched[operand.buffer] += value(operand.buffer.size if elements is None else elements)
    return sum(min(count, value(buffer.size)) * buffer.dtype.itemsize for buffer, count in touched.items())


def _accesses(kernel: Kernel, numbers: Sequence[int]) -> Iterator[tuple[int, Dim | None]]:
    """An operand's number, and at most how many of its elements are touched. None is all of them."""
    if isinstance(kernel, Opaque):
        yield from ((number, None) for number in numbers)
    elif isinstance(kernel, TileFusion):
        for stage in kernel.stages:
            yield from (access for access in _accesses(stage.kernel, stage.operands) if access[0] in numbers)
    elif isinstance(kernel, LoopNest):
        yield from _in_formula(kernel.formula, numbers)
    else:
        runs = kernel.batch.extent * kernel.depth * dims.product(tap.extent for tap in kernel.taps)
        runs *= kernel.microkernel.depth_group if kernel.microkernel else 1
        is_blockwise = isinstance(kernel.method, Blockwise)
        yield numbers[0], None if kernel.method and not is_blockwise else runs * kernel.row.extent
        if isinstance(kernel.method, Blockwise):
            yield numbers[SCALES], None
            if not isinstance(kernel.method.zero_point, float):
                yield numbers[ZERO_POINTS], None
        if kernel.epilogue:
            yield numbers[1], None if kernel.method else runs * kernel.columns
        for _, formula in kernel.epilogue:
            yield from _in_formula(formula, numbers)


def _in_formula(formula: Formula, numbers: Sequence[int]) -> Iterator[tuple[int, Dim]]:
    for term, need in zip(formula.terms, formula.needs):
        if term.op == "load":
            yield numbers[term.operand], dims.product(formula.extents[name] for name in need)
    for store in formula.stores:
        yield numbers[store.operand], dims.product(axis.extent for axis in formula.axes)
