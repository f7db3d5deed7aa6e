import pytest

from graphweld import ops
from tests.graphs import normal
from tests.passes.checking import counts, optimized, weight


def recurrence(sequence, axis, steps):
    into, across = weight(5, 4), weight(4, 4)
    state = weight(3, 4)
    for step in steps:
        frame = ops.reshape(ops.narrow(sequence, axis, step, 1), (3, 5))
        state = ops.tanh(frame @ into + state @ across)
    return state


@pytest.mark.parametrize(("shape", "axis"), [((6, 3, 5), 0), ((3, 6, 5), 1)])
@pytest.mark.parametrize("steps", [range(6), range(5, -1, -1)])
def test_the_input_projection_is_one_product(shape, axis, steps):
    graph = optimized(lambda x: recurrence(x, axis, steps), normal(*shape))
    assert counts(graph)["matmul"] == 1 + 5  # the first state's product is folded


def test_rows_that_no_step_takes_are_not_multiplied():
    graph = optimized(lambda x: recurrence(x, 0, range(4)), normal(6, 3, 5))
    assert counts(graph)["matmul"] == 4 + 3


@pytest.mark.parametrize(
    "cut",
    [
        lambda x, at: ops.narrow(x, 1, 2 * at, 2),
        lambda x, at: ops.reshape(ops.narrow(x, 0, at, 1), (2, 2)),
        lambda x, at: ops.slice(x, (0, at), (2, 2), (1, 2)),
    ],
)
def test_parts_of_rows_stay_apart(cut):
    def model(x):
        matrix = weight(2, 3)
        return [cut(x, at) @ matrix for at in range(2)]

    assert counts(optimized(model, normal(2, 4)))["matmul"] == 2
