"""Exported modules that change their own buffers and attributes, against eager over several calls."""

import copy
import io

import pytest
import torch
from torch import nn

import graphweld as gw
from tests.torch.compiling import assert_close

BATCHES = torch.randn(4, 3, 2, generator=torch.Generator().manual_seed(0))


class Holding(nn.Module):
    def __init__(self, step, buffers=(), **attributes):
        super().__init__()
        self.step = step
        vars(self).update(attributes)
        for name in buffers:
            self.register_buffer(name, vars(self).pop(name))

    def forward(self, x):
        return self.step(self, x)


class Box:
    def __init__(self):
        self.a = torch.ones(3, 2)


def add(self, x):
    return self.a.add_(x) + 0


def increase(self, x):
    self.a += x
    return self.a * 2


def swap(self, x):
    before, self.a, self.b = self.a, self.b + x, self.a
    return before


def cache(self, x):
    self.rows.index_copy_(0, self.at, x[None])
    self.at.add_(1)
    return self.rows.sum(0)


def lazy(self, x):
    self.pair = (x, x * 2) if self.pair is None else (self.pair[1] + x, self.pair[0])
    return self.pair[0] + 0


def created(self, x):
    self.a = getattr(self, "a", 1) * x
    return self.a


def flagged(self, x):
    y = x - self.last if self.is_warm else x
    self.is_warm, self.last = True, x * 3
    return y


def window(self, x):
    self.rows.append(x * 1)
    return self.rows.pop(0) + 0


def counting(self, x):
    self.n += 1
    return x * (self.n > 100)


def growing(self, x):
    self.a = torch.cat([self.a, x])
    return self.a.sum(0)


class Replacing(nn.Linear):
    def forward(self, x):
        self.bias = nn.Parameter(self.bias + x[0])
        return super().forward(x)


def pair():
    return {"a": torch.ones(3, 2), "b": torch.zeros(3, 2)}


MODULES = {
    "buffer": lambda: Holding(add, "a", **pair()),
    "attribute": lambda: Holding(add, **pair()),
    "augmented": lambda: Holding(increase, **pair()),
    "swapped buffers": lambda: Holding(swap, "ab", **pair()),
    "inner buffers": lambda: nn.Sequential(Holding(swap, "ab", **pair())),
    "swapped attributes": lambda: Holding(swap, **pair()),
    "cache": lambda: Holding(cache, ["rows", "at"], rows=torch.zeros(4, 3, 2), at=torch.tensor([0])),
    "lazy": lambda: Holding(lazy, pair=None),
    "created": lambda: Holding(created),
    "flag": lambda: Holding(flagged, is_warm=False, last=None),
    "list": lambda: Holding(window, rows=list(pair().values())),
    "parameter": lambda: Replacing(2, 2),
    "object": lambda: Holding(lambda self, x: increase(self.box, x), box=Box()),
}


@pytest.mark.parametrize("name", MODULES)
def test_an_exported_module_goes_on_as_eager_does(name):
    module = MODULES[name]()
    model = gw.compile(gw.torch.export(module, BATCHES[0]))
    for x in BATCHES:
        assert_close(model(x)[0], module(x))


@pytest.mark.parametrize(("name", "is_functional"), [("buffer", False), ("attribute", False), ("cache", True)])
def test_an_archive_goes_on_as_eager_does(name, is_functional):
    exported = torch.export.export(MODULES[name](), (BATCHES[0],))
    torch.export.save(exported.run_decompositions() if is_functional else exported, file := io.BytesIO())
    module, model = MODULES[name](), gw.compile(gw.loads(file.getvalue()))
    for x in BATCHES:
        assert_close(model(x)[0], module(x))


@pytest.mark.parametrize(
    ("module", "cause"),
    [(Holding(counting, n=0), "Python number n"), (Holding(growing, **pair()), "a cannot be carried")],
)
def test_what_cannot_be_carried_is_refused(module, cause):
    with pytest.raises(gw.UnsupportedError, match=cause):
        gw.torch.export(module, BATCHES[0])


@pytest.mark.filterwarnings("ignore:.*weight_norm.*")
def test_an_attribute_that_is_only_written_is_no_state():
    module = nn.utils.weight_norm(nn.Linear(2, 2))
    graph = gw.torch.export(module, BATCHES[0])
    assert not graph.state
    assert_close(gw.interpret(graph, BATCHES[1]), module(BATCHES[1]))


def test_training_updates_running_statistics(tmp_path):
    module = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    graph = gw.torch.export(copy.deepcopy(module), BATCHES[0])
    step, optimizer = gw.train_step(graph, "mse", gw.SGD(0.1)), torch.optim.SGD(module.parameters(), 0.1)
    for x in BATCHES:
        step(x, -x)
        optimizer.zero_grad()
        nn.functional.mse_loss(module(x), -x).backward()
        optimizer.step()
    step.save(tmp_path / "step.safetensors")
    resumed = gw.train_step(graph, "mse", gw.SGD(0.1))
    resumed.restore(tmp_path / "step.safetensors")
    for name, expected in module.state_dict().items():
        assert_close(resumed.graph().weights[name], expected)
