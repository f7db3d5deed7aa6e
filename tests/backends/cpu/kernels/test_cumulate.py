import numpy as np
import pytest

from graphweld import ops
from graphweld.backends.cpu.kernels.cumulate import cumulate
from graphweld.ir import TensorType, dims
from graphweld.ir.types import DTYPES, NARROW_FLOATS
from tests.native import every_target
from tests.routines import Harness, awkward, outside_calls

ANY = tuple(map(dims.symbol, ("outer", "length", "columns")))
QUICK = {("sum", "float32"), ("sum", "int64"), ("prod", "int8"), ("max", "float64"), ("min", "uint32"), ("min", "bool")}
CASES = [
    pytest.param(kind, dtype, marks=() if (kind, dtype) in QUICK else pytest.mark.exhaustive)
    for kind in ("sum", "prod", "max", "min")
    for dtype in sorted(map(str, DTYPES - NARROW_FLOATS))
    if dtype != "bool" or kind in ("max", "min")
]


def harness(shape, dtype, kind, axis, target=None):
    return Harness(cumulate, ops.cumulate, [TensorType(shape, dtype)], target, kind=kind, axis=axis)


def samples(shape, dtype):
    yield awkward(shape, dtype)
    yield (np.random.default_rng(0).standard_normal(shape) * 2).astype(dtype if "float" in dtype else int).astype(dtype)


@every_target
@pytest.mark.parametrize(("kind", "dtype"), CASES)
def test_any_size(target, kind, dtype):
    rows, strips = harness(ANY[:2], dtype, kind, 1, target), harness(ANY, dtype, kind, 1, target)
    for length in (0, 1, 15, 16, 17, 131):
        for x in samples((70, length), dtype):
            rows.check(x)
        for columns in (0, 1, 7, 16, 64, 67):
            for x in samples((3, length, columns), dtype):
                strips.check(x)


@every_target
@pytest.mark.parametrize(("shape", "axis"), [((1, 9001), 1), ((900, 131), 0), ((2, 9, 3), 1), ((3, 0), 0), ((0, 3), 0)])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_fixed_sizes(target, dtype, shape, axis):
    kernel = harness(shape, dtype, "sum", axis, target)
    for x in samples(shape, dtype):
        kernel.check(x)


def test_a_float_sum_runs_in_double_precision_and_keeps_a_negative_zero():
    (sums,) = harness((5,), "float32", "sum", 0).check(np.array([-0.0, 2**24, 1, 1, -(2**24)], np.float32))
    assert sums.tolist() == [0, 2**24, 2**24, 2**24 + 2, 2]
    assert np.signbit(sums[0])


@pytest.mark.parametrize(("kind", "dtype"), CASES)
def test_neon_code_stands_alone(kind, dtype):
    for shape in (ANY, ANY[:2]):
        assert not outside_calls(harness(shape, dtype, kind, 1, "aarch64").assembly())
