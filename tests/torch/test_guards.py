"""Python that a trace cannot see is followed as eager PyTorch follows it, or refused by name."""

import itertools
import random
import sys
import time
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.modules import module as modules
from torch.nn.utils import parametrize, prune
from torch.optim import SGD
from torch.optim.optimizer import register_optimizer_step_post_hook

import graphweld as gw
from graphweld.torch import train_step, training
from tests.torch.compiling import assert_close

GAIN = 1.0
X, TARGET = torch.linspace(-1, 2, 12).view(4, 3), torch.linspace(1, -1, 8).view(4, 2)


@pytest.fixture(autouse=True)
def compilations(monkeypatch):
    """Steps are interpreted here, since what is tested is which graph runs, and on what."""
    graphs = []

    def interpreted(graph, threads):
        graphs.append(graph)

        def run(*arrays):
            return [torch.tensor(y) for y in gw.interpret(graph, *arrays)]

        return SimpleNamespace(inputs=graph.inputs, outputs=graph.outputs, _function=lambda allocators: run)

    monkeypatch.setattr(training, "compile", interpreted)
    monkeypatch.setattr(sys.modules[__name__], "GAIN", 1.0)
    return graphs


@dataclass(slots=True)
class Settings:
    shift: float = 0.0


class Model(nn.Module):
    slope = 1.0

    def __init__(self, extra=lambda self, y: y):
        super().__init__()
        self.layer, self.act, self.extra = nn.Linear(3, 2), nn.LeakyReLU(), extra
        self.beta, self.terms, self.named, self.settings, self.factor_1 = 1.0, [0.0], {"a": 1.0}, Settings(), 1.0
        self.array, self.mask, self.count = np.ones(2, np.float32), torch.ones(2), torch.zeros(())
        self.register_buffer("offset", torch.zeros(2))

    def forward(self, x):
        y = self.act(self.layer(x)) * self.beta * self.slope * GAIN * self.named["a"] * getattr(self, f"factor_{1}")
        y = y * torch.tensor(self.array) * self.mask + sum(self.terms) + self.settings.shift + self.offset
        return self.extra(self, y + getattr(self, "late", 0))


class Run:
    def __init__(self, extra=lambda self, y: y, loss=None):
        torch.manual_seed(0)
        self.module, self.criterion, weight = Model(extra), nn.SmoothL1Loss(), 1.0

        def reweigh(value):
            nonlocal weight
            weight = value

        criterion, self.reweigh = self.criterion, reweigh
        self.loss_fn = loss(self.module) if loss else lambda y, target: criterion(y, target) * weight
        self.optimizer = SGD([self.module.layer.weight], 0.05, momentum=0.5)

    def eager(self, x, target):
        self.optimizer.zero_grad()
        (loss := self.loss_fn(self.module(x), target)).backward()
        self.optimizer.step()
        return loss.detach()

    def compiled(self):
        return train_step(self.module, self.loss_fn, self.optimizer)


def follow(changes, **options):
    """Takes a step after each change, and returns the run that was ours."""
    ours, theirs = Run(**options), Run(**options)
    step = ours.compiled()
    for at, change in enumerate([id, *changes]):
        change(ours), change(theirs)
        torch.testing.assert_close(step(X, TARGET), theirs.eager(X, TARGET), msg=f"the loss after change {at}")
        torch.testing.assert_close(ours.module.state_dict(), theirs.module.state_dict())
    return ours, theirs


def test_changed_values(monkeypatch):
    follow(
        [
            lambda run: setattr(run.module, "beta", 5),
            lambda run: setattr(run.module.act, "negative_slope", 0.5),
            lambda run: setattr(run.criterion, "beta", 3.0),
            lambda run: run.module.terms.append(0.5),
            lambda run: run.module.named.update(a=0.25),
            lambda run: setattr(run.module.settings, "shift", -1.0),
            lambda run: setattr(run.module, "factor_1", 2.0),
            lambda run: setattr(run.module, "late", 1.0),
            lambda run: run.module.array.fill(0.5),
            lambda run: run.reweigh(2.0),
            lambda run: monkeypatch.setattr(Model, "slope", 0.5),
            lambda run: monkeypatch.setitem(globals(), "GAIN", 3.0),
        ]
    )


def test_changed_parts_and_hooks():
    follow(
        [
            lambda run: setattr(run.module, "act", nn.Tanh()),
            lambda run: run.module.layer.register_forward_hook(lambda module, inputs, y: y * 2),
            lambda run: run.module.register_forward_pre_hook(lambda module, inputs: inputs[0] + 1),
            lambda run: setattr(run.module.act, "forward", torch.sin),
            lambda run: run.optimizer.add_param_group({"params": [run.module.layer.bias], "lr": 0.2}),
            lambda run: run.optimizer.param_groups[0].update(nesterov=True, maximize=True),
            lambda run: parametrize.register_parametrization(run.module.layer, "weight", nn.Tanh()),
            lambda run: prune.l1_unstructured(run.module.layer, "bias", 1),
            id,
        ]
    )


def test_tensors_are_read_at_each_step_without_compiling(compilations):
    follow(
        [
            lambda run: run.module.mask.data.mul_(2),
            lambda run: setattr(run.module, "mask", torch.tensor([3.0, 0.5])),
            lambda run: setattr(run.module, "offset", torch.ones(2)),
            lambda run: setattr(run.module.layer, "bias", nn.Parameter(torch.ones(2))),
            lambda run: setattr(run.module.layer.weight, "data", torch.eye(3, 2).T),
            lambda run: setattr(run.module, "_unread", 7),
            lambda run: run.optimizer.state.clear(),
            lambda run: run.eager(X, TARGET),
        ]
    )
    assert len(compilations) == 1


@pytest.mark.parametrize("read", [lambda x: x.tolist()[0], torch.autograd.Variable], ids=["tolist", "Variable"])
def test_a_tensor_whose_elements_the_trace_takes(read):
    follow([id, lambda run: run.module.mask.data.mul_(2)], extra=lambda self, y: y * read(self.mask))


def test_a_weight_in_a_closure_gets_its_gradient():
    def penalised(module):
        weights = list(module.parameters())
        return lambda y, target: F.mse_loss(y, target) + sum(w.square().sum() for w in weights)

    follow([id], loss=penalised)


def test_a_global_forward_hook():
    with modules.register_module_forward_hook(lambda module, inputs, y: y * 2):
        module = nn.Sequential(nn.Tanh())
        assert_close(gw.interpret(gw.torch.export(module, X), X), X.tanh() * 4)
    with modules.register_module_forward_pre_hook(lambda module, inputs: inputs[0] + 1):
        assert_close(gw.interpret(gw.torch.export(module, X), X), (X + 2).tanh())


def test_what_the_forward_pass_assigns():
    def remembering(self, y):
        y, self.previous = y + getattr(self, "previous", 0), y.detach() * 0.5
        self.count += 1
        self.offset.data.add_(0.25)
        self.summary = y.mean(), len(y)
        return y

    ours, theirs = follow([id] * 3, extra=remembering)
    assert_close(*([run.module.previous, run.module.count, run.module.summary] for run in (ours, theirs)))


def counting(self, y):
    self.beta += 1
    return y


def test_a_count_is_followed_and_its_cost_is_told():
    with pytest.warns(UserWarning, match=r"again whenever module\.beta changes"):
        ours, _ = follow([id] * 4, extra=counting)
    assert ours.module.beta == 6


def test_a_branch_on_data():
    def choosing(self, y):
        branches = lambda y: y * self.mask, lambda y: y - self.mask * self.beta
        return y + torch.cond(y.sum() > 0, *branches, [y.detach()])

    follow([lambda run: run.module.mask.mul_(-2), lambda run: setattr(run.module, "beta", 2.0)], extra=choosing)


def saving_coarsely(self, y):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.half(), lambda x: x.float()):
        return y * y


COUNT, GENERATOR = itertools.count(), np.random.default_rng(0)
UNREPEATABLE = [
    (lambda self, y: y * random.random(), "Python's random generator"),
    (lambda self, y: y * np.random.rand(), "NumPy's random generator"),
    (lambda self, y: y * GENERATOR.random(), "draws from GENERATOR"),
    (lambda self, y: y * np.random.default_rng().random(), "unseeded"),
    (lambda self, y: y * time.perf_counter(), "the clock"),
    (lambda self, y: y * next(COUNT), "draws from COUNT"),
    (lambda self, y: self.terms.append(1) or y, "terms"),
    (lambda self, y: self.array.fill(2) or y, r"array module\.array"),
]


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        *UNREPEATABLE,
        (lambda self, y: y.register_hook(torch.neg) and y, "register_hook"),
        (lambda self, y: y.grad_fn.register_prehook(lambda g: (-g[0],)) and y, "the hook on Add"),
        (lambda self, y: setattr(self.layer.weight, "data", self.layer.weight * 0) or y, r"\.data"),
        (lambda self, y: setattr(self, "kept", SimpleNamespace(y=y)) or y, r"module\.kept"),
        (saving_coarsely, "saved_tensors_hooks"),
    ],
)
def test_a_forward_pass_that_is_refused(extra, cause):
    run = Run(extra)
    with pytest.raises(gw.UnsupportedError, match=cause):
        run.compiled()(X, TARGET)
    assert (run.module.terms, run.module.array.tolist()) == ([0], [1, 1])


@pytest.mark.parametrize(("extra", "cause"), [*UNREPEATABLE, (counting, "beta")])
def test_an_export_that_is_refused(extra, cause):
    module = Model(extra)
    terms = module.terms
    with pytest.raises(gw.UnsupportedError, match=cause):
        gw.torch.export(module, X)
    assert (module.beta, terms, module.terms is terms) == (1, [0], True)


def test_an_export_that_assigns_the_same_at_each_call():
    module = Model(lambda self, y: setattr(self, "rows", len(y)) or y / self.rows)
    assert_close(gw.interpret(gw.torch.export(module, X), X), module(X))


def test_what_is_refused_after_the_first_step():
    run = Run()
    step, layer, hook = run.compiled(), run.module.layer, lambda *arguments: None
    for register, cause in [
        (layer.weight.register_hook, "gradient hook on module.layer.weight"),
        (layer.weight.register_hook, "gradient hook on module.layer.weight"),
        (layer.weight.register_post_accumulate_grad_hook, "post-accumulate"),
        (layer.register_full_backward_hook, "backward hook on module.layer"),
        (layer.register_full_backward_pre_hook, "backward pre-hook"),
        (modules.register_module_forward_hook, "global forward"),
        (modules.register_module_full_backward_pre_hook, "global backward"),
        (run.optimizer.register_step_pre_hook, "step hook"),
        (register_optimizer_step_post_hook, "step hook"),
        (lambda hook: torch.no_grad(), "gradients are off"),
    ]:
        step(X, TARGET)
        with register(hook), pytest.raises(gw.Error, match=cause):
            step(X, TARGET)
    with pytest.raises(gw.InputError, match="requires a gradient"):
        step(X.clone().requires_grad_(), TARGET)


def test_autocast_around_a_step():
    ours, theirs = Run(), Run()
    step = ours.compiled()
    step(X, TARGET), theirs.eager(X, TARGET)
    with torch.autocast("cpu"):
        torch.testing.assert_close(step(X, TARGET), theirs.eager(X, TARGET))


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 1)
    backward = staticmethod(lambda context, g: -g)


@pytest.mark.parametrize(
    ("extra", "mode", "cause"),
    [
        (lambda self, y: y.register_hook(torch.neg) and y, torch.enable_grad, "register_hook"),
        (lambda self, y: Reversal.apply(y), torch.no_grad, "custom"),
    ],
)
def test_an_export_with_a_gradient_of_its_own_runs_but_is_not_differentiated(extra, mode, cause):
    module = Model(extra)
    with mode():
        graph = gw.torch.export(module, X)
    assert_close(gw.interpret(graph, X), module(X))
    for differentiate in (gw.grad, gw.vjp, lambda graph: gw.train_step(graph, "mse")(X, TARGET)):
        with pytest.raises(gw.UnsupportedError, match=cause):
            differentiate(graph)


def test_an_export_leaves_tensors_resizable():
    module, x = nn.Linear(3, 2), torch.randn(4, 3)
    graph, expected = gw.torch.export(module, x), module(x)
    module.bias.untyped_storage().resize_(0)
    assert_close(gw.interpret(graph, x), expected)
    assert x.resize_(100).shape == (100,)
    with pytest.raises(gw.UnsupportedError, match="no memory"):
        gw.torch.export(module, torch.randn(4, 3))
