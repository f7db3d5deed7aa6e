import numpy as np
import pytest

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.loops.printer import format_functions
from graphweld.ir.types import F32, I64
from tests.native import every_target, link, vectorize


@every_target
def test_variables_flow_through_loops_and_branches(target):
    @k.function("collatz", I64, returns=I64)
    def collatz(first):
        n, steps = k.Var(first), k.Var(0)
        with k.repeat():
            k.leave_if(k.equal(n.value, 1))
            with k.when(k.equal(n.value & 1, 0)):
                n.value >>= 1
            with k.otherwise():
                n.value = 3 * n.value + 1
            steps.value += 1
        return steps.value

    assert [link(collatz, target)(n) for n in (1, 6, 27)] == [0, 8, 111]
    assert "repeat:" in format_functions(collatz)


@pytest.mark.parametrize("divisor", [3, 4, "variable"])
def test_index_division_floors(divisor):
    @k.function("divide", [I64], k.INDEX)
    def divide(out, variable):
        for i in k.loop(20):
            out[i] = (i - 10) // (variable if divisor == "variable" else divisor)

    out = np.zeros(20, np.int64)
    link(divide)(out, 7)
    assert out.tolist() == [n // (7 if divisor == "variable" else divisor) for n in range(-10, 10)]


@every_target
@pytest.mark.parametrize("stride", [1, 3])
def test_masked_lanes_touch_nothing(target, stride):
    @k.function("copy", [F32], [F32], k.INDEX)
    def copy(out, x, count):
        at, mask = stride * k.lane(8), k.first_lanes(count, 8)
        k.store(out + at, k.load(x + at, mask), mask)

    out, expected = np.zeros(24, np.float32), np.zeros(24, np.float32)
    link(copy, target)(out, np.arange(1, 25, dtype=np.float32), 5)
    expected[: 5 * stride : stride] = np.arange(1, 25)[: 5 * stride : stride]
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("count", [1, 2, 4, 8])
def test_transposes_and_sums_across_lanes(count):
    @k.function("across", [F32], [F32], [F32])
    def across(x, flipped, sums):
        rows = [x[8 * row + k.lane(8)] for row in range(8)]
        for row, values in enumerate(k.transpose(rows)):
            flipped[8 * row + k.lane(8)] = values
        sums[k.lane(count)] = k.sum_each(rows[:count])

    x = np.arange(64, dtype=np.float32).reshape(8, 8)
    flipped, sums = np.zeros_like(x), np.zeros(count, np.float32)
    link(across)(x, flipped, sums)
    np.testing.assert_array_equal(flipped, x.T)
    np.testing.assert_array_equal(sums, x.sum(1)[:count])


def test_maximum_keeps_nan_from_either_side():
    a, b = [np.nan, 1, 3], [2, np.nan, 5]
    np.testing.assert_array_equal(vectorize(k.maximum, F32, F32)(a, b), [np.nan, np.nan, 5])
    np.testing.assert_array_equal(vectorize(lambda x: k.maximum(2, x), F32)(a), [np.nan, 2, 3])
