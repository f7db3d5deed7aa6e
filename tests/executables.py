"""Executables whose `measure` and `run` are written by hand, for testing what calls them."""

import ctypes
import os
import signal

import numpy as np

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.host import pointer
from graphweld.backends.cpu.llvm.machine_code import linked_code
from graphweld.backends.cpu.runtime.frame import Status, Word
from graphweld.backends.cpu.targets import find_target
from graphweld.backends.interface import find_backend
from graphweld.compiler.driver import CompiledGraph
from graphweld.ir.types import I64, TensorType
from graphweld.runtime.executable import Executable, Stats
from graphweld.runtime.model import Model


def executable(inputs, outputs, run, measure=None, **fields):
    """Both functions take the frame. Without a `measure`, all shapes must be static, and are not checked."""

    def fixed(frame):
        for at, size in enumerate(size for type in [*inputs.values(), *outputs.values()] for size in type.shape):
            shapes(frame)[at] = size

    def native(name, body):
        return k.function(name, [I64], returns=I64)(lambda frame: body(frame) or Status.DONE)

    code = linked_code([native("measure", measure or fixed), native("run", run)], find_target(None))
    fields = {"weights": np.zeros(0, np.uint8), "written": (), **fields}
    return Executable(code=code, inputs=inputs, outputs=outputs, stats=Stats(1, 0, 0, len(code), 0), **fields)


def loaded(executable, threads=None):
    return Model(CompiledGraph(executable, find_backend(None)), threads)


def words(count):
    return TensorType([count], I64)


def shapes(frame):
    return pointer(frame[Word.SHAPES])


def tensor(frame, at, dtype=I64):
    return pointer(pointer(frame[Word.TENSORS])[at], dtype)


def parallel(frame, kernel, tasks):
    """Runs the kernel's tasks, with the call's tensors as their operands."""
    operands = pointer(frame[Word.TENSORS]).address
    k.call(pointer(frame[Word.PARALLEL]).address, frame.address, k.address_of(kernel), operands, tasks)


def in_child(action):
    """The integer that `action` returns in a forked process."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os.write(writer, bytes(ctypes.c_int64(int(action()))))
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with open(reader, "rb") as pipe:
        return ctypes.c_int64.from_buffer_copy(pipe.read()).value
