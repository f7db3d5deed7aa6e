"""Whole models through each way in from PyTorch. The tiny ones have the architectures of the real ones."""

import importlib.metadata

import numpy as np
import pytest
import torch

import graphweld as gw
from tests.models import torch_architectures as architectures
from tests.torch.compiling import assert_close, check_inference, check_training, nothing_in_eager

SLOW = pytest.mark.exhaustive
tiny_and_real = pytest.mark.parametrize("real", [False, pytest.param(True, marks=SLOW)], ids=["tiny", "real"])
each_encoder = pytest.mark.parametrize("make", architectures.ENCODERS)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    torch.manual_seed(0)


@SLOW
@each_encoder
@tiny_and_real
def test_compile(make, real):
    module, inputs = make(real)
    check_inference(module, *inputs, tolerance=1e-3)


@each_encoder
@tiny_and_real
def test_export(make, real):
    module, inputs = make(real)
    assert_close(gw.compile(gw.torch.export(module, inputs))(*inputs), module(*inputs), 1e-3)


@SLOW
@each_encoder
def test_training(make):
    module, inputs = make(real=False)
    check_training(module.train(make is architectures.resnet), *inputs)


@pytest.mark.parametrize("real", [pytest.param(False, marks=SLOW), True], ids=["tiny", "real"])
def test_an_archive_takes_any_batch_and_length(real, tmp_path):
    module, inputs = architectures.minilm(real)
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
    torch.export.save(torch.export.export(module, inputs, dynamic_shapes=[(sizes, sizes)]), tmp_path / "minilm.pt2")
    model = gw.compile(gw.load(tmp_path / "minilm.pt2"))
    for batch, length in ((1, 1), (2, 5), (4, 70)):
        inputs = architectures.padded(batch, length)
        assert_close(model(*inputs), module(*inputs), 1e-3)


@SLOW
@tiny_and_real
def test_greedy_decoding_with_a_cache(real):
    model, prompt = architectures.gpt2(real), torch.tensor([[464, 717, 640, 314, 373]])
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 20, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(prompt, **options)
    model.forward = torch.compile(model.forward, backend="graphweld", dynamic=True, fullgraph=True)
    with nothing_in_eager(), torch._dynamo.config.patch(recompile_limit=2):  # the prompt, and all the steps
        assert model.generate(prompt, **options).tolist() == expected.tolist()


def speech_like(seconds):
    """Bursts of a gliding, harmonic tone in a little noise, at 16 kHz."""
    time = np.arange(16000 * seconds) / 16000
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(3 * time)) / 16000
    voice = sum(np.sin(n * phase) * np.exp(-(((n - 4 - 2 * np.sin(9 * time)) / 3) ** 2)) for n in range(1, 20))
    noise = np.random.default_rng(0).normal(0, 0.003, time.shape)
    return (0.1 * voice * np.maximum(np.sin(2 * time), 0) + noise).astype(np.float32)


@torch.no_grad()
def test_silero_vad_over_a_minute():
    path = importlib.metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit")
    state = {"_state": np.zeros((2, 1, 128), np.float32), "_context": np.zeros((1, 64), np.float32)}
    shapes = {"x": (1, 512)} | {name: array.shape for name, array in state.items()}
    settings = {"sr": 16000, "_last_sr": 16000, "_last_batch_size": 1}
    model, original = gw.compile(gw.load(path, settings, shapes, trust=True)), torch.jit.load(path)
    chunks = speech_like(60).reshape(-1, 1, 512)
    expected = torch.cat([original(torch.from_numpy(x), 16000) for x in chunks])
    assert expected.max() - expected.min() > 0.5
    assert_close(np.concatenate([model({"x": x, **state})[0] for x in chunks]), expected, 1e-3)
