from graphweld import ops
from graphweld.errors import Origin
from graphweld.ir import TensorType, current, symbol
from tests.graphs import normal, trace


def test_a_graph_prints_with_source_names_and_nested_regions():
    def model(x):
        with current().at(Origin(line=4, name="hidden")):
            h = ops.tanh(x @ ops.constant(normal(3, 3), name="w"))
        return ops.scan(lambda _, carried, rows: ([-carried[0]], []), 2, [h])[0]

    assert str(trace(model, TensorType((symbol("n"), 3)))).splitlines() == [
        "graph(%x0: float32[n, 3]):",
        "  %w: float32[3, 3] = constant(value=...)  # line 4",
        "  %hidden: float32[n, 3] = matmul(%x0, %w)  # line 4",
        "  %hidden'1: float32[n, 3] = tanh(%hidden)  # line 4",
        "  %scan: float32[n, 3] = scan(%hidden'1, length=2, carried=1, scanned=0, reverse=False)",
        "    body(%arg: int64[], %arg'1: float32[n, 3]):",
        "      %neg: float32[n, 3] = neg(%arg'1)",
        "      yield %neg",
        "  return 'y0': %scan",
    ]


def test_a_name_cannot_reach_the_terminal_as_control_codes():
    text = str(trace(lambda: ops.constant([1, 2], name="a\x1b[2J\nb")))
    assert r"%'a\x1b[2J\nb': int64[2] = constant(value=[1 2])" in text
