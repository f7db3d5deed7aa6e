"""Running a kernel generator's routine on NumPy arrays, beside the operation's own evaluation."""

import re

import numpy as np

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.llvm.machine_code import assembly
from graphweld.backends.cpu.targets import find_target
from graphweld.ir import TensorType, dims
from graphweld.ir.types import I64, U8
from tests.native import link

_FENCE = 256  # bytes on either side of whatever a routine writes
_UNTOUCHED = 0xA5


def _fenced(size):
    memory = np.full(size + 3 * _FENCE, _UNTOUCHED, U8)
    start = _FENCE + -memory.ctypes.data % 64
    return memory[start : start + size], (memory[:start], memory[start + size :])


class Harness:
    """One routine, compiled once. Its symbols take their values from the arrays, or from keywords of the call."""

    def __init__(self, generate, op, types, target, **attrs):
        self.op, self.types, self.attrs, self.target = op, types, attrs, target
        self.routine = generate(find_target(target).machine, *types, **attrs)
        results = op.infer(*types, **attrs)
        self.results = [results] if isinstance(results, TensorType) else results
        operands = [*types, *self.results]
        self.names = sorted({name for type in operands for size in type.shape for name in dims.symbols(size)})

        @k.function("task", [I64], k.INDEX, [U8], *([type.dtype] for type in operands))
        def function(sizes, task, scratch, *pointers):
            for at, name in enumerate(self.names):
                k.define(name, sizes[at])
            self.routine.body(pointers, task, scratch, None)

        self.function, self.native = function, None

    def assembly(self):
        return assembly([self.function], find_target(self.target))

    def check(self, *arrays, **sizes):
        """Asserts that the results are the operation's, signs of zero included, and returns them."""
        self.native = self.native or link(self.function, self.target)
        sizes |= dims.solve([n for type in self.types for n in type.shape], [n for x in arrays for n in x.shape])
        attrs = {name: sizes.get(str(value), value) for name, value in self.attrs.items()}
        with np.errstate(all="ignore"):
            expected = self.op.evaluate(*arrays, **attrs)
            expected = expected if isinstance(expected, tuple) else [expected]
            expected = [x.astype(type.dtype) for x, type in zip(expected, self.results)]
        areas = [
            _fenced(n) for n in (dims.substitute(self.routine.scratch_bytes, sizes), *(x.nbytes for x in expected))
        ]
        scratch, *outputs = (area for area, _ in areas)
        values = np.array([sizes[name] for name in self.names], I64)
        for task in reversed(range(dims.substitute(self.routine.tasks, sizes))):
            self.native(values, task, scratch, *arrays, *outputs)
        assert all((fence == _UNTOUCHED).all() for _, fences in areas for fence in fences)
        results = [output.view(x.dtype).reshape(x.shape) for output, x in zip(outputs, expected)]
        for result, x in zip(results, expected):
            np.testing.assert_array_equal(result, x)
            np.testing.assert_array_equal(np.signbit(result[x == 0]), np.signbit(x[x == 0]))
        return results


def awkward(shape, dtype, seed=0):
    """Values of every size, with many ties and the type's special values."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return random.random(shape) < 0.3
    if dtype.kind == "f":
        special = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1, -1, np.finfo(dtype).smallest_subnormal]
        plain = random.standard_normal(shape).astype(dtype)
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        special, plain = [low, low + 1, 0, 1, high - 1, high], random.integers(low, high, shape, dtype)
    return np.where(random.random(shape) < 0.2, random.choice(np.array(special, dtype), shape), plain)


def outside_calls(text):
    """The functions that AArch64 assembly calls but does not define."""
    called = set(re.findall(r"\bbl\s+(\S+)", text))
    return called - set(re.findall(r"^(\S+):", text, re.MULTILINE))
