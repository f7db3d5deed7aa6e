"""The constant evaluator. The expected values come from NumPy and from arithmetic."""

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.constants import evaluate
from graphweld.ir import Builder, TensorType, dims
from graphweld.ir.types import F32, I64


@pytest.fixture
def builder():
    with Builder() as builder:
        yield builder


def test_only_what_depends_on_no_input_is_known(builder):
    squares = ops.iota(4) * ops.iota(4)
    assert evaluate(squares + 1).tolist() == [1, 2, 5, 10]
    assert evaluate(squares + builder.parameter(TensorType((4,), I64))) is None
    assert evaluate(ops.entropy()) is None


def test_sizes_stay_symbolic(builder):
    n = dims.symbol("n")
    shape = ops.stack([ops.scalar(n, I64), ops.scalar(3, I64)], 0)
    assert evaluate(shape * 2).tolist() == [2 * n, 6]
    assert evaluate(shape < 0).tolist() == [False, False]
    assert evaluate(shape < 5) is None


def test_a_fault_is_that_of_a_run(builder):
    with pytest.raises(gw.Error, match="division by zero"):
        evaluate(ops.iota(3) / 0)


def test_a_view_of_a_narrow_weight_is_not_copied(builder):
    stored = np.arange(6, dtype=np.float16).reshape(2, 3)
    view = ops.swap_axes(ops.cast(ops.constant(stored), F32))
    array = evaluate(view, lambda value: value.node.inputs[0] if value.made_by(ops.cast) else value)
    np.testing.assert_array_equal(array, stored.T, strict=True)
    assert np.shares_memory(array, stored)
