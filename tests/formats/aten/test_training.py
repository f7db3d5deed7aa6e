"""What training adds: autograd's backward operations, and random numbers."""

import numpy as np
import pytest

import graphweld as gw
from tests.formats.aten.printing import Program, aten_nodes, check, printed, programs, traced
from tests.graphs import assert_close


@programs("""
    x.tanh() * x.sigmoid() + x.relu()
    x.softmax(0) * x.log_softmax(1)
    x[1:, ::2].sum() * x[0] + F.linear(x, square, v).exp()
""")
def test_backward_graphs(text):
    check(f"x = x.detach().requires_grad_(); torch.autograd.grad(({text}).square().sum(), x)", aten_nodes)


def draw(text):
    program = Program(text)
    return gw.interpret(printed(traced, program).load(program.inputs.values()), *program.inputs.values())


def test_random_numbers_have_their_distributions():
    uniform, normal, other = draw("torch.rand(200, 500) + 0 * s, torch.randn(100_000), torch.randn(100_000)")
    assert uniform.min() >= 0 and uniform.max() < 1
    found = [uniform.mean(), uniform.var(), normal.mean(), normal.var(), (normal * other).mean()]
    assert found == pytest.approx([1 / 2, 1 / 12, 0, 1, 0], abs=0.03)


def test_dropout_keeps_the_mean():
    (kept,) = draw("F.dropout(s.expand(100_000), 0.25)")
    assert_close(np.unique(kept), np.float32([0, 1]))
    assert kept.mean() == pytest.approx(0.75, abs=0.01)


def test_a_random_vector_is_drawn_once_for_all_rows():
    (rows,) = draw("torch.rand(4) + 0 * x")
    assert (rows == rows[0]).all() and len(set(rows[0])) > 1
