"""Which matrices are packed before a loop, and constants that reach a product through views and regions."""

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.ir import TensorType, symbol
from tests.backends.cpu.kernels.test_gemm import convolve
from tests.graphs import assert_close, normal, trace
from tests.native import RUNNABLE_TARGETS

X, MATRICES = normal(20, 96), normal(3, 96, 96) / 10


def repeat(function, count, x, *sequences, reverse=False):
    """The last of `x = function(step, x, *rows)`."""
    return ops.scan(lambda at, state, rows: ([function(at, *state, *rows)], []), count, [x], sequences, reverse)[0][0]


def chained(x, matrices):
    for matrix in matrices:
        x = np.tanh(x @ matrix)
    return x


def layer(x, matrix):
    return ops.tanh(x @ matrix)


def first(ws):
    return ops.reshape(ops.slice(ws, [0, 0, 0], (1, 96, 96)), (96, 96))


def branching(at, x, ws):
    is_first = ops.equal(at, ops.constant(0, np.int64))
    return ops.branch(is_first, lambda: [layer(x, first(ws))], lambda: [layer(x, ops.take(ws, at, 0))])[0]


def until_two(x, ws):
    def step(at, state):
        return ops.less(at, ops.constant(1, np.int64)), [layer(layer(state[0], first(ws)), ops.take(ws, at, 0))], []

    return ops.while_loop(step, ops.constant(True), [x])[0][0]


LOOPS = {  # each with the matrices that it multiplies by, in order
    "rows": (lambda x, ws: repeat(lambda _, x, w: layer(x, w), 3, x, ws), [0, 1, 2]),
    "rows in reverse": (lambda x, ws: repeat(lambda _, x, w: layer(x, w), 3, x, ws, reverse=True), [2, 1, 0]),
    "picked by the counter": (lambda x, ws: repeat(lambda at, x: layer(x, ops.take(ws, at, 0)), 3, x), [0, 1, 2]),
    "a row of the outer loop": (
        lambda x, ws: repeat(lambda _, x, w: repeat(lambda _, x: layer(x, w), 2, x), 3, x, ws),
        [0, 0, 1, 1, 2, 2],
    ),
    "computed by the outer loop": (
        lambda x, ws: repeat(lambda _, x, w: (v := -w, repeat(lambda _, x: -layer(x, v), 2, x))[1], 3, x, ws),
        [0, 0, 1, 1, 2, 2],
    ),
    "branches": (lambda x, ws: repeat(lambda at, x: branching(at, x, ws), 3, x), [0, 1, 2]),
    "while": (until_two, [0, 0, 0, 1]),
}


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("name", LOOPS)
def test_each_step_multiplies_by_its_own_matrix(name, is_constant):
    function, order = LOOPS[name]
    graph = trace(lambda x, ws: function(x, ops.constant(MATRICES) if is_constant else ws), X, MATRICES)
    assert_close(gw.compile(graph)(X, MATRICES)[0], chained(X, MATRICES[order]), 1e-4)


def test_a_matrix_of_variable_size_is_packed_for_any_number_of_steps():
    size, steps = symbol("size"), symbol("steps")
    types = [TensorType(shape, X.dtype) for shape in ((symbol("rows"), size), (size, size), (steps,))]
    model = gw.compile(trace(lambda x, w, _: repeat(lambda _, x: layer(x, ops.swap_axes(w)), steps, x), *types))
    for rows, size, steps in [(20, 96, 3), (1, 1, 2), (3, 17, 0), (0, 5, 2), (4, 0, 2), (13, 65, 1)]:
        x, w = normal(rows, size), normal(size, size, seed=1) / 10
        assert_close(model(x, w, normal(steps))[0], chained(x, [w.T] * steps), 1e-4)


def test_a_matrix_that_the_loop_updates_in_place_is_packed_at_each_step():
    def function(x, w):
        def step(at, state, _):
            y = layer(*state)
            return [y, ops.scatter(state[1], [at], ops.reshape(ops.slice(y, [0, 0], (1, 96)), (96,)))], []

        return ops.scan(step, 3, [x, -w])[0][0]

    x, w = X, -MATRICES[0]
    for at in range(3):
        x = np.tanh(x @ w)
        w[at] = x[0]
    assert_close(gw.compile(trace(function, X, MATRICES[0]))(X, MATRICES[0])[0], x, 1e-4)


def test_a_loop_reads_the_rows_of_a_matrix_that_it_also_packs():
    weight, x = normal(520, 520) / 30, normal(2, 520)
    graph = trace(lambda x: repeat(lambda _, x, row: layer(x, w) + row, 520, x, w := ops.constant(weight)), x)
    model, expected = gw.compile(graph), x
    for row in weight:
        expected = np.tanh(expected @ weight) + row
    assert model.stats.weight_bytes < 1.2 * weight.nbytes
    assert_close(model(x)[0], expected, 1e-4)


@pytest.mark.parametrize("stored", [np.float32, np.float16])
def test_a_constant_is_packed_through_a_chain_of_views(stored):
    weight = (normal(50, 2, 192) / 10).astype(stored)

    def function(x):
        w = ops.slice(ops.cast(ops.constant(weight), np.float32), [1, 0, 191], (48, 2, 96), [1, 1, -2])
        return repeat(lambda _, x: layer(x, ops.swap_axes(ops.reshape(w, (96, 96)))), 2, x)

    matrix = weight[1:49, :, ::-2].reshape(96, 96).T.astype(np.float32)
    assert_close(gw.compile(trace(function, X))(X)[0], chained(X, [matrix] * 2), 1e-4)


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
@pytest.mark.parametrize(("dtype", "groups"), [(np.float64, 3), (np.float32, 17), (np.float64, 17)])
def test_groups_wider_than_a_vector_may_straddle_panels(dtype, groups, target):
    x, weight = normal(1, 16 * groups, 3, 9, dtype=dtype), normal(16 * groups, 16, 3, 3, dtype=dtype)
    image = TensorType((symbol("batch"), 16 * groups, symbol("height", 1), symbol("width", 1)), x.dtype)
    graph = trace(lambda x: ops.conv(x, ops.constant(weight), [1, 1], [(1, 1)] * 2, groups=groups), image)
    assert_close(gw.compile(graph, target=target)(x)[0], convolve(x, weight, 1, 1, 1, groups).astype(dtype))
