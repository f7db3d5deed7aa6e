"""Saved modules that change their own attributes, against PyTorch over several calls."""

import importlib.metadata

import numpy as np
import pytest
import torch
from torch import nn

import graphweld as gw
from tests.torch.compiling import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")


class Numbers(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.scale, self.flip = 0, 1.0, False

    def forward(self, x):
        self.calls += 1
        self.scale *= 0.5
        self.flip = not self.flip
        if self.calls > 2:
            self.calls = 0
        return (x if self.flip else -x) * self.scale + self.calls


class Delay(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.peak = torch.ones(2), torch.zeros(2)
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        before = self.last
        self.last = x * 2
        if bool(x.sum() > self.peak.sum()):
            self.peak = x + 0
        self.steps.add_(1)
        return before + self.peak * (10 if int(self.steps) == 3 else 1)


class Lazy(nn.Module):
    hidden: tuple[torch.Tensor, torch.Tensor] | None

    def __init__(self):
        super().__init__()
        self.cell, self.hidden = nn.LSTMCell(2, 3), None

    def forward(self, x):
        h, c = self.cell(x[None], self.hidden)
        self.hidden = (h, c)
        return h


class Chain(nn.Module):
    """Each flag is set one call after the last."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = False, False, False

    def forward(self, x):
        y = x + int(self.a) + 2 * int(self.b) + 4 * int(self.c)
        if self.b:
            self.c = True
        if self.a:
            self.b = True
        self.a = True
        return y


class Window(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = [torch.zeros(2), torch.ones(2)]

    def forward(self, x):
        self.rows.append(x * 1)
        return self.rows.pop(0)


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.total, self.last = torch.zeros(2), torch.zeros(0)

    def forward(self, x):
        for n in range(3):
            self.total = self.total + x * n
        self.last = torch.nonzero(x)  # never read, so its size does not matter
        return self.total


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.cache = torch.zeros(0)

    def forward(self, x):
        self.cache = torch.cat([self.cache, x])
        return self.cache.sum()


class Aliased(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = torch.zeros(2), torch.zeros(2)

    def forward(self, x):
        self.a.add_(x)
        y = self.b + 0
        self.b = self.a
        return y


class Overlapping(nn.Module):
    def __init__(self):
        super().__init__()
        self.whole = torch.zeros(4)
        self.half_ = self.whole[:2]

    def forward(self, x):
        self.half_.add_(x)
        return self.whole + 0


class Reshaping(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = torch.zeros(2)

    def forward(self, x):
        return self.a.unsqueeze_(0) + x


def scripted(module, folder):
    torch.jit.script(module).save(folder / "m.pt")
    return gw.load(folder / "m.pt", shapes={"x": (2,)}, trust=True)


@pytest.mark.parametrize("kind", [Numbers, Delay, Lazy, Chain, Window, Looping])
def test_a_scripted_module_goes_on_as_in_pytorch(kind, tmp_path):
    module = kind().eval()
    model = gw.compile(scripted(module, tmp_path))
    for x in torch.randn(6, 2, generator=torch.Generator().manual_seed(0)):
        assert_close(model(x)[0], module(x).detach())


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (Growing, r"cache .* from float32\[2\] to float32\[4\]"),
        (Aliased, "shares"),
        (Reshaping, "reshapes a"),
        (Overlapping, "shares"),
    ],
)
def test_what_cannot_be_carried_is_refused(kind, cause, tmp_path):
    with pytest.raises(gw.UnsupportedError, match=cause):
        scripted(kind(), tmp_path)


def test_a_first_call_of_its_own_survives_writing(tmp_path):
    module = Lazy()
    gw.save(scripted(module, tmp_path), tmp_path / "m.fx")
    graph, state = gw.load(tmp_path / "m.fx"), {}
    for x in torch.ones(3, 2):
        assert_close(gw.interpret(graph, x, state=state)[0], module(x).detach())


@pytest.mark.parametrize(
    "signature",
    [
        "b_total: BUFFER target='total' persistent=True\n x: USER_INPUT\n add: BUFFER_MUTATION target='total'",
        "ExportGraphSignature(input_specs=[InputSpec(kind=<InputKind.BUFFER: 3>, arg=TensorArgument(name='b_total'), "
        "target='total')], output_specs=[OutputSpec(kind=<OutputKind.BUFFER_MUTATION: 3>, "
        "arg=TensorArgument(name='add'), target='total')])",
        "ExportGraphSignature(inputs_to_buffers={'b_total': 'total'}, buffers_to_mutate={'add': 'total'})",
    ],
)
def test_a_printed_functional_program_writes_its_buffers(signature):
    text = f"""ExportedProgram:
    class GraphModule(torch.nn.Module):
        def forward(self, b_total: "f32[1]", x: "f32[1]"):
            add: "f32[1]" = torch.ops.aten.add.Tensor(b_total, x)
            return (add, b_total)

Graph signature: {signature}
Range constraints: {{}}
"""
    graph, state = gw.loads(text, {"b_total": [5]}), {}
    assert [gw.interpret(graph, [1], state=state) for _ in range(3)] == [(5,), (6,), (7,)]


def test_silero_follows_pytorch_over_frames():
    path = importlib.metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit")
    module = torch.jit.load(path)
    model = gw.compile(gw.load(path, {"sr": 16000}, {"x": (1, 512)}, trust=True))
    frames = torch.sin(torch.arange(4 * 512.0) ** 1.3 / 40).reshape(4, 1, 512) * 0.3
    for _ in range(2):
        for x in frames:
            np.testing.assert_allclose(model(x)[0], module(x, 16000).detach(), rtol=1e-3)
        model.reset()
        module.reset_states()
