import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import graphweld as gw
from graphweld.cli.main import app
from tests.torch.compiling import Function, assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(2, 2)
        self.total = torch.ones(2)
        self.scales = [2.0, 3.0]

    def forward(self, x):
        before = self.total
        for scale in self.scales:
            self.total = self.total + x * scale
        return before * 10 if bool(x.sum() > 0) else nn.functional.softshrink(self.inner(x))


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    module, path = Counter().eval(), tmp_path_factory.mktemp("jit") / "counter.pt"
    torch.jit.script(module).save(path)
    return module, path


def test_nothing_is_loaded_without_trust(counter, monkeypatch):
    monkeypatch.delattr(torch.jit, "load")
    with pytest.raises(gw.InputError, match=r"(?s)runs code.*--trust"):
        gw.load(counter[1], shapes={"x": (2,)})


def test_the_command_line_takes_trust(counter):
    arguments = ["run", str(counter[1]), "--shape", "x=2", "--random"]
    assert [CliRunner().invoke(app, arguments + more).exit_code for more in ([], ["--trust"])] == [2, 0]


@pytest.mark.parametrize("freeze", [False, True])
def test_a_traced_module(freeze, tmp_path):
    layers = nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), Function(lambda x: x.view(x.size(0), -1, 4) * torch.arange(4) / 3)
    module, x = nn.Sequential(*layers, nn.LSTM(4, 2)).eval(), torch.randn(2, 2, 5)
    traced = torch.jit.trace(module, x, check_trace=False)
    (torch.jit.freeze(traced) if freeze else traced).save(tmp_path / "model.pt")
    graph = gw.load(tmp_path / "model.pt", shapes={"input": x.shape}, trust=True)
    assert_close(gw.interpret(graph, x), module(x))


def test_assigned_attributes_are_state_or_inputs(counter):
    module, path = counter
    graph, x = gw.load(path, shapes={"x": (2,)}, trust=True), np.float32([1, 2])
    assert list(graph.state) == ["total"]
    assert_close(gw.interpret(graph, -x), nn.functional.softshrink(module.inner(torch.tensor(-x))))
    model, total = gw.compile(gw.load(path, shapes={"x": (2,), "total": (2,)}, trust=True)), np.float32([1, 1])
    assert [model(x, total)[0].tolist() for _ in range(2)] == [[10, 10], [60, 110]]


def test_a_submodule_is_a_function(counter):
    module, path = counter
    graph, x = gw.load(path, shapes={"input": (2,)}, function="inner", trust=True), torch.randn(2)
    assert set(graph.weights) == {"inner.weight", "inner.bias"}
    assert_close(gw.interpret(graph, x), module.inner(x))
    with pytest.raises(gw.InputError, match=r"inner\.forward"):
        gw.load(path, function="outer", trust=True)


def test_a_number_that_must_be_known_is_named():
    def every(x, step: int):
        return x[::step]

    data = torch.jit.script(every).save_to_buffer()
    with pytest.raises(gw.Error, match="Fix the value of step"):
        gw.loads(data, shapes={"x": (4,)}, trust=True)
    graph = gw.loads(data, {"step": 2}, {"x": (4,)}, trust=True)
    assert gw.interpret(graph, np.float32([1, 2, 3, 4]))[0].tolist() == [1, 3]


def test_other_files_are_refused(counter, tmp_path):
    torch.save({"x": torch.ones(1)}, tmp_path / "state.pt")
    with pytest.raises(gw.ReadError, match="holds no graph"):
        gw.load(tmp_path / "state.pt", trust=True)
    with pytest.raises(gw.ReadError, match="cannot load"):
        gw.loads(counter[1].read_bytes()[:-30], trust=True)
