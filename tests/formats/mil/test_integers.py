"""An int64 that is written to Core ML is right, or else an error."""

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from tests.graphs import trace

IDS = np.array([[100_000, 7, 0]])


def written(function, folder, name="m.mil"):
    gw.save(trace(function, IDS), folder / name)
    return gw.load(folder / name)


@pytest.mark.parametrize("name", ["m.mil", "m.mlpackage"])
def test_a_remainder_of_a_large_product_is_refused(name, tmp_path):
    text = "def forward(self, x: 'i64[3]'):\n    square = x * x\n    rest = square % 1009\n    return rest\n"
    with pytest.raises(gw.UnsupportedError, match="may not hold 'square'"):
        gw.save(gw.loads(text), tmp_path / name)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x,
        lambda x: ops.pow(x, 2),
        lambda x: x + 2_147_400_000,
        lambda x: ops.cast(x * 50_000, "float32"),
        lambda x: x @ ops.swap_axes(x),
        lambda x: ops.reduce(ops.broadcast(x, (30_000, 3)), "sum"),
        lambda x: ops.cast(ops.cast(x, "float32") * 1e5, "int64"),
    ],
)
def test_an_overflow_fails_the_run(function, tmp_path):
    graph, small = written(function, tmp_path), IDS % 1009
    np.testing.assert_array_equal(
        gw.interpret(graph, small.astype(np.int32)), gw.interpret(trace(function, IDS), small)
    )
    assert "validate_indices = bool(true)" in (tmp_path / "m.mil").read_text()
    with pytest.raises(gw.RunError):
        gw.interpret(graph, IDS.astype(np.int32))


def test_an_infinity_that_is_dropped_is_no_overflow(tmp_path):
    graph = written(lambda x: ops.select(x > 0, ops.cast(ops.log(ops.cast(x, "float32")), "int64") + 8, 0), tmp_path)
    assert gw.interpret(graph, IDS.astype(np.int32))[0].tolist() == [[19, 9, 0]]


def test_positions_need_no_check(tmp_path):
    def positions(ids):
        mask = ops.cast(ops.not_equal(ids, 0), "int64")
        return ops.cumulate(mask, "sum", 1) * mask + 1, ops.gather(ops.constant(np.float32([1, 2, 3])), [ids * 0 + 2])

    counted, _ = gw.interpret(written(positions, tmp_path), IDS.astype(np.int32))
    assert counted.tolist() == [[2, 3, 1]]
    assert "validate_indices = bool(true)" not in (tmp_path / "m.mil").read_text()
