import numpy as np
import pytest

from graphweld.backends.allocation import first_fit


def random_blocks(count, longest, sizes):
    random = np.random.default_rng(0)
    blocks = [(int(random.choice(sizes)), range(at, at + random.integers(1, longest))) for at in range(count)]
    return sorted(blocks, key=lambda block: -block[0])


def most_in_use(blocks):
    used = np.zeros(max(life.stop for _, life in blocks), int)
    for size, life in blocks:
        used[life.start : life.stop] += size
    return used.max()


@pytest.mark.parametrize(
    ("blocks", "slack"),
    [
        (random_blocks(300, 10, range(50)), 1.2),
        (random_blocks(3000, 2000, [8]), 1),
        (random_blocks(3000, 1000, [1, 8, 64]), 1.2),
        ([(8, range(at, 4000 - at)) for at in range(2000)], 1),
    ],
    ids=["short", "long skips", "long skips of several sizes", "gradient"],
)
def test_blocks_never_overlap_and_little_is_wasted(blocks, slack):
    low = np.array(first_fit(blocks))
    size, start, stop = np.array([(size, life.start, life.stop) for size, life in blocks]).T
    high = low + size
    meet = (start[:, None] < stop) & (low[:, None] < high) & (size > 0)
    assert not np.triu(meet & meet.T, 1).any()
    assert high.max() <= slack * most_in_use(blocks)
