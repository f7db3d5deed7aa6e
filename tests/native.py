"""Running one loop IR function on NumPy arrays."""

import ctypes

import numpy as np
import pytest

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.llvm.machine_code import linked_code
from graphweld.backends.cpu.runtime.library import Library
from graphweld.backends.cpu.targets import TARGETS, find_target

RUNNABLE_TARGETS = [name for name, target in TARGETS.items() if target.runs_here]
every_target = pytest.mark.parametrize("target", RUNNABLE_TARGETS)
_WITH_DOTS = {find_target(None).name, *(["x86-64-v3+vnni"] * find_target("x86-64-v3+vnni").runs_here)}
every_integer_target = pytest.mark.parametrize("target", sorted(_WITH_DOTS.union(RUNNABLE_TARGETS)))


def link(function, target=None):
    """A Python callable for a function whose parameters are pointers (pass arrays) and integers."""
    library = Library(linked_code([function], find_target(target)))
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(function.params))

    def call(*arguments):
        entry = signature(library.address(function.name))
        return entry(*(x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments))

    return call


def vectorize(generate, *dtypes, result=None, lanes=8, target=None):
    """A function of arrays that applies `generate(*registers)` to each group of `lanes` elements."""
    dtypes = [np.dtype(dtype) for dtype in dtypes]
    result = np.dtype(result or dtypes[0])

    @k.function("map", k.INDEX, [result], *([dtype] for dtype in dtypes))
    def function(count, out, *operands):
        for i in k.loop(count // lanes):
            at = i * lanes + k.lane(lanes)
            out[at] = generate(*(operand[at] for operand in operands))

    native = link(function, target)

    def apply(*arrays):
        count = len(arrays[0])
        padded = [np.resize(np.asarray(x, dtype), count + -count % lanes) for x, dtype in zip(arrays, dtypes)]
        out = np.empty(len(padded[0]), result)
        native(len(out), out, *padded)
        return out[:count]

    return apply
