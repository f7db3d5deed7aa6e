"""A fused graph is plain data, with no processor behind it."""

import itertools
import pickle

import numpy as np
import pytest

from graphweld import ops
from graphweld.fusion.buffers import Layout, row_major
from graphweld.fusion.contractions import Contraction
from graphweld.fusion.planner import fuse
from graphweld.fusion.steps import Map
from graphweld.ir import dims
from graphweld.passes.expansion import expand
from graphweld.passes.pipeline import lower
from tests.backends.cpu.kernels.test_gemm import convolve
from tests.graphs import assert_close, normal, trace


def fused(function, *examples):
    def layouts(body):
        values = [*body.params, *(value for node in body.nodes for value in node.outputs)]
        return {value: Layout(row_major(value.rank)) for value in values}

    return fuse(expand(lower(trace(function, *examples)), {}), layouts)


def test_its_kernels_hold_no_code():
    weight = normal(8, 5)
    graph = fused(lambda x: ops.softmax(ops.relu(x @ ops.constant(weight) + 1)), normal(3, 8))
    kernels = [launch.kernel for launch in graph.steps]
    assert {type(kernel) for kernel in kernels} == {Contraction, Map}
    assert pickle.loads(pickle.dumps(kernels)) == kernels
    assert np.array_equal(graph.steps[0].operands[1].buffer.constant, weight)


@pytest.mark.parametrize(("outputs", "groups"), [(4, 1), (8, 2), (4, 4), (4, 2)])
def test_a_contraction_says_enough_to_compute_it(outputs, groups):
    x, weight = normal(1, 4, 4, 3), normal(outputs, 4 // groups, 2, 2)
    (launch,) = fused(lambda x, w: ops.conv(x, w, [2, 2], [(1, 1)] * 2, groups=groups), x, weight).steps
    kernel, space = launch.kernel, launch.kernel.space
    (index, guards), axes = space.lhs(), [space.batch, space.row, space.column, *space.taps, space.depth]
    lhs, rhs = kernel.lhs.at(index), kernel.rhs.at(space.rhs(space.column.counter))
    expected = convolve(x, weight, 2, 1, 1, groups).astype(np.float32)
    result = np.zeros_like(expected)
    for point in itertools.product(*(range(axis.extent) for axis in axes)):
        at = dict(zip((axis.name for axis in axes), point))
        if all(dims.evaluate(guard, at) >= 0 for guard in guards):
            place = tuple(dims.evaluate(part, at) for part in space.result())
            result[place] += x.flat[dims.evaluate(lhs, at)] * weight.flat[dims.evaluate(rhs, at)]
    assert_close(result, expected)
