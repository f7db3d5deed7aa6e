"""The kernel for matrix products and convolutions.

for each batch, block of rows and panel of columns:      # shared among the tasks
    for each block of the depth:
        for each tile of rows:
            sums[tile] += lhs[tile] @ rhs[panel]      # a microkernel
            after the last block: the epilogue, on sums[tile]
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.kernels.evaluation import Evaluator
from graphweld.backends.cpu.kernels.routine import Routine, remembered
from graphweld.backends.cpu.kernels.tasks import TASK_NANOSECONDS, Split, rows_of, share, split
from graphweld.backends.cpu.loops import ADDRESS, Pointer
from graphweld.backends.cpu.machine import Machine
from graphweld.backends.cpu.microkernels import Tile
from graphweld.backends.cpu.microkernels.outliers import add_outliers
from graphweld.backends.cpu.schedule.nests import epilogue_lanes
from graphweld.backends.cpu.schedule.specs import OUTLIERS, ZEROS, Gemm
from graphweld.fusion.formula import Formula
from graphweld.fusion.indices import Axis, ample, typical
from graphweld.ir import Dim, DType, Shape, dims
from graphweld.ir.types import BOOL, F32, F64, U8
from graphweld.system import CACHE_LINE, aligned

_SEVERAL_PANELS = 3  # of which most are whole
_ENOUGH_BLOCKS = 8  # for threads to take whole blocks of rows
_EPILOGUE_STEPS = 8  # what an epilogue costs, as steps of depth
_MOST_FLOAT32_BLOCKS = 32  # adding up more blocks in float32 could drift by over 1e-6
_CACHED_BYTES = 256 << 10  # an rhs no larger than this is not worth prefetching


def cases(count: Dim, possible: Sequence[int]) -> Iterator[int]:
    """Emits the loop's body for each value that `count` may have, and runs the one that it has."""
    for value in possible:
        if len(possible) == 1:
            yield value
        else:
            with k.when(k.equal(k.index(count), value)):
                yield value


def piece_sizes(total: Dim, size: int) -> list[int]:
    if not isinstance(total, int):
        return [size] if total % size == 0 else list(range(size, 0, -1))
    return [size] * (total >= size) + [total % size] * bool(total % size)


@remembered
def _accumulate(machine: Machine) -> k.Function:
    """Adds one block's sums to totals in float64, and replaces the sums with those totals."""
    lanes = machine.lanes(F64)

    @k.function("accumulate", [F32], [F64], k.INDEX, BOOL)
    def function(sums: Pointer, totals: Pointer, count: Dim, resumes: k.Reg) -> None:
        for vector in k.loop(count // lanes):
            at = vector * lanes + k.lane(lanes)
            totals[at] = total = k.convert(sums[at], F64) + k.select(resumes, totals[at], 0)
            sums[at] = k.convert(total, F32)

    return function


class GemmGenerator:
    least_panels = 1  # that a task should take, to repay the cost of preparing a block's rows

    def __init__(self, machine: Machine, spec: Gemm) -> None:
        self.machine, self.spec, self.tiling = machine, spec, spec.tiling
        self.lanes = machine.lanes(spec.dtype)
        self.taps = typical(dims.product(tap.extent for tap in spec.taps))
        self.blocks, self.most_rows = self.tiling.blocks.count, self.tiling.blocks.most

    @property
    def panels(self) -> Dim:
        return dims.ceil_div(self.spec.columns, self.tiling.width)

    @property
    def summed_taps(self) -> int:
        return self.taps

    @property
    def finished_rows(self) -> int:
        """The most that an epilogue takes at a time."""
        return self.tiling.rows

    def areas(self) -> dict[str, tuple[DType, int]]:
        """What a task keeps in its scratch memory."""
        rows, size = self.most_rows, self.most_rows * self.tiling.width
        totals = {"totals": (F64, size)} if self.may_be_deep else {}
        return {"sums": (self.spec.dtype, size), "table": (ADDRESS, self.taps * rows)} | totals

    def nanoseconds(self) -> float:
        """For one block of rows and one panel."""
        spec, tiling = self.spec, self.tiling
        steps = self.taps * typical(spec.depth) / (self.lanes if spec.rhs.form == "columns" else 1) + _EPILOGUE_STEPS
        time = -(-tiling.blocks.typical_rows // tiling.rows) * steps * tiling.nanoseconds
        if self.least_panels == 1 or self.fewest_items() != 1:
            return time
        half = typical(spec.batch.extent * self.blocks * self.panels) // 2  # so that there are still two tasks
        return min(time, TASK_NANOSECONDS / max(min(self.least_panels, half), 1))

    def fewest_items(self) -> Dim:
        """How many panels of one block must stay in one task."""
        has_many_blocks = isinstance(self.blocks, int) and self.blocks >= _ENOUGH_BLOCKS
        return self.panels if self.least_panels > 1 and has_many_blocks else 1

    @property
    def may_go_by_panels(self) -> bool:
        """Each thread takes a run of items. It should read a part of the larger operand, and all of the smaller."""
        return self.least_panels == 1 and self.summed_taps * typical(self.spec.columns) > typical(self.spec.row.extent)

    def routine(self, *, by_blocks: bool = False) -> Routine:
        """With `by_blocks`, each task is one block of rows of one batch."""
        spec, unit = self.spec, self.panels if by_blocks else self.fewest_items()
        units = spec.batch.extent * self.blocks * (1 if unit == self.panels else self.panels)
        work = Split(units, units) if by_blocks else split(units, self.nanoseconds() * typical(unit))
        is_by_panels = unit == 1 and self.blocks != 1 and self.may_go_by_panels
        sizes = [aligned(dtype.itemsize * count) for dtype, count in self.areas().values()]

        def body(operands: Sequence[Pointer], task: Dim, scratch: Pointer, frame: Pointer) -> None:
            self.operands, self.frame = operands, frame
            starts = zip(self.areas().items(), itertools.accumulate(sizes, initial=0))
            self.scratch = {name: (scratch + start).view(dtype) for (name, (dtype, _)), start in starts}
            if unit == self.panels:
                for batch, first, last in share(*work.range(task), spec.batch.extent, self.blocks):
                    for block in k.loop(first, last, below=self.blocks, name="block"):
                        self._run(batch, block, 0, self.panels)
                return
            for batch, start, stop in share(*work.range(task), spec.batch.extent, self.blocks * self.panels):
                if is_by_panels:
                    for panel, first, last in share(start, stop, self.panels, self.blocks):
                        for block in k.loop(first, last, below=self.blocks, name="block"):
                            self._run(batch, block, panel, panel + 1)
                else:
                    for block, first, last in share(start, stop, self.blocks, self.panels):
                        self._run(batch, block, first, last)

        return Routine(body, work.tasks, sum(sizes))

    def _run(self, batch: Dim, block: Dim, first: Dim, last: Dim) -> None:
        self.top, self.rows = rows_of(self.tiling.blocks, block)
        self.prepare(batch, block)
        for panel in k.loop(first, last, below=self.panels, name="panel"):
            self.multiply(batch, panel)

    def prepare(self, batch: Dim, block: Dim) -> None:
        """Fills the table with the address of each row's run for each tap."""
        for row in k.loop(self.rows, below=self.most_rows, name="row"):
            self.list_runs(batch, row, self.scratch["table"] + row, self.most_rows)

    def list_runs(self, batch: Dim, row: Dim, table: Pointer, apart: int) -> None:
        """Writes the address of one row's run for each tap, `apart` entries from one another."""
        spec = self.spec
        lhs, zeros = Pointer(self.operands[0].base, spec.lhs.dtype), self.operands[ZEROS].base

        def list_taps(taps: Sequence[Axis], values: dict[str, Dim], number: Dim) -> None:
            if taps:
                for at in k.loop(taps[0].extent, name="tap"):
                    list_taps(taps[1:], values | {taps[0].name: at}, number * taps[0].extent + at)
            else:
                is_inside = k.holds(*(dims.substitute(guard, values) for guard in spec.lhs.guards))
                source = lhs + dims.substitute(spec.lhs.offset, values)
                table[number * apart] = k.select(is_inside, source.address, zeros)

        list_taps(spec.taps, {spec.batch.name: batch, spec.row.name: self.top + row}, 0)

    def _depth_blocks(self) -> tuple[Dim, Dim, int]:
        """Even blocks of taps or, if there is one tap, of its run: the whole, the count of blocks and their size."""
        depth, most = self.spec.depth, self.tiling.block_depth
        whole, unit = (self.taps, typical(depth)) if self.taps > 1 else (depth, 1)
        count = dims.maximum(dims.ceil_div(whole, max(most // unit, 1)), 1)
        size = max(typical(dims.ceil_div(whole, count)), 1) if isinstance(count, int) else most
        if self.taps == 1 and self.spec.microkernel:
            size += -size % max(self.spec.microkernel.narrow_steps, 1)
        return whole, dims.maximum(dims.ceil_div(whole, size), 1), size

    @property
    def may_be_deep(self) -> bool:
        """Whether there can be so many blocks that their total needs float64."""
        is_plain = self.spec.dtype == F32 and not self.spec.method
        return is_plain and not dims.proves(_MOST_FLOAT32_BLOCKS - self._depth_blocks()[1])

    def multiply(self, batch: Dim, panel: Dim) -> None:
        spec, tiling, rhs = self.spec, self.tiling, self.spec.rhs
        apart = {
            "panels": self.taps * spec.depth * rhs.stride,
            "rows": tiling.width,
            "columns": rhs.stride * tiling.width,
        }
        origin = Pointer(self.operands[1].base, rhs.dtype, dims.substitute(rhs.offset, {spec.batch.name: batch}))
        whole, blocks, size = self._depth_blocks()
        is_deep = k.holds(blocks - _MOST_FLOAT32_BLOCKS - 1 if self.may_be_deep else -1)
        for block in k.loop(blocks, name="deep"):
            part, following = (block * size, dims.minimum(whole - block * size, size)), blocks - 1 - block
            first_tap, taps, first, depth = (*part, 0, spec.depth) if self.taps > 1 else (0, 1, *part)
            done, table = first_tap * spec.depth + first, self.scratch["table"] + first_tap * self.most_rows
            source = origin + panel * apart[rhs.form] + done * (1 if rhs.form == "columns" else rhs.stride)
            sums, resumes = self.scratch["sums"], k.holds(block - 1)

            def before(top: Dim, count: Dim, following: Dim = following) -> None:
                with k.when(k.holds(-following)):
                    self.anticipate(batch, self.top + top, count, panel)

            adds = k.both(resumes, ~is_deep) if self.may_be_deep else resumes
            for top, count in self.tiles(panel, table, (taps, first, depth), source, sums, adds, before):
                if self.may_be_deep:
                    with k.when(is_deep):
                        tile = sums + top * tiling.width, self.scratch["totals"] + top * tiling.width
                        k.call(_accumulate(self.machine), *tile, count * tiling.width, resumes)
                with k.when(k.holds(-following)):
                    if spec.has_outliers:
                        self._add_outliers(batch * self.panels + panel, top, count)
                    self.finish(batch, self.top + top, count, panel, sums + top * tiling.width)

    def _add_outliers(self, panel: Dim, top: Dim, rows: Dim) -> None:
        spec, width, table = self.spec, self.tiling.width, self.operands[OUTLIERS]
        start, stop = (k.as_index(table[panel + at]) for at in range(2))
        with k.when(k.holds(stop - start - 1)):
            for count in cases(rows, piece_sizes(spec.row.extent, self.tiling.rows)):
                lhs, sums = (self.scratch["table"] + top, self.most_rows), self.scratch["sums"] + top * width
                k.call(add_outliers(count, width, 4 * spec.depth), *lhs, table + start, (stop - start) // 3, sums)

    def tiles(
        self,
        panel: Dim,
        table: Pointer,
        span: Shape,
        source: Pointer,
        sums: Pointer,
        resumes: k.Reg | bool,
        before: Callable[[Dim, Dim], None] = lambda *_: None,
    ) -> Iterator[tuple[Dim, Dim]]:
        """Runs a microkernel on each tile of a block, and then yields the tile's first row and its count of rows.

        `span` is the count of taps, the first step and the count of steps. With `resumes`, it adds to the sums.
        """
        spec, tiling, rhs = self.spec, self.tiling, self.spec.rhs
        rows, columns = self.rows, dims.minimum(spec.columns - panel * tiling.width, tiling.width)
        # While it works, each tile fetches its share of what follows in the rhs.
        tiles, steps = -(-tiling.blocks.typical_rows // tiling.rows), span[0] * span[2]
        step_bytes = typical(rhs.stride) * rhs.dtype.itemsize if rhs.form == "panels" else 0
        looks_ahead = self.rhs_bytes(step_bytes) > _CACHED_BYTES and tiles > 1
        pace = -(-step_bytes // tiles) * looks_ahead
        padding = self.operands[ZEROS].base if spec.lhs.guards and not spec.method else k.NULL
        for tile in k.loop(dims.ceil_div(rows, tiling.rows), below=self.most_rows // tiling.rows, name="tile"):
            top = tile * tiling.rows
            count = dims.minimum(rows - top, tiling.rows)
            ahead = source.view(U8) + steps * (step_bytes + tile * pace)
            lhs = table + top, self.most_rows, *span, spec.lhs.step
            target = sums + top * tiling.width, resumes
            before(top, count)
            for microkernel in self.microkernels(count, columns, pace):
                k.call(microkernel, *lhs, source, rhs.stride, columns, *target, ahead, pace, padding)
            yield top, count

    def rhs_bytes(self, step_bytes: int) -> int:
        """How much the microkernels read of the rhs, from wherever it is."""
        return typical(self.taps * self.spec.depth * self.panels) * step_bytes

    def anticipate(self, batch: Dim, top: Dim, rows: Dim, panel: Dim) -> None:
        """Prefetches what the epilogue will touch. A tile's rows are too short for the hardware to foresee."""
        width = self.tiling.width
        for start, formula in self.spec.epilogue if self.spec.far else ():
            batches, all_rows, columns = formula.axes
            corner = {batches.name: batch, all_rows.name: top, columns.name: panel * width - start}
            picks = [term.detail for term in formula.terms if term.op == "pick"]
            touched = {(term.operand, term.offset): term.dtype for term in formula.terms if term.op == "load"}
            touched |= {(store.operand, store.offset): formula.terms[store.term].dtype for store in formula.stores}
            with k.when(k.holds(corner[columns.name] + width - 1, columns.extent - 1 - corner[columns.name])):
                for row in k.loop(rows, below=self.finished_rows, name="row"):
                    for (operand, offset), dtype in touched.items():
                        stride, step = (dims.coefficient(offset, axis.name) for axis in (all_rows, columns))
                        if operand in self.spec.far and stride and step == 1 and dims.symbols(offset).isdisjoint(picks):
                            first = Pointer(self.operands[operand].base, dtype, dims.substitute(offset, corner))
                            for line in range(0, width, CACHE_LINE // dtype.itemsize):
                                k.prefetch(first + row * stride + line)

    def finish(self, batch: Dim, top: Dim, rows: Dim, panel: Dim, sums: Pointer) -> None:
        """Runs the epilogue on some rows of one panel."""
        for start, formula in self.spec.epilogue:
            self._epilogue(formula, start, (batch, top, panel * self.tiling.width - start), rows, sums)

    def microkernels(self, rows: Dim, columns: Dim, pace: int) -> Iterator[k.Function]:
        """Yields each one that a tile may need, under its condition. It prefetches `pace` bytes at each step."""
        spec, tiling, rhs = self.spec, self.tiling, self.spec.rhs
        assert spec.microkernel
        generate = spec.microkernel.generate
        for count in cases(rows, piece_sizes(spec.row.extent, tiling.rows)):
            tile = Tile(self.machine, spec.microkernel, count, tiling.width)
            if rhs.form == "columns":
                yield generate(tile)
                continue
            is_packed = rhs.form == "panels"
            tile = tile._replace(
                lhs_step=1 if spec.lhs.step == 1 else None,
                rhs_stride=typical(rhs.stride) if is_packed else None,
                prefetches=-(-pace // CACHE_LINE),
                splits=tiling.splits,
            )
            if isinstance(spec.columns, int):
                for width in cases(columns, piece_sizes(spec.columns, tiling.width)):
                    is_masked = not is_packed and width % self.lanes != 0
                    yield generate(tile._replace(vectors=-(-width // self.lanes), is_masked=is_masked))
            else:
                yield generate(tile._replace(vectors=tiling.width // self.lanes, is_masked=not is_packed))

    def _epilogue(self, formula: Formula, start: Dim, place: tuple[Dim, Dim, Dim], rows: Dim, sums: Pointer) -> None:
        """`place` is the tile's batch, first row and first column, in the formula's own coordinates."""
        (batch, top, edge), width = place, self.tiling.width
        batches, all_rows, columns = formula.axes
        first = edge if start == 0 else dims.maximum(edge, 0)
        is_even = start % width == 0 and columns.extent % width == 0
        count = dims.minimum(edge + width, columns.extent) - first

        def fetch(at: Evaluator) -> k.Reg:
            return sums[(at.values[all_rows.name] - top) * width + at.values[columns.name] - edge]

        def run(count: Dim) -> None:
            multiple = width if count == width else self.lanes
            lanes = 1 if columns.extent == 1 else epilogue_lanes(formula, multiple, self.machine)
            given = {at: fetch for at, term in enumerate(formula.terms) if term.op == "contraction"}
            evaluator = Evaluator(formula, self.operands, self.frame, self.machine, given)
            with evaluator.at(batches, batch):
                for row in k.loop(rows, below=self.finished_rows, name="row"):
                    with evaluator.at(all_rows, top + row):
                        steps = k.vector_steps(0, dims.ceil_div(count, lanes), count, lanes, self.machine.has_masks)
                        for index, mask in steps:
                            with evaluator.at(columns, first + index, mask):
                                evaluator.store()

        # Where whole panels are the rule, they get code of their own, which needs no masks.
        is_large = typical(columns.extent) >= _SEVERAL_PANELS * width and ample(self.spec.row.extent) > self.tiling.rows
        has_whole = is_even or is_large
        if has_whole:
            with k.when(k.holds(count - (1 if is_even else width))):
                run(width)
        if not is_even:
            with k.when(k.holds(count - 1, width - has_whole - count)):
                run(k.as_index(k.index(count), low=1, high=width))
