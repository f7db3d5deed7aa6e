import itertools

import pytest

from graphweld.backends.cpu.kernels.tasks import split
from graphweld.ir import dims

ITEMS = [0, 1, 2, 7, 255, 256, 257, 1000, 100_003]
COSTS = [0, 1, 30, 3999, 4000, 10**7]


@pytest.mark.parametrize(
    ("items", "cost", "tasks"),
    [(0, 5, 1), (7999, 1, 1), (8000, 1, 2), (10**6, 0, 1), (160_000, 0.25, 10), (3, 1e9, 3), (10**9, 1, 256)],
)
def test_the_number_of_tasks(items, cost, tasks):
    assert split(items, cost).tasks == tasks


def test_tasks_are_even_and_cover_every_item_once():
    for items, cost in itertools.product(ITEMS, COSTS):
        shares = split(items, cost)
        starts, stops = zip(*map(shares.range, range(shares.tasks)))
        lengths = [stop - start for start, stop in zip(starts, stops)]
        assert (*starts, items) == (0, *stops)
        assert max(lengths) - min(lengths) <= 1


def test_symbols_give_the_same_split_as_their_values():
    symbolic = split(dims.symbol("items"), dims.symbol("cost"))
    for items, cost in itertools.product(ITEMS, COSTS[1:]):
        known = split(items, cost)
        values = {"items": items, "cost": cost, "task": known.tasks // 2}
        assert dims.substitute(symbolic.tasks, values) == known.tasks
        bounds = tuple(dims.substitute(bound, values) for bound in symbolic.range(dims.symbol("task")))
        assert bounds == known.range(values["task"])
