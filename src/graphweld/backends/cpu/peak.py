"""The most that this machine's cores can compute and read, measured with generated code on the thread pool."""

from __future__ import annotations

import ctypes
import functools
import itertools
import operator
import time
from collections.abc import Callable

import numpy as np

from graphweld import system
from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.kernels.routine import KERNEL_PARAMETERS
from graphweld.backends.cpu.llvm.machine_code import linked_code
from graphweld.backends.cpu.machine import Machine
from graphweld.backends.cpu.microkernels import Microkernel, amx, dots
from graphweld.backends.cpu.microkernels.table import MICROKERNELS
from graphweld.backends.cpu.runtime import loader, pools
from graphweld.backends.cpu.runtime.frame import Word
from graphweld.backends.cpu.runtime.library import Library
from graphweld.backends.cpu.support import support_code
from graphweld.backends.cpu.targets import find_target
from graphweld.backends.interface import Peak
from graphweld.ir import Dim
from graphweld.ir.types import F32, I32, I64
from graphweld.threads import thread_count

_SECONDS = 0.04  # of trials for one figure in one round
_ROUNDS = 4  # the figures take turns, so that a busy moment cannot cover all the trials of one
_STEPS = 1 << 18  # of each chain of multiply-adds: about a millisecond
_CACHE_BYTES = 8 << 20  # more than a few cores' own caches hold, and less than the shared one
_MEMORY_BYTES = 256 << 20
_VECTORS = 8  # loaded in each step


def measure(threads: int | None = None) -> Peak:
    threads, target = thread_count(threads), find_target(None)
    machine = target.machine
    rows = [row for row in MICROKERNELS if row.features <= machine.features and row.lhs != row.accumulator]
    narrow = {f"dot_{row.accumulator}": row for row in reversed(rows)}  # the first row of each kind
    dot_loops = (_tile_dot(name, row) if row.is_amx else _dot(name, machine, row) for name, row in narrow.items())
    functions = [_multiply_add(machine), _sum_share(machine), *dot_loops]
    library = Library(linked_code(functions, target))
    frame = np.zeros(Word.SIZES, I64)
    pools.attach(frame, threads, loader.native_entry(support_code).parallel)
    parallel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(int(frame[Word.PARALLEL]))
    data = system.allocate(_MEMORY_BYTES)
    data.fill(0)  # untouched pages would all be the same page

    def best_time(kernel: str, steps: int) -> float:
        operands = np.array([data.ctypes.data, steps], I64)
        arguments = frame.ctypes.data, library.address(kernel), operands.ctypes.data, threads
        return _best_time(lambda: parallel(*arguments))

    def reading(nbytes: int) -> float:
        step_bytes = threads * _VECTORS * machine.vector_bytes
        steps = nbytes // step_bytes
        return steps * step_bytes / best_time("sum_share", steps) / 1e9

    def computing(kernel: str, products: int) -> float:
        """`products` are those of one lane in one step."""
        return 2 * threads * _STEPS * products * machine.lanes(F32) / best_time(kernel, _STEPS) / 1e9

    def dotting(kernel: str) -> float:
        row = narrow[kernel]
        steps = 4 * amx.SIDE**2 if row.is_amx else _chains(machine, row) * (row.narrow_steps or 1)
        return computing(kernel, steps * row.depth_group)

    def one_round() -> Peak:
        floats = computing("multiply_add", _chains(machine))
        bfloat16s = dotting("dot_float32") if "dot_float32" in narrow else floats
        return Peak(floats, reading(_CACHE_BYTES), reading(_MEMORY_BYTES), dotting("dot_int32"), bfloat16s)

    return functools.reduce(Peak.better, (one_round() for _ in range(_ROUNDS)))


def _best_time(action: Callable[[], None]) -> float:
    times: list[float] = []
    while sum(times) < _SECONDS:
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def _chains(machine: Machine, row: Microkernel | None = None) -> int:
    """Enough to hide the latency on any core, and few enough to stay in registers."""
    return machine.registers * 3 // 4 - (row.narrow_steps if row else 0)


def _multiply_add(machine: Machine) -> k.Function:
    lanes = machine.lanes(F32)

    @k.function("multiply_add", *KERNEL_PARAMETERS)
    def multiply_add(operands: k.Pointer, task: Dim, scratch: k.Pointer, frame: k.Pointer) -> None:
        data, steps = _unpack(operands)
        x = data[k.lane(lanes)]
        totals = [k.Var(data[chain * lanes + k.lane(lanes)]) for chain in range(_chains(machine))]
        for _ in k.loop(steps):
            for total in totals:
                total.value = k.fma(x, x, total.value)
        _keep(totals)

    return multiply_add


def _dot(name: str, machine: Machine, row: Microkernel) -> k.Function:
    lanes = machine.lanes(I32)

    @k.function(name, *KERNEL_PARAMETERS)
    def dot(operands: k.Pointer, task: Dim, scratch: k.Pointer, frame: k.Pointer) -> None:
        data, steps = _unpack(operands)
        words = (data.view(I32)[at * lanes + k.lane(lanes)] for at in range(machine.registers))
        weights = [
            k.bitcast(next(words), row.lhs if row.lhs.itemsize > 1 else row.rhs) for _ in range(row.narrow_steps or 1)
        ]
        totals = [k.Var(k.bitcast(next(words), row.accumulator)) for _ in range(_chains(machine, row))]
        for _ in k.loop(steps):
            for total in totals:
                x = k.bitcast(total.value, row.lhs)  # a product that never changed would leave the loop
                if row.narrow_steps:
                    pairs = (dots.byte_pairs(x, weight) for weight in weights)
                    total.value += dots.widened_pairs(functools.reduce(operator.add, pairs))
                else:
                    total.value = row.dot(total.value, x, weights[0])
        _keep(totals)

    return dot


def _tile_dot(name: str, row: Microkernel) -> k.Function:
    @k.function(name, *KERNEL_PARAMETERS)
    def dot(operands: k.Pointer, task: Dim, scratch: k.Pointer, frame: k.Pointer) -> None:
        with amx.configured(amx.SIDE):
            for _ in k.loop(_unpack(operands)[1]):
                for place in itertools.product(range(2), repeat=2):
                    amx.multiply(row, *place)

    return dot


def _sum_share(machine: Machine) -> k.Function:
    lanes = machine.lanes(F32)

    @k.function("sum_share", *KERNEL_PARAMETERS)
    def sum_share(operands: k.Pointer, task: Dim, scratch: k.Pointer, frame: k.Pointer) -> None:
        data, steps = _unpack(operands)
        totals = [k.Var(k.literal(0, F32, lanes)) for _ in range(_VECTORS)]
        for step in k.loop(steps):
            for at, total in enumerate(totals):
                total.value += data[((task * steps + step) * _VECTORS + at) * lanes + k.lane(lanes)]
        _keep(totals)

    return sum_share


def _unpack(operands: k.Pointer) -> tuple[k.Pointer, Dim]:
    return k.Pointer(operands[0], F32), k.as_index(operands.view(I64)[1])


def _keep(totals: list[k.Var]) -> None:
    """Makes the results matter, so that the work is not removed."""
    first, *others = (total.value for total in totals)
    with k.when(k.any_lane(sum(others, first) < 0)):
        k.pause()
