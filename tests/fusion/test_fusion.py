"""Which operations share a kernel."""

import numpy as np
import pytest

from benchmarks.workloads import WORKLOADS
from graphweld import ops
from tests.graphs import normal, trace, writing
from tests.plans import dump, operations, scheduled


def lstm_cell(gates, cell):
    i, f, g, o = ops.split(gates, 1, [cell.shape[1]] * 4)
    cell = ops.sigmoid(f) * cell + ops.sigmoid(i) * ops.tanh(g)
    return ops.sigmoid(o) * ops.tanh(cell), cell


@pytest.mark.parametrize(("batch", "hidden"), [(1, 7), (3, 20), (64, 512)])
def test_an_lstm_cells_pointwise_part_is_one_kernel(batch, hidden):
    assert len(operations(trace(lstm_cell, normal(batch, 4 * hidden), normal(batch, hidden)))) == 1


@pytest.mark.parametrize(("name", "cells"), [("lstm_cell_fused", 1), ("lstm_unrolled", 5)])
def test_the_dumped_lstms_have_at_most_one_pointwise_kernel_for_each_cell(name, cells):
    kernels = operations(dump(name))
    assert sum("tanh" in names for names in kernels) >= cells
    assert sum("matmul" not in names for names in kernels if names) <= cells


def test_the_dumped_adam_step_has_at_most_one_pointwise_kernel_for_each_parameter():
    kernels = operations(dump("adam_step", shapes=WORKLOADS["adam_step"].shapes))
    assert any("sqrt" in names for names in kernels)
    assert sum("matmul" not in names for names in kernels if names) <= 2


def test_an_update_in_place_is_one_kernel_with_no_temporary():
    def adam(weight, gradient, mean, square):
        mean, square = mean * 0.9 + gradient * 0.1, square * 0.999 + gradient * gradient * 0.001
        return weight - mean / (ops.sqrt(square) + 1e-8) * 1e-3, mean, square

    work = scheduled(writing(trace(adam, *[normal(300, 70)] * 4), "x0", "x2", "x3"))
    assert (len(work.launches), work.launcher.arena.nbytes) == (1, 0)


def test_the_ssds_backbone_has_no_kernel_for_a_scale_bias_residual_or_relu():
    kernels = operations(dump("ssd512"))
    kernels = kernels[: max(at for at, names in enumerate(kernels) if "conv" in names)]
    assert sum("conv" in names for names in kernels) > 20
    assert all(names <= {"pad", "pool"} for names in kernels if "conv" not in names)


def test_a_product_takes_its_bias_residual_and_activation():
    weight, bias = normal(40, 50), normal(50)
    graph = trace(
        lambda x, skip: ops.relu(x @ ops.constant(weight) + ops.constant(bias) + skip), normal(30, 40), normal(30, 50)
    )
    assert operations(graph) == [{"matmul", "add", "maximum"}]


def test_views_and_a_concat_cost_no_kernel():
    def function(x, y):
        return ops.tanh(ops.concat([ops.swap_axes(x), ops.broadcast(y, (9, 4))], 1))

    assert len(operations(trace(function, normal(5, 9), normal(4)))) == 1


def test_a_result_that_is_needed_at_another_place_starts_a_kernel():
    def function(x):
        y = ops.exp(x)
        return y + ops.flip(y, 0)

    assert operations(trace(function, np.zeros(100, np.float32))) == [{"exp"}, {"add"}]
