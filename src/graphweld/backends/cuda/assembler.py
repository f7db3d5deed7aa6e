"""From a scheduled plan to an image: each kernel's source, each buffer's place, and the segments between waits."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from graphweld.backends.arena import Arena
from graphweld.backends.cuda import image
from graphweld.backends.cuda.codegen import emitter, routines
from graphweld.backends.cuda.codegen.arithmetic import parameter_type
from graphweld.backends.cuda.codegen.source import ENTROPY, STATUS, Source
from graphweld.backends.cuda.image import Argument, Base
from graphweld.fusion.buffers import Address, Buffer
from graphweld.fusion.faults import Fault
from graphweld.fusion.steps import Branch, Define, FusedGraph, Launch, Loop, Opaque, Require, Step, buffers_of, walk
from graphweld.ir import Dim, dims

_EXTRAS = {STATUS: (Argument(Base.STATUS, 0), "*i64"), ENTROPY: (Argument(Base.ENTROPY, 0), "i64")}


class Assembler:
    def __init__(self, plan: FusedGraph, arena: Arena, weights: Mapping[Buffer, int]) -> None:
        self.plan, self.arena, self.weights = plan, arena, weights
        self.kernels: dict[image.Kernel, int] = {}
        self.faults: dict[Fault, int] = {}
        self.source = functools.cache(_source)  # repeated layers have equal kernels
        first = Base.TENSORS + len(plan.inputs) + len(plan.outputs)
        self._slots: dict[Dim, int] = {dims.symbol(name): at for at, name in enumerate(arena.slots, first)}
        self._numbers = itertools.count()

    def assemble(self) -> image.Image:
        plan = self.plan
        steps = tuple(self._steps([*plan.requirements, *plan.steps], {}))
        late = {at: self._place(Address(buffer)) for at, buffer in plan.late.items() if buffer in self.arena.offsets}
        may_fail = any(
            isinstance(x, Fault) for step in walk(plan.steps) if isinstance(step, Launch) for x in step.operands
        )
        memory = self.arena.fixed_bytes, len(self._slots)
        return image.Image(tuple(self.kernels), steps, tuple(plan.sizes), *memory, late, may_fail)

    def _steps(self, steps: Sequence[Step], ahead: Mapping[str, Dim]) -> Iterator[image.Step]:
        """`ahead` has the counters of the open loops that stack rows, with the row that is being made counted."""
        for waits, run in itertools.groupby(steps, _waits):
            if not waits:
                yield self._segment(list(run), ahead)
                continue
            for step in run:
                if isinstance(step, Define):
                    yield image.Define(step.symbol, self._scalar(step.count), step.bound, self._fault(step.fault))
                elif isinstance(step, Branch):
                    arms = (tuple(self._steps(arm, ahead)) for arm in (step.then, step.otherwise))
                    yield image.Branch(self._scalar(step.flag), *arms)
                elif isinstance(step, Loop):
                    inner = {**ahead, step.counter: dims.symbol(step.counter) + 1} if step.stacks_rows else ahead
                    flag = step.flag and self._scalar(step.flag)
                    yield image.Loop(step.counter, step.limit, flag, tuple(self._steps(step.body, inner)))

    def _segment(self, steps: Sequence[Step], ahead: Mapping[str, Dim]) -> image.Segment:
        buffers = dict.fromkeys(buffer for step in walk(steps) for buffer in buffers_of(step))
        slots = tuple(
            Argument(self._slots[offset], dims.substitute(buffer.nbytes, ahead))
            for buffer in buffers
            if (offset := self.arena.offsets.get(buffer, 0)) in self._slots
        )
        listed = tuple(map(self._listed, steps))
        symbols = _symbols((listed, slots)) - {step.counter for step in walk(steps) if isinstance(step, Loop)}
        return image.Segment(listed, tuple(sorted(symbols)), tuple(dict.fromkeys(slots)))

    def _listed(self, step: Step) -> image.Launch | image.Require | image.Repeat:
        if isinstance(step, Require):
            return image.Require(step.condition, self._fault(step.fault))
        if isinstance(step, Loop):
            assert step.limit is not None
            return image.Repeat(step.counter, step.limit, tuple(map(self._listed, step.body)))
        assert isinstance(step, Launch)
        source = self.source(step.kernel, len(step.operands))
        pairs = [
            (Argument(Base.ZERO, image.LAST_FAULT - self._fault(x)), "i64")
            if isinstance(x, Fault)
            else (self._place(x), f"*{parameter_type(x.buffer.dtype)}")
            for x in step.operands
        ]
        pairs += (_EXTRAS.get(name, (Argument(Base.ZERO, dims.symbol(name, None)), "i64")) for name in source.extras)
        arguments, types = zip(*pairs)
        aligned = tuple(at for at, (x, type) in enumerate(pairs) if type[0] == "*" and x.offset % 16 == 0)
        kernel = image.Kernel(source.name, source.text, types, aligned, source.warps, source.stages)
        number = self.kernels.setdefault(kernel, len(self.kernels))
        return image.Launch(number, source.programs, arguments, next(self._numbers))

    def _fault(self, fault: Fault) -> int:
        return self.faults.setdefault(fault, len(self.faults))

    def _scalar(self, address: Address) -> image.Scalar:
        return image.Scalar(self._place(address), address.buffer.dtype)

    def _place(self, address: Address) -> Argument:
        buffer, offset = address.buffer, address.offset * address.buffer.dtype.itemsize
        if buffer.tensor is not None:
            return Argument(Base.TENSORS + buffer.tensor, offset)
        if buffer.constant is not None:
            return Argument(Base.WEIGHTS, self.weights[buffer] + offset)
        start = self.arena.offsets[buffer]
        return Argument(self._slots[start], offset) if start in self._slots else Argument(Base.ARENA, start + offset)


def _source(kernel: Any, operands: int) -> Source:
    return routines.emit(kernel, operands) if isinstance(kernel, Opaque) else emitter.emit(kernel, operands)


def _waits(step: Step) -> bool:
    """Whether the host must read something that the device has computed."""
    return any(isinstance(x, Define | Branch) or (isinstance(x, Loop) and x.flag) for x in walk([step]))


def _symbols(item: Any) -> frozenset[str]:
    return frozenset[str]().union(*map(_symbols, item)) if isinstance(item, tuple) else dims.symbols(item)
