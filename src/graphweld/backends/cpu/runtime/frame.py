"""How generated code and its caller talk: one array of int64 words, the frame. No address is baked into the code.

A compiled graph exports two functions, each of which takes the frame and returns a `Status` or a fault's number.

`measure` reads the inputs' dimensions, checks them, and works out the outputs' dimensions and the workspace's size.
`run` computes the outputs. It writes to an input only when nothing can fail any more.

A frame starts as zeros and may serve call after call, but only one at a time. All tensors are dense and row-major.
"""

from __future__ import annotations

from enum import IntEnum


class Word(IntEnum):
    # The caller sets these before `measure`.
    SHAPES = 0  # int64[]: the dimensions of each input, then those of each output
    THREADS = 1  # how many scratch areas to plan

    # `measure` sets these.
    WORKSPACE_BYTES = 2
    SCRATCH_BYTES = 3  # thread t's scratch area is at WORKSPACE + t * SCRATCH_BYTES

    # The caller sets these before `run`.
    WEIGHTS = 4
    WORKSPACE = 5  # aligned to a cache line
    TENSORS = 6  # address[]: each input, then each output. `run` fills in the late outputs, and their dimensions
    PARALLEL = 7  # void (frame, kernel, operands, tasks): runs the tasks 0 .. tasks - 1, in any order and anywhere
    POOL = 8  # for PARALLEL's own use
    POLL = 9  # int64 (frame), or null: called on the caller's thread in long loops; not 0 cancels the call
    HOST = 10  # for POLL's own use
    ENTROPY = 11  # fresh random bits
    BORROWED = 12  # another program's weights

    # The generated code's own.
    FAULT = 13
    SIZES = 14  # from here on: the symbols' values


class Status(IntEnum):
    DONE = 0
    MISMATCH = 1  # the inputs' dimensions do not fit their types
    TOO_LARGE = 2  # the workspace's size overflows
    GROW = 3  # a size that depends on the data outgrew its room: `measure` and `run` again, with the same frame
    CANCELLED = 4
    FIRST_FAULT = 5  # this and above: an index into the list of faults
