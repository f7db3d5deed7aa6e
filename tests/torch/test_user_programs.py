"""Autocast, checkpoints, loops and integers as real programs use them, against eager PyTorch."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import while_loop
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import graphweld as gw
from tests.torch.compiling import Function, archived, assert_close, check_training, compiled, nothing_in_eager

exhaustive = pytest.mark.exhaustive


def by_offset(x, k: int):
    return x[k:] * 2, x[:, :k] * 2, x.roll(k, 0), x.triu(k), functional.pad(x, (k, 1))


@exhaustive
def test_an_integer_argument_may_turn_negative():
    fast, x = compiled(by_offset), torch.randn(6, 6)
    with nothing_in_eager():
        for k in (2, 3, -2, -3, 0, 9):
            assert_close(fast(x, k), by_offset(x, k))


def test_an_integer_from_the_data_may_be_negative():
    graph = torch.jit.script(by_offset).inlined_graph
    model, x = gw.compile(gw.loads(str(graph), shapes={next(graph.inputs()).debugName(): (6, 6)})), torch.randn(6, 6)
    for k in (2, -2, 0, -6, 9):
        assert_close(model(x, k), by_offset(x, k))


def test_a_batch_may_be_empty_if_its_range_says_so():
    module = nn.Sequential(nn.Conv1d(2, 3, 1), nn.Flatten(), nn.Linear(12, 3), nn.Softmax(-1))
    model = gw.compile(gw.torch.export(module, torch.randn(3, 2, 4), [{0: torch.export.Dim("batch", min=0)}]))
    for batch in (0, 1, 5):
        assert_close(model(x := torch.randn(batch, 2, 4)), module(x))


class MixedPrecision(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.linear = nn.Conv1d(4, 4, 1), nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            y = self.linear(self.norm(self.conv(x) + x))
            y = functional.scaled_dot_product_attention(y, x, x)
            with torch.autocast("cpu", enabled=False):
                exact = x @ x.mT
            return y, exact, torch.einsum("bij,bjk->bik", exact, y), functional.mse_loss(y, y * 2)


@pytest.mark.parametrize("read", [gw.torch.export, archived])
def test_autocast_inside_an_exported_module(read):
    module, x = MixedPrecision(), torch.randn(2, 4, 8)
    for ours, theirs in zip(gw.interpret(read(module, (x,)), x), module(x), strict=True):
        assert f"torch.{ours.dtype}" == str(theirs.dtype)
        assert_close(ours.astype("float32"), theirs.float(), 2e-2)


@exhaustive
def test_an_lstm_under_autocast_runs_in_16_bits():
    module, x = nn.LSTM(6, 4, 2), torch.randn(5, 2, 6)
    expected = module(x)[0]
    with nothing_in_eager():
        with torch.autocast("cpu", torch.bfloat16):
            actual = compiled(module)(x)[0]
        slopes = [torch.autograd.grad(y.sum(), module.weight_ih_l0) for y in (actual, expected)]
    assert actual.dtype == torch.bfloat16
    assert_close((actual.float(), slopes[0]), (expected, slopes[1]), 3e-2)


@exhaustive
@pytest.mark.parametrize("dim", [0, 2])
def test_the_gradient_of_weight_norm(dim):
    check_training(nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 2), dim=dim), torch.randn(2, 3, 5))


@exhaustive
def test_a_checkpoint_repeats_its_dropout():
    fast = compiled(lambda x: checkpoint(lambda x: functional.dropout(x) ** 2, x, use_reentrant=False))
    x = torch.ones(200, requires_grad=True)
    with nothing_in_eager():
        first, second = fast(x), fast(x)
        first.sum().backward()
    assert set(first.tolist()) == {0, 4}
    assert not torch.equal(first, second)
    assert_close(x.grad, 2 * first)


@exhaustive
@pytest.mark.parametrize("steps", [1, 4])
def test_the_gradient_of_a_while_loop(steps):
    def function(x, weight, count):
        return while_loop(lambda i, x: i < count, lambda i, x: (i + 1, (x @ weight).tanh()), (torch.tensor(0), x))[1]

    check_training(Function(function), torch.randn(2, 3), torch.randn(3, 3), torch.tensor(steps))


class Greedy(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)

    def forward(self, tokens, end):
        seen = tokens.size(1)
        while tokens.size(1) < 20:
            seen, states = tokens.size(1), self.embedding(tokens)
            best = self.head(states[:, -1] + states.mean(1) * seen).argmax(-1, keepdim=True)
            tokens = torch.cat([tokens, best], 1)
            if bool((best == end).all()):
                break
        return tokens, seen


@pytest.mark.parametrize("length", [3, pytest.param("length", marks=exhaustive)])
def test_greedy_decoding_in_torchscript(tmp_path, length):
    module, prompt = Greedy(), torch.tensor([[1, 5, 2]])
    torch.jit.script(module).save(path := tmp_path / "greedy.pt")
    model = gw.compile(gw.load(path, shapes={"tokens": ((1, length), "int64"), "end": ((), "int64")}, trust=True))
    longest = module(prompt, -1)[0]
    for end in (torch.tensor(-1), longest[0, 3], longest[0, 9]):
        assert_close(model(prompt, end), module(prompt, end))
