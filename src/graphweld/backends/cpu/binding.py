"""An executable, loaded and described to the native entry. No reference here is circular, so all is freed at once."""

from __future__ import annotations

import functools
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from graphweld.backends.cpu import pool, system
from graphweld.backends.cpu.host import immortal
from graphweld.backends.cpu.kernels.frame import Status, Word
from graphweld.backends.cpu.llvm.machine_code import Library, object_code
from graphweld.backends.cpu.python_entry import Process, Row, Seat, Table, define_entry, define_poll
from graphweld.backends.cpu.python_objects import DENSE, WRITABLE, builtin_maker, numpy_function
from graphweld.backends.cpu.targets import find_target
from graphweld.compiler import cache
from graphweld.ir.types import I64, Array
from graphweld.runtime.executable import Executable

Allocator = Callable[[tuple[int, ...]], tuple[Any, int]]  # from a shape to an output and its dense elements' address


class _Entry:
    """The native entry, and the words that all models share."""

    def __init__(self) -> None:
        target = find_target(None)
        code = cache.support_code("entry", target, lambda: object_code([define_entry(target), define_poll()], target))
        names = ["entry", "check_signals"]
        self._library = Library(code, names)
        entry, self.poll = map(self._library.address, names)
        self.bind = builtin_maker("model", entry)
        self.process = np.zeros(len(Process), I64)
        self.process[Process.ARRAY_TYPE] = id(np.ndarray)
        self.process[Process.NEW_ARRAY] = numpy_function("PyArray_NewFromDescr")
        self.process[Process.SAME_DTYPE] = numpy_function("PyArray_EquivTypes")
        self._begin_process(threading.main_thread().ident)
        system.after_fork(lambda: self._begin_process(threading.get_ident()))

    def _begin_process(self, main_thread: int | None) -> None:
        self.process[Process.MAIN_THREAD] = main_thread
        self.process[Process.SEED] = int.from_bytes(os.urandom(8), signed=True)


@functools.cache
def _entry() -> _Entry:
    return immortal(_Entry())


class Binding:
    def __init__(self, executable: Executable, threads: int, allocators: Sequence[Allocator] = ()) -> None:
        self._library = Library(executable.code, ["measure", "run"])
        self._executable, self._allocators = executable, tuple(allocators)
        self._table = table = np.concatenate([np.zeros(Table.ROWS, I64), _rows(executable).ravel()])
        self._add_seat = _Seats(executable, threads, table).add
        table[Table.PROCESS] = _entry().process.ctypes.data
        table[Table.INPUTS], table[Table.OUTPUTS] = len(executable.inputs), len(executable.outputs)
        table[Table.MEASURE], table[Table.RUN] = self._library.address("measure"), self._library.address("run")
        table[Table.IS_BRIEF] = executable.is_brief
        table[Table.WRITES], table[Table.HAS_LATE] = bool(executable.written), bool(executable.late)
        table[Table.ADD_SEAT] = id(self._add_seat)
        table[Table.ALLOCATORS] = id(self._allocators) if allocators else 0

    def function(self, fallback: Callable[..., Any]) -> Callable[..., Any]:
        """A built-in function that runs the model on dense arrays that fit, and passes other arguments on."""
        return _entry().bind((self._table, fallback, self))


def _rows(executable: Executable) -> Array:
    tensors = [*executable.inputs.items(), *executable.outputs.items()]
    rows, start = np.zeros((len(tensors), len(Row)), I64), 0
    for at, (row, (name, type)) in enumerate(zip(rows, tensors)):
        row[Row.DTYPE], row[Row.ITEMSIZE] = id(type.dtype), type.dtype.itemsize
        row[Row.RANK], row[Row.SHAPE] = type.rank, start
        if at < len(executable.inputs):
            row[Row.FLAGS] = DENSE | (WRITABLE if name in executable.written else 0)
        else:
            row[Row.IS_LATE] = name in executable.late
        start += type.rank
    return rows


class _Seats:
    """One seat for each of the most calls that were ever in progress at once."""

    def __init__(self, executable: Executable, threads: int, table: Array) -> None:
        self._executable, self._table = executable, table
        self._borrowed: list[object] = []
        self._frame = frame = np.zeros(Word.SIZES + len(executable.symbols), I64)
        frame[Word.THREADS] = 1
        frame[Word.WEIGHTS] = executable.weights.ctypes.data
        frame[Word.POLL] = _entry().poll
        if executable.is_parallel:
            pool.attach(frame, threads)

    def add(self) -> int:
        seat = _Seat(self._executable, self._frame)
        reserve, fail, address = seat.reserve, seat.fail, seat.words.ctypes.data
        self._borrowed += [reserve, fail]
        seat.words[Seat.RESERVE], seat.words[Seat.FAIL] = id(reserve), id(fail)
        # Should two threads race here, one seat drops off the list and serves only this call.
        seat.words[Seat.NEXT], self._table[Table.FIRST_SEAT] = self._table[Table.FIRST_SEAT], address
        return address


class _Seat:
    def __init__(self, executable: Executable, blank_frame: Array) -> None:
        self._executable = executable
        self._workspace: Array = None
        types = [*executable.inputs.values(), *executable.outputs.values()]
        lengths = [Seat.FRAME, len(blank_frame), sum(type.rank for type in types), len(types), len(executable.inputs)]
        _, shapes, tensors, ends, total = itertools.accumulate(lengths)
        self.words = words = system.allocate(8 * total).view(I64)
        self._frame = frame = words[Seat.FRAME : shapes]
        base = words.ctypes.data
        frame[:] = blank_frame
        frame[Word.HOST], frame[Word.SHAPES], frame[Word.TENSORS] = base, base + 8 * shapes, base + 8 * tensors
        words[Seat.TAKEN] = True
        words[Seat.CAPACITY] = -1  # so that even an empty workspace gets an address
        words[Seat.ENDS] = base + 8 * ends
        words[Seat.OWN_WORDS] = len(frame) - Word.FAULT
        words[Seat.PROCESS] = _entry().process.ctypes.data

    def reserve(self) -> None:
        needed, former = int(self._frame[Word.WORKSPACE_BYTES]), int(self.words[Seat.CAPACITY])
        # Room to spare keeps an input that grows a little at each call from mapping fresh pages every time.
        size = max(needed, former + former // 4)
        self.words[Seat.CAPACITY], self._workspace = -1, None  # never hold both
        self._workspace = system.allocate(size)
        self._frame[Word.WORKSPACE] = self._workspace.ctypes.data
        self.words[Seat.CAPACITY] = size

    def fail(self) -> NoReturn:
        status = int(self.words[Seat.STATUS])
        if status == Status.TOO_LARGE:
            raise system.out_of_memory("this call's workspace, or one of its sizes overflows 64 bits")
        if status < Status.FIRST_FAULT:
            raise system.out_of_memory("this call's outputs")
        sizes = dict(zip(self._executable.symbols, self._frame[Word.SIZES :].tolist()))
        raise self._executable.faults[status - Status.FIRST_FAULT].error(sizes)
