"""Takes an image's steps for one call. The host waits for the device only to read a size, a flag or a fault."""

from __future__ import annotations

import ctypes
import functools
import itertools
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from graphweld import system
from graphweld.backends.cuda import image
from graphweld.backends.cuda.image import Base, Image, Scalar, Segment
from graphweld.backends.cuda.runtime.arrays import DeviceArray, as_bytes
from graphweld.backends.cuda.runtime.device import Call, Device, Replay
from graphweld.fusion.magnitudes import LARGEST
from graphweld.ir import dims
from graphweld.ir.types import I64, U8, TensorType
from graphweld.runtime.executable import Executable

_KEPT_LAUNCHES, _GRAPH_OVERHEAD = 1 << 16, 16  # a graph takes room as if it had that many more
_LARGEST_GRAPH = 1 << 14  # launches. A longer loop runs in pieces that are not kept
_MOST_PROGRAMS = 2**31 - 1


class Runner:
    """Holds the weights and the arena. It serves one call at a time."""

    def __init__(self, executable: Executable, code: Image, device: Device) -> None:
        self.executable, self.image, self.device = executable, code, device
        self.sizes: dict[str, int] = {}
        self._count = len(executable.inputs) + len(executable.outputs)
        self._memory: list[Any] = [None] * (Base.TENSORS + self._count + code.slots)  # a tensor for each base
        self._bases = [0] * len(self._memory)
        self._graphs: dict[tuple[int, ...], tuple[Replay, int]] = {}  # with their room, the latest last
        self._room = _KEPT_LAUNCHES
        self._may_fail = code.may_fail
        self._has_run = False  # since the status was last read

    def run(self, tensors: Sequence[torch.Tensor | None], sizes: Mapping[str, int]) -> dict[int, torch.Tensor]:
        """Takes the inputs and then the outputs. Returns the bytes at which the late outputs start, until next time."""
        memory, self.sizes = self._memory, dict(sizes)
        with self.device.turn(itertools.chain(memory, tensors)):
            if memory[Base.WEIGHTS] is None:
                self._allocate()
            self._bases[Base.ENTROPY] = secrets.randbits(63)
            try:
                for base, tensor in enumerate(tensors, Base.TENSORS):
                    self._hold(base, tensor)
                self._take(self.image.steps)
                self._check()
                return {
                    at: self._bytes(place) for at, place in self.image.late.items() if memory[place.base] is not None
                }
            except BaseException:
                memory[Base.STATUS].zero_()
                raise
            finally:
                memory[Base.TENSORS : Base.TENSORS + self._count] = [None] * self._count

    def _allocate(self) -> None:
        memory = self.device.memory
        self._hold(Base.STATUS, memory.zeros([TensorType((1,), I64)])[0].tensor)
        self._hold(Base.ARENA, memory.empty([self.image.arena_bytes], U8))
        self._hold(Base.WEIGHTS, memory.copied(self.executable.weights, U8))

    def _hold(self, base: int, tensor: torch.Tensor | None) -> None:
        self._memory[base], self._bases[base] = tensor, 0 if tensor is None else tensor.data_ptr()

    def _value(self, size: dims.Dim) -> int:
        return dims.evaluate(size, self.sizes)

    def _bytes(self, place: image.Argument) -> torch.Tensor:
        return as_bytes(self._memory[place.base])[self._value(place.offset) :]

    def _read(self, scalar: Scalar) -> int:
        self._check()
        return int(DeviceArray(self._bytes(scalar.place)[: scalar.dtype.itemsize]).copy().view(scalar.dtype)[0])

    def _check(self) -> None:
        if self._may_fail and self._has_run and (status := self._memory[Base.STATUS].item()):
            self._fail(image.LAST_FAULT - status)
        self._has_run = False

    def _fail(self, fault: int) -> None:
        raise self.executable.faults[fault].error(self.sizes)

    def _take(self, steps: Sequence[image.Step]) -> None:
        for step in steps:
            match step:
                case Segment():
                    self._segment(step)
                case image.Define():
                    count = self._read(step.size)
                    if count < 0 or (step.bound is not None and count > self._value(step.bound)):
                        self._fail(step.fault)
                    self.sizes[step.symbol] = count
                case image.Branch():
                    self._take(step.then if self._read(step.flag) else step.otherwise)
                case image.Loop():
                    for self.sizes[step.counter] in itertools.count():
                        is_over = step.limit is not None and self.sizes[step.counter] >= self._value(step.limit)
                        if is_over or (step.flag and not self._read(step.flag)):
                            break
                        self._take(step.body)

    def _segment(self, segment: Segment) -> None:
        key = id(segment), *(self.sizes.get(name, 0) for name in segment.symbols)
        if key in self._graphs:  # then the slots have been large enough once
            replay, _ = self._graphs[key] = self._graphs.pop(key)
        else:
            replay = self._record(key, segment)
        self._has_run = True
        replay(self._bases)

    def _keep(self, key: tuple[int, ...], replay: Replay, launches: int) -> None:
        self._graphs[key] = replay, launches + _GRAPH_OVERHEAD
        self._room -= launches + _GRAPH_OVERHEAD
        while self._room < 0:
            self._room += self._graphs.pop(next(iter(self._graphs)))[1]

    def _record(self, key: tuple[int, ...], segment: Segment) -> Replay:
        if any(abs(self._value(size)) >= LARGEST for size in self.image.sizes):
            raise system.out_of_memory("this call's workspace, or one of its sizes overflows 64 bits")
        launches = self._launches(segment.steps)
        first = list(itertools.islice(launches, _LARGEST_GRAPH))
        for base, nbytes in segment.slots:
            self._make_room(base, self._value(nbytes))
        if self.image.timings or len(first) == _LARGEST_GRAPH:
            return functools.partial(self._in_pieces, itertools.chain(first, launches))
        replay = self.device.record([call for _, call in first]) if first else lambda bases: None
        self._keep(key, replay, len(first))
        return replay

    def _in_pieces(self, launches: Iterator[tuple[int, Call]], bases: Sequence[int]) -> None:
        while piece := list(itertools.islice(launches, 1 if self.image.timings else _LARGEST_GRAPH)):
            replay = functools.partial(self.device.record([call for _, call in piece]), bases)
            if self.image.timings:
                row = (ctypes.c_int64 * 2).from_address(self.image.timings + 16 * piece[0][0])
                row[0], row[1] = row[0] + self.device.nanoseconds(replay), row[1] + 1
            else:
                replay()

    def _launches(self, steps: Sequence[image.Launch | image.Require | image.Repeat]) -> Iterator[tuple[int, Call]]:
        for step in steps:
            if isinstance(step, image.Repeat):
                for count in range(self._value(step.times)):
                    self.sizes[step.counter] = count
                    yield from self._launches(step.body)
            elif isinstance(step, image.Require):
                if self._value(step.condition) < 0:
                    self._fail(step.fault)
            elif (programs := self._value(step.programs)) > _MOST_PROGRAMS:
                raise system.out_of_memory(f"a kernel of {programs} programs")
            elif programs > 0:
                arguments = [(base, self._value(offset)) for base, offset in step.arguments]
                yield step.number, Call(self.image.kernels[step.kernel], programs, arguments)

    def _make_room(self, base: int, nbytes: int) -> None:
        """A slot keeps its contents as it grows, since a loop may be stacking rows in it."""
        old = self._memory[base]
        if nbytes > (held := 0 if old is None else len(old)):
            new = self.device.memory.empty([max(nbytes, held + held // 2)], U8)
            if held:
                new[:held].copy_(old)
            self._hold(base, new)
