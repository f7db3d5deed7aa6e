"""Loops, branches, and sizes that change from call to call, against NumPy."""

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.ir import TensorType, symbol
from tests.fences import assert_results, compiled
from tests.graphs import normal
from tests.native import every_target

N, K, M = map(symbol, "nkm")
SIZES = [(17, 33, 65), (0, 3, 4), (3, 0, 4), (3, 4, 0), (1, 1, 1), (200, 2100, 130), (2, 5, 3)]
FUNCTIONS = {
    "product": (lambda a, b: a @ b, lambda a, b: a @ b),
    "last columns": (lambda a, b: ops.slice_range(a @ b, 1, -3, None) * 2, lambda a, b: (a @ b)[:, -3:] * 2),
    "flattened": (lambda a, b: ops.reshape(ops.swap_axes(a), [N * K]) + 1, lambda a, b: a.T.ravel() + 1),
    "concat": (lambda a, b: ops.concat([a, a @ b, a], 1), lambda a, b: np.concatenate([a, a @ b, a], 1)),
    "sum": (lambda a, b: ops.reduce(ops.abs(b), "sum", 0), lambda a, b: np.abs(b).sum(0)),
    "pad": (lambda a, b: ops.pad(a, [(1, 2), (2, 0)]), lambda a, b: np.pad(a, [(1, 2), (2, 0)])),
}


@every_target
@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_model_serves_every_size(name, target):
    function, reference = FUNCTIONS[name]
    model = compiled(function, TensorType((N, K)), TensorType((K, M)), target=target)
    for n, k, m in SIZES:
        a, b = normal(n, k), normal(k, m, seed=1)
        assert_results(model(a, b), reference(a.astype(float), b.astype(float)))


@pytest.mark.parametrize("name", ["row", "depth", "size", "lane", "n0", "steps0"])
def test_a_size_may_have_a_name_that_the_compiler_likes_too(name):
    def function(x, w, count):
        return ops.narrow(x @ w, 1, 0, ops.define_size(count, 9))

    x, w, count = normal(37, 7), normal(7, 9), np.array(4)
    assert_results(compiled(function, TensorType((symbol(name), 7)), w, count)(x, w, count), (x @ w)[:, :4])


@pytest.mark.parametrize("reverse", [False, True])
def test_a_recurrence_of_any_length(reverse):
    def function(xs, state, w):
        def step(_, carried, rows):
            new = ops.tanh(carried[0] @ w + rows[0])
            return [new, carried[0]], [new]

        finals, stacks = ops.scan(step, N, [state, state], [xs], reverse)
        return *finals, *stacks

    state, w = normal(3, 40), normal(40, 40) / 10
    model = compiled(function, TensorType((N, 3, 40)), state, w)
    for length in (5, 0, 1, 2, 70):
        xs, stack = normal(length, 3, 40), np.zeros((length, 3, 40))
        last = before = state.astype(float)
        for at in range(length)[:: -1 if reverse else 1]:
            last, before = np.tanh(last @ w + xs[at]), last
            stack[at] = last
        assert_results(model(xs, state, w), last, before, stack)


def test_a_loop_may_multiply_by_another_slice_at_each_step():
    def function(x, w, starts):
        return ops.scan(
            lambda _, __, row: ([], [x @ ops.narrow(w, 0, ops.define_size(row[0], 40), 8)]), 3, [], [starts]
        )[1]

    x, w, starts = arrays = normal(4, 8), normal(48, 20), np.array([1, 9, 30])
    assert_results(compiled(function, *arrays)(*arrays), [x @ w[at : at + 8] for at in starts])


def test_a_slice_in_a_loop_is_checked_before_it_is_read():
    def function(xs, w):
        return ops.scan(lambda _, __, row: ([], [row[0] @ ops.narrow(w, 0, 0, K)]), N, [], [xs])[1]

    with pytest.raises(gw.Error):
        compiled(function, TensorType((N, 2, K)), TensorType((M, 20)))(normal(3, 2, 500), normal(8, 20))


def test_a_long_chain_of_reshapes_that_do_not_line_up():
    shapes = [(10, 21), (6, 35)] * 15

    def function(x):
        for shape in shapes:
            x = ops.reshape(ops.swap_axes(x), shape)
        return x

    x = expected = normal(6, 35)
    for shape in shapes:
        expected = expected.T.reshape(shape)
    assert_results(compiled(function, x)(x), expected, tolerance=0)


def count_up(x, count):
    """x + count, and the rows x, x + 1 and so on before it."""
    (last,), (rows,) = ops.while_loop(lambda at, state: (at + 1 < count, [state[0] + 1], state), count > 0, [x])
    return last, rows


def test_a_while_loops_stack_grows_as_needed():
    x = normal(5)
    model = compiled(count_up, x, np.array(0))
    for count in (0, 1, 64, 65, 1000, 2):
        assert_results(model(x, count), x + count, x + np.arange(count)[:, None])


def test_a_stack_grows_inside_another_loop():
    def function(x, counts):
        return ops.scan(lambda _, __, row: ([], [ops.reduce(count_up(x, row[0])[1], "sum", 0)]), 4, [], [counts])[1]

    x, counts = normal(5), np.array([3, 200, 0, 700])
    expected = [n * x.astype(float) + n * (n - 1) / 2 for n in counts]
    assert_results(compiled(function, x, counts)(x, counts), expected)


def test_branches_may_give_different_sizes():
    def function(x, flag):
        return ops.branch(flag, lambda: [ops.concat([x, x * 2], 0)], lambda: [ops.narrow(x, 0, 1, 2)])

    x = normal(30, 7)
    model = compiled(function, x, np.array(True))
    assert_results(model(x, True), np.concatenate([x, x * 2]))
    assert_results(model(x, False), x[1:3])


def test_a_products_depth_may_depend_on_data():
    def function(x, w, count):
        depth = ops.define_size(count, 40)
        return ops.narrow(x, 1, 0, depth) @ ops.narrow(w, 0, 0, depth)

    x, w = normal(30, 40), normal(40, 50)
    model = compiled(function, x, w, np.array(0))
    for depth in (5, 40, 0):
        assert_results(model(x, w, depth), x[:, :depth].astype(float) @ w[:depth])


@every_target
@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "int64", "float64"])
def test_large_transposes_with_ragged_edges(dtype, target):
    x, pads = (normal(3, 67, 131) * 3).astype(np.int8).astype(dtype), [(1, 1), (0, 0), (3, 2)]
    model = compiled(lambda x: (ops.swap_axes(x), ops.pad(ops.transpose(x, (2, 0, 1)), pads)), x, target=target)
    assert_results(model(x), x.swapaxes(1, 2), np.pad(x.transpose(2, 0, 1), pads), tolerance=0)
