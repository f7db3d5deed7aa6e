"""From a graph to an executable: lower, schedule, generate, compile, and lay out the weights."""

from __future__ import annotations

import itertools
from contextlib import nullcontext

from graphweld.backends.arena import aligned, plan_arena
from graphweld.backends.cpu import system
from graphweld.backends.cpu.kernels.driver import Driver
from graphweld.backends.cpu.kernels.sizes import FrameLayout, measure
from graphweld.backends.cpu.llvm import machine_code
from graphweld.backends.cpu.llvm.emitter import emit_module
from graphweld.backends.cpu.loops import Function
from graphweld.backends.cpu.loops.printer import format_functions
from graphweld.backends.cpu.schedule.printer import arithmetic, format_plan
from graphweld.backends.cpu.targets import Target, find_target
from graphweld.compiler.driver import Progress
from graphweld.fusion.buffers import Buffer
from graphweld.fusion.planner import schedule
from graphweld.fusion.steps import Launch, Loop, Plan, buffers_of, walk
from graphweld.ir import Array, Graph
from graphweld.passes.pipeline import lower
from graphweld.runtime.executable import Executable, Stats
from graphweld.threads import helpers

_BRIEF_FLOPS = 200_000  # a few microseconds


def show(graph: Graph, stage: str, precision: str = "default", target: str | None = None) -> str:
    """The text of a stage: "fused", "loops", "llvm" or "asm"."""
    work = Compilation(graph, precision, find_target(target))
    if stage == "fused":
        return format_plan(work.plan)
    if stage == "loops":
        return format_functions(*work.functions())
    return (emit_module if stage == "llvm" else machine_code.assembly)(work.functions(), work.target)


class Compilation:
    """One graph on its way. It starts out scheduled."""

    @system.needing_memory("compiling this graph")
    def __init__(self, graph: Graph, precision: str, target: Target, progress: Progress | None = None) -> None:
        graph.require_complete()
        self.graph, self.state, self.target = graph.exposed(), tuple(graph.state), target
        self.progress: Progress = progress or (lambda *_: None)
        self.progress("optimising", 0, 1)
        lowered = lower(self.graph, precision)
        self.progress("scheduling", 0, 1)
        self.plan = schedule(lowered, target.machine)
        self.launches = [step for step in walk(self.plan.steps) if isinstance(step, Launch)]
        self.weights = _lay_out(self.plan)
        self.driver = Driver(self.plan, plan_arena(self.plan), self.weights, FrameLayout(self.plan), target.machine)
        done = itertools.count()
        self.driver.around_launch = lambda *_: nullcontext(self.progress("generating", next(done), len(self.launches)))

    def functions(self) -> list[Function]:
        driver = self.driver
        run = driver.run()
        return [
            measure(driver.arena, [routine.scratch_bytes for routine in driver.kernels.routines], driver.layout),
            run,
        ]

    def packed_weights(self) -> Array:
        return _fill(self.weights, self.progress)

    @system.needing_memory("compiling this graph")
    def executable(self) -> Executable:
        graph, plan, driver = self.graph, self.plan, self.driver
        functions = self.functions()
        with helpers() as beside:  # LLVM and NumPy both work without the interpreter's lock
            compiling = beside.submit(machine_code.object_code, functions, self.target)
            weights, flops = self.packed_weights(), arithmetic(plan.steps)
            self.progress("compiling", 0, 1)
            code = compiling.result()
        is_parallel = any(routine.tasks != 1 for routine in driver.kernels.routines)
        has_loops = any(isinstance(step, Loop) for step in walk(plan.steps))
        return Executable(
            code,
            weights,
            graph.inputs,
            graph.outputs,
            tuple(graph.written),
            state=self.state,
            late=tuple(graph.output_names[at] for at in plan.late),
            symbols=tuple(driver.layout.symbols),
            faults=tuple(driver.layout.faults),
            is_parallel=is_parallel,
            is_brief=isinstance(flops, int) and flops < _BRIEF_FLOPS and not (is_parallel or has_loops),
            stats=Stats(len(self.launches), driver.arena.nbytes, weights.nbytes, len(code), flops),
        )


def _lay_out(plan: Plan) -> dict[Buffer, int]:
    """Weights lie in the order of their use, so that prefetching runs on from one kernel's into the next's."""
    offsets, end = {}, 0
    for buffer in dict.fromkeys(buffer for step in walk(plan.steps) for buffer in buffers_of(step) if buffer.fill):
        offsets[buffer], end = end, end + aligned(_nbytes(buffer))
    return offsets


def _nbytes(weight: Buffer) -> int:
    assert isinstance(weight.nbytes, int)
    return weight.nbytes


def _fill(offsets: dict[Buffer, int], progress: Progress) -> Array:
    memory = system.allocate(max((offset + _nbytes(buffer) for buffer, offset in offsets.items()), default=0))
    for done, (buffer, offset) in enumerate(offsets.items()):
        progress("packing", done, len(offsets))
        assert buffer.fill
        buffer.fill(memory[offset : offset + _nbytes(buffer)].view(buffer.dtype))
    return memory
