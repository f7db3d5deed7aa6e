import random

import numpy as np
import pytest

from graphweld import ops
from graphweld.errors import RunError
from graphweld.interpreter import interpret
from graphweld.ir import TensorType, symbol
from graphweld.passes.pipeline import optimize
from tests.graphs import normal, trace
from tests.passes.checking import counts, optimized


def rows(x, *places):
    return ops.gather(x, [ops.constant(places)])


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: ops.reshape(ops.reshape(x, (-1,)), x.shape), {}),
        (lambda x: ops.transpose(ops.transpose(x, (1, 2, 0)), (0, 2, 1)), {"transpose": 1}),
        (lambda x: ops.narrow(ops.flip(ops.narrow(x, 0, 1, 3, 2), 0), 0, 1, 2), {"slice": 1}),
        (lambda x: ops.flip(ops.flip(x, 1), 1), {}),
        (lambda x: ops.squeeze(ops.narrow(ops.stack([-x, x], 0), 0, 1, 1), 0), {}),
        (lambda x: ops.narrow(ops.concat([x, -x], 0), 0, 5, 2), {"neg": 1, "concat": 1, "slice": 1}),
        (lambda x: ops.concat([x, ops.narrow(x, 0, 0, 0)], 0), {}),
        (lambda x: ops.narrow(ops.pad(x, [(2, 1), (0, 0), (0, 0)]), 0, 2, 6), {}),
        (lambda x: ops.narrow(ops.pad(x, [(2, 1), (0, 0), (0, 0)]), 0, 1, 6), {"pad": 1, "slice": 1}),
        (lambda x: rows(x, 5, 3, 1), {"slice": 1}),
        (lambda x: rows(x, 0, 1, 3), {"gather": 1}),
        (lambda x: rows(x, 2, 2), {"gather": 1}),
    ],
)
def test_chains(function, left):
    assert counts(optimized(function, normal(6, 4, 5))) == left


@pytest.mark.parametrize("places", [(4, 5, 6), (-1, 0, 1)])
def test_indices_out_of_range_still_fail(places):
    with pytest.raises(RunError, match="out of range"):
        interpret(optimize(trace(lambda x: rows(x, *places), normal(6))), normal(6))


def test_a_gather_of_repeated_rows_reads_each_once():
    graph = optimized(lambda x, i: ops.gather(ops.broadcast(x, (6, 50)), [i]), normal(6, 1), np.array([4, 0]))
    assert [node.output.shape for node in graph.body.nodes] == [(2, 1), (2, 50)]


def test_a_repeated_matrix_loses_its_batch():
    graph = optimized(lambda a, b: a @ b, normal(3, 2, 4), normal(1, 4, 5))
    assert graph.body.nodes[-1].inputs[1].shape == (4, 5)


def test_a_slice_of_a_growing_concat():
    types = [TensorType((symbol("n"), 3)), TensorType((1, 3))]
    graph = optimized(
        lambda a, b: ops.slice_range(ops.concat([a, b], 0), 0, -1, None), normal(4, 3), normal(1, 3), types=types
    )
    assert counts(graph) == {}


@pytest.mark.parametrize("seed", range(60))
def test_random_chains_of_views(seed):
    rng = random.Random(seed)

    def refactored(x):
        shape, rest = [], x.type.size
        while rest > 1 and len(shape) < 3:
            shape.append(rng.choice([n for n in range(1, 13) if rest % n == 0]))
            rest //= shape[-1]
        return ops.reshape(x, [*shape, rest])

    def step(x):
        axis = rng.randrange(x.rank)
        return rng.choice(
            [
                lambda: refactored(x),
                lambda: ops.transpose(x, rng.sample(range(x.rank), x.rank)),
                lambda: ops.broadcast(x, [2, *(rng.choice([1, 4]) if size == 1 else size for size in x.shape)]),
                lambda: ops.slice_range(x, axis, rng.choice([None, 1, -2]), None, rng.choice([1, 2, -1, -2])),
                lambda: ops.concat([x, -x], axis),
                lambda: ops.pad(x, [(at == axis, 0) for at in range(x.rank)]),
            ]
        )()

    def chains(x):
        return [step(step(step(step(x)))) for _ in range(6)]

    x, graph = normal(2, 1, 6), trace(chains, normal(2, 1, 6))
    for actual, expected in zip(interpret(optimize(graph), x), interpret(graph, x)):
        np.testing.assert_array_equal(actual, expected, strict=True)
