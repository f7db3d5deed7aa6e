import numpy as np
import pytest

from graphweld import ops
from graphweld.backends.cpu.kernels.top_k import top_k
from graphweld.ir import TensorType, dims
from graphweld.ir.types import DTYPES, NARROW_FLOATS
from tests.native import every_target
from tests.routines import Harness, awkward, outside_calls

ROWS, SIZE, K = map(dims.symbol, ("rows", "size", "k"))


def harness(shape, dtype, k, target=None, largest=True):
    return Harness(top_k, ops.top_k, [TensorType(shape, dtype)], target, k=k, largest=largest)


@every_target
@pytest.mark.parametrize(
    ("dtype", "largest"),
    [(name, at % 2 == 0) for at, name in enumerate(sorted(map(str, DTYPES - NARROW_FLOATS)))] + [("float32", True)],
)
def test_every_type_at_any_size(target, dtype, largest):
    kernel = harness((ROWS, SIZE), dtype, K, target, largest)
    for size in (0, 1, 2, 15, 16, 17, 31, 32, 63, 64, 65, 97, 192, 193, 1000, 5003):
        for k in {0, 1, 5, size // 20, size // 5, size // 2, size}:
            if k <= size:
                kernel.check(awkward((3, size), dtype, seed=k), k=k)
    kernel.check(awkward((0, 9), dtype), k=2)
    kernel.check(awkward((700, 40), dtype), k=2)


@every_target
@pytest.mark.parametrize(
    ("shape", "k"), [((1, 122_640), 400), ((30_011,), 30_011), ((9, 70, 8), 2), ((0,), 0), ((4, 1), 1)]
)
def test_fixed_sizes(target, shape, k):
    harness(shape, "float32", k, target).check(np.random.default_rng(0).standard_normal(shape, np.float32))


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_rows_that_defeat_the_first_limit(dtype, largest):
    at = np.arange(4099)
    low, high = (-np.inf, np.nan) if dtype == "float32" else (-(2**31), 2**31 - 1)
    rows = [at, -at, at * 0, at % 16 * 10_000 + at, at % 16 * -10_000 - at, np.where(at % 900, low, at)]
    rows += [np.full(at.shape, low), np.full(at.shape, high), np.where(at < 4090, high, low)]
    kernel = harness((ROWS, SIZE), dtype, K, largest=largest)
    for k in (1, 7, 100, 900):
        kernel.check(np.array(rows).astype(dtype), k=k)


def test_ties_keep_their_order_and_nan_is_largest():
    values, places = harness((6,), "float32", 5).check(np.array([-0.0, np.inf, 0.0, -np.nan, -1, -0.0], np.float32))
    assert places.tolist() == [3, 1, 0, 2, 5]
    assert np.signbit(values[2:]).tolist() == [True, False, True]


@pytest.mark.parametrize("dtype", ["float32", "float64", "bool"])
def test_neon_code_stands_alone(dtype):
    assert not outside_calls(harness((ROWS, SIZE), dtype, K, "aarch64").assembly())
