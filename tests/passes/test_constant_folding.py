import numpy as np
import pytest

from graphweld import ops
from graphweld.errors import RunError
from graphweld.interpreter import interpret
from graphweld.ir import TensorType, symbol
from graphweld.ir.types import BF16, F16, F32, I64
from graphweld.passes.pipeline import lower, optimize
from tests.graphs import normal, trace
from tests.passes.checking import constants, counts, optimized, weight


def test_composites_and_several_results_fold():
    graph = optimized(lambda x: x * ops.top_k(ops.softmax(weight(9)), 3)[0], normal(3))
    assert counts(graph) == {"mul": 1}


@pytest.mark.parametrize("rows", [1000, symbol("n")])
def test_broadcasts_fold_at_the_small_size(rows):
    def model(x):
        ramp = ops.broadcast(weight(50), x.shape)
        return x + ops.reshape(ops.exp(ramp * 2 + ops.full(x.shape, 1, F32)), x.shape)

    graph = optimized(model, normal(1000, 50), types=[TensorType((rows, 50))])
    assert counts(graph) == {"add": 1}
    assert [array.shape for array in constants(graph)] == [(50,)]


def test_large_sources_are_not_materialised():
    graph = optimize(trace(lambda: [ops.iota(10**9) * 2, ops.pad(weight(2, 2), [(0, 10**5)] * 2)]))
    assert counts(graph) == {"iota": 1, "mul": 1, "pad": 1}


def test_views_of_a_weight_share_its_memory():
    w = normal(200, 100)
    graph = optimized(lambda x: x @ ops.swap_axes(ops.narrow(ops.constant(w), 0, 50, 120)), normal(2, 100))
    (view,) = constants(graph)
    assert view.shape == (100, 120) and np.shares_memory(view, w)


@pytest.mark.parametrize(
    "failing", [lambda: ops.constant(1) / 0, lambda: ops.gather(ops.constant([1, 2]), [ops.constant(2)])]
)
def test_a_fold_that_fails_is_left_for_run_time(failing):
    graph = lower(trace(lambda flag: ops.branch(flag, lambda: [failing()], lambda: [ops.constant(7)]), np.bool_(0)))
    assert interpret(graph, False) == (7,)
    with pytest.raises(RunError):
        interpret(graph, True)


def test_an_empty_division_by_zero_does_not_start_to_fail():
    graph = optimized(lambda x: ops.broadcast(x, (0,)) / 0, np.asarray(3, I64))
    assert counts(graph) == {"div": 1}


def test_16_bit_arithmetic_is_not_rounded_early():
    graph = optimize(trace(lambda x: ops.constant(60000, F16) * 2 * x, np.float16(0)))
    assert interpret(graph, np.float16(0.25)) == (30000,)
    assert interpret(graph, np.float16(0.25), precision="strict") == (np.inf,)


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("precision", ["default", "strict"])
def test_large_narrow_weights_stay_narrow(dtype, precision):
    def model(token):
        table, a, b = (weight(100, 100, seed=seed, dtype=dtype) for seed in range(3))
        joined = ops.pad(ops.concat([a, ops.flip(b, 0), weight(1, 100, dtype=dtype)], 0), [(0, 1), (0, 0)])
        return ops.linear(ops.gather(table, [token]), joined) * 3

    optimized(model, np.array([5]))
    graph = lower(trace(model, np.array([5])), precision)
    assert {(a.shape, a.dtype) for a in constants(graph) if a.size > 1} == {((100, 100), dtype), ((100, 202), dtype)}


def test_a_check_that_passes_goes():
    def model(x):
        ops.check(ops.constant([1, 2]) > 0, "never")
        return x

    assert counts(optimized(model, normal(2))) == {}
