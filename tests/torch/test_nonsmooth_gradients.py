"""Gradients at bounds, ties, zeros and saturation are eager PyTorch's, on every route."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graphweld as gw
from graphweld.torch import export, train_step
from tests.torch.compiling import Function, compiled, nothing_in_eager

BOUNDS = [[-3.0, -1, 0, 0.5], [1, 3, 6, 7]]
TIES = [[1.0, 1, 0, 1], [0, 0, 0, 0]]
MASKED = [[-math.inf, 0, 1, -math.inf], [-math.inf] * 4]

CASES = {
    "clamp": (lambda x: x.clamp(0, 1), BOUNDS),
    "clamp to tensors": (lambda x: x.clamp(x[1], x[0, 0]) + x.clamp_min(x[0]) + x.clamp_max(x[1]), TIES),
    "relu6": (F.relu6, BOUNDS),
    "hardtanh": (F.hardtanh, BOUNDS),
    "hardsigmoid": (F.hardsigmoid, BOUNDS),
    "hardswish": (F.hardswish, BOUNDS),
    "softshrink": (lambda x: F.softshrink(x + 3, 3).sqrt(), BOUNDS),
    "max along an axis": (lambda x: x.max(1).values + x.min(1).values, TIES),
    "amax": (lambda x: x.amax(1), TIES),
    "fmax": (lambda x: torch.fmax(x, x[:1]), TIES),
    "median": (torch.median, TIES),
    "std": (lambda x: x.std(1), TIES),
    "norm": (lambda x: x.norm(dim=1) + x.norm(3, 1) + (x * 1e-30).norm(dim=1), TIES),
    "normalize": (lambda x: F.normalize(x, eps=0.5), TIES),
    "atan2": (lambda x: torch.atan2(x, x[:1]), TIES),
    "xlogy": (lambda x: torch.xlogy(x, x.detach()), TIES),
    "guarded logarithm": (lambda x: torch.where(x > 0.2, (x - 0.2).log2(), 0), BOUNDS),
    "sinc": (torch.sinc, TIES),
    "binary cross entropy": (lambda x: F.binary_cross_entropy(x.sigmoid(), torch.ones(1, 3)), [[17.0, 1, -110]]),
    "margin": (lambda x: F.multi_margin_loss(x, torch.tensor([0, 1])), TIES),
    "logsumexp": (lambda x: (x - 1e9).logsumexp(1), TIES),
    "safe softmax": (lambda x: torch.ops.aten._safe_softmax(x, 1), MASKED),
    "repeated fills": (lambda x: x.index_fill(1, torch.tensor([2, 2]), x[0, 0]), BOUNDS),
    "repeated writes": (lambda x: torch.zeros(2, 3).scatter(1, torch.tensor([[0, 0, 1, 1]] * 2), x), BOUNDS),
    "scatter_reduce": (
        lambda x: torch.zeros(2, 2).scatter_reduce(1, torch.tensor([[0, 0, 1, 1]] * 2), x, "amax", include_self=False),
        TIES,
    ),
    "embedding by frequency": (lambda x: F.embedding(torch.tensor([0, 1, 1]), x, scale_grad_by_freq=True), TIES),
}
# Their backward pass is left to eager, or PyTorch's own trace of it is not eager's.
NOT_COMPILED = ("embedding by frequency", "margin", "repeated fills", "softshrink")


def weighted(function):
    def loss(x):
        y = function(x)
        return (y * torch.arange(1, y.numel() + 1).view(y.shape)).sum()

    return loss


def eager_gradient(loss, x):
    (gradient,) = torch.autograd.grad(loss(x.requires_grad_()), x)
    assert gradient.isfinite().all()
    return gradient


def check(graph, loss, x):
    _, gradient = gw.interpret(gw.grad(graph), x.detach().numpy())
    np.testing.assert_allclose(gradient, eager_gradient(loss, x), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_an_exported_graph_keeps_them_when_optimised_and_saved(name, tmp_path):
    loss, x = weighted(CASES[name][0]), torch.tensor(CASES[name][1])
    graph = export(Function(loss), x)
    check(graph, loss, x)
    check(gw.optimize(graph), loss, x)
    gw.compile(graph).save(tmp_path / "model.gwm")
    check(gw.load(tmp_path / "model.gwm"), loss, x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["pt2", "pt", "onnx"])
def test_from_a_file(suffix, tmp_path):
    def function(x):
        kinks = x.clamp(0, 1) + F.hardsigmoid(x) + F.hardswish(x) + F.leaky_relu(x, 0.3) + F.elu(x, 0.5)
        return kinks + (x - x.detach()).norm(dim=1, keepdim=True) + (x * 0).norm(dim=1, keepdim=True)

    module, x, path = Function(weighted(function)), torch.tensor(BOUNDS), tmp_path / f"model.{suffix}"
    if suffix == "pt2":
        torch.export.save(torch.export.export(module, (x,)), path)
    elif suffix == "pt":
        torch.jit.trace(module, x).save(path)
    else:
        torch.onnx.export(module, (x,), path, dynamo=False)
    check(gw.load(path, shapes={"x": x.shape} if suffix == "pt" else None, trust=True), module, x)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in CASES if name not in NOT_COMPILED])
def test_under_torch_compile(name):
    loss, x = weighted(CASES[name][0]), torch.tensor(CASES[name][1])
    with nothing_in_eager():
        torch.testing.assert_close(eager_gradient(compiled(loss), x), eager_gradient(loss, x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.std(1),
        lambda x: x.norm(3, 1),
        lambda x: x.max(1).values ** 3 + F.hardswish(x).sum(1),
        lambda x: F.binary_cross_entropy(x[0].sigmoid(), x[1].sigmoid()),
        lambda x: torch.hypot(x[0], x[1]) + torch.xlogy(x[0], x[1]) + F.huber_loss(x[0], x[1], delta=3.5),
    ],
)
def test_second_derivatives(function):
    loss, x = weighted(function), torch.tensor([[-2.0, 0.3, 1, 0.5], [1, 2.5, 0.2, 2]], requires_grad=True)
    (first,) = torch.autograd.grad(loss(x), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    graph = gw.grad(gw.grad(export(Function(loss), x.detach())), output=1)
    np.testing.assert_allclose(gw.interpret(graph, x.detach().numpy())[2], second, rtol=1e-4, atol=1e-5)


class LeftPadded(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)

    def forward(self, x):
        future, padding = torch.ones(3, 3).triu(1).bool(), torch.tensor([[True, False, False]])
        return self.layer(x, future, padding)


@pytest.mark.parametrize(
    ("module", "loss", "x"),
    [
        (lambda: nn.Sequential(nn.PReLU(), nn.Linear(1, 1), nn.Sigmoid()), nn.BCELoss(), [[1e4], [-1e4], [1]]),
        (lambda: nn.Sequential(nn.Linear(4, 2, bias=False), Function(lambda x: x.std(1))), nn.MSELoss(), TIES[1:2]),
        (LeftPadded, nn.MSELoss(), [[*BOUNDS, TIES[0]]]),
    ],
    ids=["saturated sigmoid", "constant row", "masked row"],
)
def test_a_training_step_stays_finite(module, loss, x):
    ours = module()
    theirs, x = copy.deepcopy(ours), torch.tensor(x).float()
    target = torch.ones_like(theirs(x))
    train_step(ours, loss, torch.optim.SGD(ours.parameters(), 0.1))(x, target)
    loss(theirs(x), target).backward()
    torch.optim.SGD(theirs.parameters(), 0.1).step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.filterwarnings("ignore")
def test_masked_attention_through_onnx(tmp_path):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, torch.tensor([[False, False], [True, True]]))

    module, x = Function(weighted(attend)), torch.tensor([[BOUNDS]]) / 8
    torch.onnx.export(module, (x,), tmp_path / "model.onnx", dynamo=False)
    check(gw.load(tmp_path / "model.onnx"), module, x)
