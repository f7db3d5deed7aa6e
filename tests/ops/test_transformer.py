import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.ir import TensorType
from graphweld.ir.dims import symbol
from tests.formats.writing.peers import is_settled, run_outside, trip
from tests.graphs import assert_close, normal, trace

QKV = normal(2, 4, 3, 8), normal(2, 4, 5, 8), normal(2, 4, 5, 8, seed=1)
FIRST_ROW_HIDDEN = np.tri(3, 5, -1, dtype=bool)


def test_a_safe_row_that_sees_no_key_has_zeros_and_zero_gradients():
    graph = trace(lambda *operands: ops.attention(*operands, safe=True), *QKV, FIRST_ROW_HIDDEN)
    y, grad_q, *others = gw.compile(gw.grad(graph, ["x0", "x1", "x2"]), threads=1)(*QKV, FIRST_ROW_HIDDEN)
    assert not y[:, :, 0].any()
    assert not grad_q[:, :, 0].any()
    assert all(np.isfinite(gradient).all() for gradient in (grad_q, *others))


def test_scores_beyond_float16_do_not_overflow():
    x = np.full((1, 2, 4), 300, np.float16)
    (y,) = gw.compile(trace(ops.attention, x, x, x), threads=1, precision="strict")(x, x, x)
    np.testing.assert_array_equal(y, x)


def test_heads_that_cannot_be_grouped_are_refused():
    with pytest.raises(gw.Error, match="4 heads of queries cannot share 3"):
        trace(lambda q, k: ops.attention(q, k, k, grouped=True), normal(4, 2, 8), normal(3, 2, 8))


def test_grouped_heads_with_variable_sizes():
    heads, groups, length = symbol("heads"), symbol("groups"), symbol("length")
    types = TensorType((heads, length, 8)), TensorType((groups, length, 8))
    model = gw.compile(trace(lambda q, k: ops.attention(q, k, k, grouped=True), *types), threads=1)
    q, k = normal(6, 5, 8), normal(2, 5, 8)
    weights = np.exp(q @ k.repeat(3, 0).swapaxes(1, 2) / 8**0.5, dtype=np.float32)
    assert_close(model(q, k)[0], weights / weights.sum(-1, keepdims=True) @ k.repeat(3, 0))
    with pytest.raises(gw.Error):
        model(q[:5], k)


@pytest.mark.parametrize("dialect", ["torchscript", "fx"])
@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        (lambda *operands: ops.attention(*operands, scale=0.3, safe=True), (*QKV, FIRST_ROW_HIDDEN)),
        (lambda q, k: ops.attention(q, k, k, causal=True, grouped=True), (QKV[0], normal(2, 2, 5, 8))),
        (lambda x, scale: ops.rms_norm(x, scale, axes=(-1,)), (QKV[0], normal(8))),
    ],
)
def test_pytorch_gets_its_own_operation(function, arrays, dialect, tmp_path):
    graph = trace(function, *arrays)
    assert_close(run_outside(graph, dialect, arrays, tmp_path)[0], gw.interpret(graph, *arrays)[0])
    assert [node.op for node in trip(graph, dialect, tmp_path)[0].body.pruned().nodes] == [graph.body.nodes[0].op]
    assert is_settled(graph, dialect, tmp_path)


def test_mil_gets_its_own_operation():
    assert "scaled_dot_product_attention(" in gw.dumps(trace(ops.attention, *QKV, FIRST_ROW_HIDDEN), "mil")
