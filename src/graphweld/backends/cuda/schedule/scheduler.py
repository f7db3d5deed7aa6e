"""`schedule`: replaces the kernels of a fused graph with tiled ones."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from graphweld.backends.cuda.architectures import Architecture
from graphweld.backends.cuda.schedule.formulas import with_buffers
from graphweld.backends.cuda.schedule.products import Products, as_sum, fills_a_tile
from graphweld.backends.cuda.schedule.row_fusion import LONGEST, fuse_rows
from graphweld.backends.cuda.schedule.sorting import sorting_launches
from graphweld.backends.cuda.schedule.specs import Tiled, is_dot
from graphweld.backends.cuda.schedule.tiles import tile_attention, tile_loops, tile_product, tile_rows, tile_scatter
from graphweld.fusion.buffers import Buffer
from graphweld.fusion.contractions import Contraction
from graphweld.fusion.faults import Fault
from graphweld.fusion.formula import Formula, Operand, Store, Term, extract
from graphweld.fusion.steps import Branch, Check, FusedGraph, Launch, Loop, Map, Step, buffers_of, walk
from graphweld.ir import Node
from graphweld.ir.types import BOOL


def schedule(fused: FusedGraph, gpu: Architecture, has_tf32: bool) -> FusedGraph:
    return dataclasses.replace(fused, steps=list(_Scheduler(fused, gpu, has_tf32).steps(fused.steps)))


class _Scheduler:
    def __init__(self, fused: FusedGraph, gpu: Architecture, has_tf32: bool) -> None:
        self.gpu, self.has_tf32, self.inputs = gpu, has_tf32, range(len(fused.inputs))
        self.products = Products()
        self.users = Counter(buffer for step in walk(fused.steps) for buffer in set(buffers_of(step)))
        self.may_fail = False  # whether any kernel so far can

    def steps(self, steps: Sequence[Step]) -> Iterator[Step]:
        for is_parallel, run in itertools.groupby(steps, _is_parallel):
            if is_parallel:
                yield from self._parallel([(step, self._formula(step)) for step in run if isinstance(step, Launch)])
            else:
                yield from (new for step in run for new in self._alone(step))

    def _alone(self, step: Step) -> Sequence[Step]:
        match step:
            case Launch(kernel=Map() as kernel):
                formula = with_buffers(kernel.formula, step.operands)
                return [self._launch(tile_scatter(formula, kernel.ordered, self.gpu), step.nodes)]
            case Launch():
                return sorting_launches(step)
            case Check(flag, fault):  # by a kernel, so that the host need not wait for the flag
                terms = Term("load", BOOL, (), flag.offset, (), flag.buffer), Term("nonzero", BOOL, (0,), operand=fault)
                formula = Formula((), terms, (Store(Buffer(BOOL, 1), 0, 1),))
                return [self._launch(tile_loops(formula, self.gpu), [])]
            case Branch():
                return [Branch(step.flag, list(self.steps(step.then)), list(self.steps(step.otherwise)))]
            case Loop():
                return [dataclasses.replace(step, body=list(self.steps(step.body)))]
        return [step]

    def _parallel(self, pending: list[tuple[Launch, Formula]]) -> Iterator[Launch]:
        while pending:
            # What overwrites an input stays apart, since it must follow every kernel that can fail.
            near = list(itertools.takewhile(lambda pair: not self._overwrites(pair[1]), pending[:LONGEST]))
            is_needed = functools.partial(self._is_needed, [launch for launch, _ in near])
            formula, members = (near and fuse_rows([x for _, x in near], is_needed)) or (pending[0][1], [0])
            yield from self._parallel([pending[at] for at in range(members[-1]) if at not in members])
            if any(map(is_dot, formula.terms)):
                tiled = (tile_product if members == [0] else tile_attention)(formula, self.gpu, self.has_tf32)
            else:
                tiled = (tile_loops if members == [0] else tile_rows)(formula, self.gpu)
            yield self._launch(tiled, [node for at in members for node in pending[at][0].nodes])
            del pending[: members[-1] + 1]

    def _is_needed(self, launches: Sequence[Launch], buffer: Buffer, members: Sequence[int]) -> bool:
        return buffer.is_pinned or self.users[buffer] > sum(buffer in buffers_of(launches[at]) for at in members)

    def _formula(self, launch: Launch) -> Formula:
        if isinstance(launch.kernel, Map):
            return with_buffers(launch.kernel.formula, launch.operands)
        formula = self.products.formula(launch)
        return formula if fills_a_tile(formula) else as_sum(formula)

    def _overwrites(self, formula: Formula) -> bool:
        return any(store.operand.tensor in self.inputs for store in formula.stores)

    def _launch(self, tiled: Tiled, nodes: Sequence[Node]) -> Launch:
        operands: dict[Operand, int] = {}
        formula = extract([tile.axis for tile in tiled.tiles], tiled.formula.terms, tiled.formula.stores, operands)
        has_fault = any(isinstance(operand, Fault) for operand in operands)
        needs_success = self.may_fail and not has_fault and self._overwrites(tiled.formula)
        self.may_fail |= has_fault
        return Launch(dataclasses.replace(tiled, formula=formula, needs_success=needs_success), list(operands), nodes)


def _is_parallel(step: Step) -> bool:
    if not isinstance(step, Launch):
        return False
    return isinstance(step.kernel, Contraction) or (isinstance(step.kernel, Map) and not step.kernel.is_serial)
