"""From a graph to a model: lower, schedule, generate, compile, and lay out the weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from graphweld.backends.cpu import machine_code, system
from graphweld.backends.cpu.emitter import emit_module
from graphweld.backends.cpu.targets import Target, find_target
from graphweld.errors import InputError
from graphweld.ir import Array, Graph
from graphweld.kernels.driver import Driver
from graphweld.kernels.sizes import FrameLayout, measure
from graphweld.loops import Function
from graphweld.loops.printer import format_functions
from graphweld.passes.pipeline import lower
from graphweld.runtime.executable import Executable, Stats
from graphweld.runtime.model import Model, thread_count
from graphweld.schedule.arena import aligned, plan_arena
from graphweld.schedule.planner import schedule
from graphweld.schedule.printer import arithmetic, format_plan
from graphweld.schedule.steps import Launch, Loop, Plan, buffers_of, walk
from graphweld.schedule.storage import Buffer

Progress = Callable[[str, int, int], None]

_BRIEF_FLOPS = 200_000  # a few microseconds


def compile(
    graph: Graph,
    threads: int | None = None,
    precision: str = "default",
    target: str | None = None,
    progress: Progress | None = None,
) -> Model:
    """Turns a graph into one native function. `progress(stage, done, total)` hears how far the work has come."""
    threads, machine = thread_count(threads), find_target(target)
    if not machine.runs_here:
        raise InputError(
            f"this processor cannot run code for {machine.name}",
            remedy="Leave `target` out, or look at the code with `graphweld show --stage asm`.",
        )
    return Model(build(graph, precision, machine, progress or _quiet), threads)


def show(graph: Graph, stage: str, precision: str = "default", target: str | None = None) -> str:
    """The text of a stage: "fused", "loops", "llvm" or "asm"."""
    machine = find_target(target)
    plan = _plan(graph, precision, machine, _quiet)
    if stage == "fused":
        return format_plan(plan)
    functions = _generate(plan, machine, _quiet).functions
    if stage == "loops":
        return format_functions(*functions)
    return emit_module(functions, machine) if stage == "llvm" else machine_code.assembly(functions, machine)


def build(graph: Graph, precision: str, target: Target, progress: Progress) -> Executable:
    plan = _plan(graph, precision, target, progress)
    program = _generate(plan, target, progress)
    progress("compiling", 0, 1)
    code = machine_code.object_code(program.functions, target)
    driver, steps = program.driver, list(walk(plan.steps))
    weights, flops = _fill(program.weights, progress), arithmetic(plan.steps)
    is_parallel = any(routine.tasks != 1 for _, routine in driver.kernels.values())
    is_small = isinstance(flops, int) and flops < _BRIEF_FLOPS and not any(isinstance(step, Loop) for step in steps)
    return Executable(
        code,
        weights,
        graph.inputs,
        graph.outputs,
        tuple(graph.written),
        late=tuple(graph.output_names[at] for at in plan.late),
        symbols=tuple(driver.layout.symbols),
        faults=tuple(driver.layout.faults),
        is_parallel=is_parallel,
        is_brief=is_small and not is_parallel,
        stats=Stats(
            kernels=sum(isinstance(step, Launch) for step in steps),
            arena_bytes=None if driver.arena.slots else driver.arena.fixed_bytes,
            weight_bytes=weights.nbytes,
            code_bytes=len(code),
            flops=flops if isinstance(flops, int) else None,
        ),
    )


def _quiet(stage: str, done: int, total: int) -> None:
    pass


def _plan(graph: Graph, precision: str, target: Target, progress: Progress) -> Plan:
    graph.require_complete()
    progress("optimising", 0, 1)
    lowered = lower(graph, precision)
    progress("scheduling", 0, 1)
    return schedule(lowered, target.machine)


@dataclass
class _Program:
    functions: list[Function]
    driver: Driver
    weights: dict[Buffer, int]


def _generate(plan: Plan, target: Target, progress: Progress) -> _Program:
    steps = list(walk(plan.steps))
    weights, end = {}, 0  # in the order of use, so that prefetching runs on from one kernel's into the next's
    for buffer in dict.fromkeys(buffer for step in steps for buffer in buffers_of(step) if buffer.fill):
        weights[buffer], end = end, end + aligned(_nbytes(buffer))
    arena, layout = plan_arena(plan), FrameLayout(plan)
    driver = Driver(plan, arena, weights, layout, target.machine)
    total = sum(isinstance(step, Launch) for step in steps)
    done = iter(range(1, total + 1))
    driver.progress = lambda: progress("generating", next(done), total)
    run = driver.run()
    scratch = [routine.scratch_bytes for _, routine in driver.kernels.values()]
    return _Program([measure(arena, scratch, layout), run], driver, weights)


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
