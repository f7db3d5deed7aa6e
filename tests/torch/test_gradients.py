"""Training under `torch.compile`: both passes are generated code."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graphweld as gw
from tests.torch.compiling import Function, assert_close, check_training, compiled, nothing_in_eager

SLOW = pytest.mark.exhaustive


def test_a_convolutional_network():
    layers = nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Flatten()
    check_training(nn.Sequential(*layers, nn.Linear(24, 3)), torch.randn(2, 2, 9, 8))


@SLOW
@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "variable"])
@pytest.mark.parametrize(
    "layers",
    [
        (nn.Conv2d(4, 6, (3, 2), (1, 2), 2, 2, groups=2), nn.GroupNorm(2, 6), nn.GELU(), nn.AvgPool2d(3, 2, 1, True)),
        (nn.ConvTranspose2d(4, 2, 3, 2, 1, 1), nn.InstanceNorm2d(2, affine=True), nn.SiLU(), nn.AdaptiveAvgPool2d(1)),
        (nn.Conv2d(4, 4, 3, groups=4, padding=1, padding_mode="reflect"), nn.Hardswish(), nn.AdaptiveAvgPool2d(3)),
        (nn.Upsample(scale_factor=2, mode="bilinear"), nn.PReLU(4), nn.Upsample(scale_factor=2), nn.LogSigmoid()),
        (nn.Flatten(2), nn.Conv1d(4, 3, 3), nn.MaxPool1d(2), nn.ELU(), nn.Softplus(), nn.LogSoftmax(1)),
    ],
    ids=lambda layers: "-".join(type(layer).__name__ for layer in layers),
)
def test_layers(layers, dynamic):
    check_training(nn.Sequential(*layers), torch.randn(2, 4, 7, 8), dynamic=dynamic)


@SLOW
@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "variable"])
def test_a_transformer(dynamic):
    encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    loss = Function(lambda x: F.cross_entropy(x.flatten(0, 1), x.argmin(-1).flatten(), label_smoothing=0.1))
    module = nn.Sequential(nn.Embedding(9, 8, padding_idx=0), encoder, nn.RMSNorm(8), loss)
    check_training(module, torch.randint(9, (3, 5)), dynamic=dynamic)


@SLOW
def test_attention_with_shared_heads():
    attention = Function(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True))
    check_training(attention, torch.randn(2, 4, 3, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8))


@pytest.mark.parametrize("kind", [nn.GRU, pytest.param(nn.LSTM, marks=SLOW), pytest.param(nn.RNN, marks=SLOW)])
def test_recurrent_layers(kind):
    check_training(kind(3, 4, bidirectional=kind is not nn.GRU), torch.randn(6, 2, 3))


@SLOW
def test_the_gradient_of_dropout_uses_the_same_mask():
    x = torch.ones(1000, requires_grad=True)
    with nothing_in_eager():
        y = compiled(nn.Dropout(0.25))(x)
        y.sum().backward()
    assert_close(x.grad, y.detach())
    assert 0.2 < (y == 0).float().mean() < 0.3


@pytest.mark.parametrize("function", [torch.linalg.svdvals, torch.linalg.eigvalsh, torch.linalg.pinv])
def test_a_second_derivative_that_would_be_wrong_is_refused(function):
    class Loss(torch.nn.Module):
        def forward(self, x):
            return function(x).square().sum()

    x = torch.tensor([[2.0, 1], [1, 3]], requires_grad=True)
    first = gw.grad(gw.torch.export(Loss(), (x.detach(),)))
    expected = torch.autograd.grad(Loss()(x), x)[0]
    torch.testing.assert_close(torch.tensor(gw.interpret(first, x.detach())[1]), expected)
    with pytest.raises(gw.UnsupportedError, match="only a first derivative"):
        gw.vjp(first, list(first.inputs))
