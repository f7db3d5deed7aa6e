"""An export does without the lists and counters that are only added to."""

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

import graphweld as gw
from tests.torch.compiling import assert_close

X = torch.linspace(-1, 2, 6).view(2, 3)


class Logging(nn.Module):
    def __init__(self, read=lambda self, y: y):
        super().__init__()
        self.calls, self.rows, self.read = 0, [], read
        self.register_buffer("total", torch.zeros(2, 3))

    def forward(self, x):
        self.calls += 1
        self.rows.append(x * 2)
        self.total += x
        return self.read(self, self.total * 1)


@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_that_logs(is_global):
    module, outputs, counts = nn.Sequential(nn.Tanh()), {"tanh": []}, {"calls": 0}

    def log(module, inputs, output):
        outputs["tanh"].append(output.detach())
        counts["calls"] += 1

    with (register_module_forward_hook if is_global else module[0].register_forward_hook)(log):
        graph = gw.torch.export(module, X)
    assert_close(gw.interpret(graph, X), X.tanh())
    assert (outputs, counts) == ({"tanh": []}, {"calls": 0})


def test_state_is_carried_beside_logs():
    module = Logging()
    model = gw.compile(gw.torch.export(module, X))
    assert_close([model(X)[0].copy() for _ in range(3)], [X, 2 * X, 3 * X])
    assert (module.calls, module.rows) == (0, [])


@pytest.mark.parametrize(
    "read",
    [
        lambda self, y: y + self.calls,
        lambda self, y: y if self.calls != 100 else -y,
        lambda self, y: y if len(self.rows) < 100 else -y,
        lambda self, y: torch.stack(self.rows).mean(0),
    ],
)
def test_a_log_that_is_read_is_refused(read):
    with pytest.raises(gw.UnsupportedError, match=r"calls|rows"):
        gw.torch.export(Logging(read), X)
