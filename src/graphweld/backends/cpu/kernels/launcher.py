"""`run`, the function that takes a plan's steps, and the kernel functions that it launches."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from graphweld.backends.arena import Arena
from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.kernels.routine import Routine
from graphweld.backends.cpu.kernels.sizes import SCRATCH, FrameLayout, make_room, refuse_overflow
from graphweld.backends.cpu.kernels.table import KernelTable
from graphweld.backends.cpu.loops import ADDRESS, Function, Pointer, Reg
from graphweld.backends.cpu.machine import Machine
from graphweld.backends.cpu.runtime.frame import Status, Word
from graphweld.backends.cpu.schedule.nests import LoopNest
from graphweld.backends.weights import Weights
from graphweld.fusion.buffers import Address
from graphweld.fusion.faults import Fault
from graphweld.fusion.formula import Operand
from graphweld.fusion.steps import Branch, Check, Define, FusedGraph, Launch, Loop, Require, Step, buffers_of, walk
from graphweld.ir import Dim, DType, dims
from graphweld.ir.types import I64, U8

_STEPS_PER_FUNCTION = 24  # LLVM's time grows faster than a function's length
_MANY_STEPS = 100  # whose launching takes long to compile, and is a sliver of a call


class Launcher:
    def __init__(self, plan: FusedGraph, arena: Arena, weights: Weights, layout: FrameLayout, machine: Machine) -> None:
        self.plan, self.arena, self.weights, self.layout, self.machine = plan, arena, weights, layout, machine
        self.kernels = KernelTable(machine, layout)
        self.around_launch: Callable[[Launch, Pointer], AbstractContextManager[None]] = lambda *_: nullcontext()
        # On the way to the step at hand: the sizes that are yet to be found, and the room that is known to be there.
        self._unknown = set(arena.limits)
        self._roomy: set[tuple[str, Dim]] = set()
        self._kernels_of: dict[int, tuple[Function, Routine, dict[str, Dim]]] = {}
        self._data_sizes = {step.symbol for step in walk(plan.steps) if isinstance(step, Define)}
        self._needs = {buffer: (slot, arena.needed(buffer.nbytes)) for buffer, slot in arena.elastic.items()}

    def run(self) -> Function:
        @k.function("run", [I64], returns=I64)
        def run(frame: Pointer) -> Dim:
            self.layout.open(frame)
            self._take(self.plan.steps, frame)
            if self.plan.late:
                k.call(self._report_late_outputs(), frame)
            return Status.DONE

        return run

    def _report_late_outputs(self) -> Function:
        @k.function("report", [I64])
        def report(frame: Pointer) -> None:
            self.layout.open(frame)
            for at, buffer in self.plan.late.items():
                _tensors(frame)[len(self.plan.inputs) + at] = self._pointer(Address(buffer), frame).address
                self.layout.report_shape(frame, at)

        return report

    def _take(self, steps: Sequence[Step], frame: Pointer) -> None:
        """Calls a function for each run of steps. A function reads its symbols on entry, so it ends if it sets one."""
        for chunk in _chunks(steps):

            @k.function("steps", [I64], returns=I64)
            def function(frame: Pointer, chunk: Sequence[Step] = chunk) -> Dim:
                self.layout.open(frame)
                count = max((len(step.operands) for step in chunk if isinstance(step, Launch)), default=0)
                table = k.stack(ADDRESS, count)
                for step in chunk:
                    self._step(step, frame, table)
                return Status.DONE

            function.is_cold = steps is self.plan.steps and len(steps) > _MANY_STEPS
            self.kernels.on_function(function)
            status = k.call(function, frame)
            _stop_if(k.not_equal(status, Status.DONE), status)
            if isinstance(last := chunk[-1], Define | Loop):
                self._learn(last.symbol if isinstance(last, Define) else last.counter, frame)

    def _learn(self, name: str, frame: Pointer) -> None:
        """Notes that a symbol has a new value, and checks the sizes that are known from now on."""
        self._unknown = self._unknown - {name}
        self._roomy = {need for need in self._roomy if name not in dims.symbols(need[1])}
        if sizes := [size for size in self.plan.sizes if name in dims.symbols(size) and self._is_known(size)]:

            @k.function("sizes", [I64], returns=I64)
            def function(frame: Pointer) -> Dim:
                self.layout.open(frame)
                refuse_overflow(sizes)
                return Status.DONE

            status = k.call(function, frame)
            _stop_if(k.not_equal(status, Status.DONE), status)

    def _is_known(self, size: Dim) -> bool:
        return self._unknown.isdisjoint(dims.symbols(size))

    @contextmanager
    def _scope(self) -> Iterator[None]:
        outer = self._unknown, self._roomy
        yield
        self._unknown, self._roomy = outer

    def _find_room(self, step: Step, frame: Pointer) -> None:
        """The first step to use an elastic slot checks all that can be checked, so that the run seldom starts again."""
        needs = [self._needs[buffer] for buffer in buffers_of(step) if buffer in self._needs]
        if isinstance(step, Launch) and self.arena.is_elastic(scratch := self.kernel_of(step)[1].scratch_bytes):
            needs.append((SCRATCH, self.arena.needed(scratch)))
        if not self._roomy.issuperset(needs):
            needs += [need for need in self._needs.values() if self._is_known(need[1])]
            make_room([need for need in dict.fromkeys(needs) if need not in self._roomy], self.layout, frame)
            self._roomy = self._roomy.union(needs)

    def _step(self, step: Step, frame: Pointer, table: Pointer) -> None:
        layout = self.layout
        self._find_room(step, frame)
        match step:
            case Launch():
                with self.around_launch(step, frame):
                    self._launch(step, frame, table)
            case Require():
                _stop_if(~k.holds(step.condition), layout.fault(step.fault))
            case Check():
                _stop_if(~self._pointer(step.flag, frame)[0], layout.fault(step.fault))
            case Define():
                count = self._pointer(step.count, frame)[0]
                _stop_if((count < 0) | (step.bound is not None and count > step.bound), layout.fault(step.fault))
                frame[layout.word(step.symbol)] = count
            case Branch():
                with k.when(self._pointer(step.flag, frame)[0]), self._scope():
                    self._take(step.then, frame)
                with k.otherwise(), self._scope():
                    self._take(step.otherwise, frame)
            case Loop():
                self._loop(step, frame)

    def _loop(self, loop: Loop, frame: Pointer) -> None:
        count = k.Var(0)
        with k.repeat(), self._scope():
            frame[self.layout.word(loop.counter)] = count.value
            if loop.limit is not None:
                k.leave_if(count.value >= loop.limit)
            if loop.flag:
                k.leave_if(~self._pointer(loop.flag, frame)[0])
            if loop.stacks_rows:
                self._count_rows(loop.counter, count.value + 1, frame)
            self._take(loop.body, frame)
            poll = frame.view(ADDRESS)[Word.POLL]
            with k.when(k.not_equal(frame[Word.POLL], 0)):
                _stop_if(k.not_equal(k.call(poll, frame, returns=I64), 0), Status.CANCELLED)
            count.value += 1
        if loop.flag and loop.counter in self.arena.rooms:
            self._count_rows(loop.counter, count.value, frame)

    def _count_rows(self, name: str, needed: Reg, frame: Pointer) -> None:
        with k.when(needed > self.arena.limits[name]):
            frame[self.layout.word(self.arena.rooms[name])] = k.maximum(needed + needed / 2, needed)
            k.finish(Status.GROW)

    def kernel_of(self, launch: Launch) -> tuple[Function, Routine]:
        return self._prepared(launch)[:2]

    def _prepared(self, launch: Launch) -> tuple[Function, Routine, dict[str, Dim]]:
        """Its kernel, and the sizes to hand to it. Nests that differ only in a size from the data share a kernel."""
        if id(launch) not in self._kernels_of:
            kernel, sizes = launch.kernel, dict[str, Dim]()
            if isinstance(kernel, LoopNest):
                found = (name for extent in kernel.formula.extents.values() for name in sorted(dims.symbols(extent)))
                names = dict.fromkeys(name for name in found if name in self._data_sizes)
                sizes = {f"·size{at}": dims.symbol(name) for at, name in enumerate(names)}
                if sizes:
                    formula = kernel.formula.renamed(dict(zip(names, map(dims.symbol, sizes))))
                    kernel = dataclasses.replace(kernel, formula=formula)
            function, routine = self.kernels.get(kernel, [_dtype(operand) for operand in launch.operands])
            routine = dataclasses.replace(routine, tasks=dims.substitute(routine.tasks, sizes))
            self._kernels_of[id(launch)] = function, routine, sizes
        return self._kernels_of[id(launch)]

    def _launch(self, launch: Launch, frame: Pointer, table: Pointer) -> None:
        function, routine, sizes = self._prepared(launch)
        for name, size in sizes.items():
            frame[self.layout.word(name)] = size
        for at, operand in enumerate(launch.operands):
            if isinstance(operand, Fault):
                table.view(I64)[at] = self.layout.fault(operand)
            else:
                table[at] = self._pointer(operand, frame).address
        words = frame.view(ADDRESS)
        if routine.tasks == 1:
            k.call(function, table, 0, words[Word.WORKSPACE], frame)
        else:
            k.call(words[Word.PARALLEL], frame.base, k.address_of(function), table.base, routine.tasks)
        if any(isinstance(operand, Fault) for operand in launch.operands):
            _stop_if(k.not_equal(frame[Word.FAULT], 0), frame[Word.FAULT])

    def _pointer(self, address: Address, frame: Pointer) -> Pointer:
        buffer, words = address.buffer, frame.view(ADDRESS)
        if buffer.tensor is not None:
            start = Pointer(_tensors(frame)[buffer.tensor], U8)
        elif buffer in self.weights.borrowed:
            start = Pointer(words[Word.BORROWED], U8, self.weights.borrowed[buffer])
        elif buffer.constant is not None:
            start = Pointer(words[Word.WEIGHTS], U8, self.weights.offsets[buffer])
        else:
            start = Pointer(words[Word.WORKSPACE], U8, self.layout.arena_start).view(U8) + self.arena.offsets[buffer]
        return (start + address.offset * buffer.dtype.itemsize).view(buffer.dtype)


def _dtype(operand: Operand) -> DType:
    return U8 if isinstance(operand, Fault) else operand.buffer.dtype


def _tensors(frame: Pointer) -> Pointer:
    return Pointer(frame.view(ADDRESS)[Word.TENSORS], ADDRESS)


def _stop_if(condition: Reg, status: Reg | int) -> None:
    with k.when(condition):
        k.finish(status)


def _chunks(steps: Sequence[Step]) -> Iterator[list[Step]]:
    chunk: list[Step] = []
    for step in steps:
        chunk.append(step)
        if len(chunk) == _STEPS_PER_FUNCTION or isinstance(step, Define | Loop):
            yield chunk
            chunk = []
    if chunk:
        yield chunk
