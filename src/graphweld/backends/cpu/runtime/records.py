"""The words through which the loader describes a model to the native entry."""

from __future__ import annotations

from enum import IntEnum, auto

# An array's flags.
DENSE = 0x0101  # C-contiguous and aligned
WRITABLE = 0x0400


class Process(IntEnum):
    """The words that all models share."""

    ARRAY_TYPE = 0
    NEW_ARRAY = auto()
    SAME_DTYPE = auto()
    MAIN_THREAD = auto()
    SEED = auto()


class Table(IntEnum):
    """A model's words. The Python objects among them are borrowed."""

    PROCESS = 0
    INPUTS = auto()
    OUTPUTS = auto()
    MEASURE = auto()
    RUN = auto()
    IS_BRIEF = auto()
    WRITES = auto()  # whether any input is written
    HAS_LATE = auto()
    FIRST_CONTEXT = auto()
    ADD_CONTEXT = auto()  # Python's () -> the address of a context, already taken
    ALLOCATORS = auto()  # null for NumPy's, or a tuple with Python's (shape) -> (output, address) for each output
    MOST_CAPACITY = auto()  # of any context
    ROWS = auto()  # from here on: a `Row` for each input, then for each output


class Row(IntEnum):
    DTYPE = 0
    ITEMSIZE = auto()
    RANK = auto()
    SHAPE = auto()  # where its dimensions start among the frame's
    FLAGS = auto()  # those that an input must have
    IS_LATE = auto()


class Context(IntEnum):
    """A call context: what one call in progress needs. A model's contexts form a list that only grows."""

    NEXT = 0
    TAKEN = auto()
    IS_MEASURED = auto()  # `measure` has passed the dimensions now in the frame
    CAPACITY = auto()  # the workspace's bytes
    ENDS = auto()  # address[]: the end of each input
    OWN_WORDS = auto()  # how many of the frame's words are the generated code's own
    STATUS = auto()  # of a call that failed
    RESERVE = auto()  # Python's () -> None, which fits the workspace to the frame
    FAIL = auto()  # Python's () -> never, which raises the error for STATUS
    PROCESS = auto()
    THREAD_STATE = auto()  # null while the interpreter's lock is held
    NEXT_POLL = auto()
    FRAME = 16  # from here on
