"""Pretrained models as ONNX files, against their own frameworks."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import graphweld as gw
from tests.formats.onnx.peer import assert_agrees, peer
from tests.graphs import assert_close, normal
from tests.models.hub import downloaded, pretrained

pytestmark = pytest.mark.filterwarnings("ignore")
SLOW = pytest.mark.exhaustive

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS = ["input_ids", "attention_mask", "token_type_ids"]


class Wrapped(torch.nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call
        self.eval()

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


def exported(folder, module, inputs, axes=None, dynamo=False):
    options = {}
    if axes:
        options = {"dynamic_shapes": (tuple(axes.values()),)} if dynamo else {"dynamic_axes": axes}
        options["input_names"] = list(axes)
    torch.onnx.export(module, tuple(inputs), folder / "model.onnx", dynamo=dynamo, **options)
    return folder / "model.onnx"


def assert_matches(model, module, inputs):
    with torch.no_grad():
        assert_close(model(*inputs)[0], module(*inputs), 1e-3)


@pytest.mark.parametrize("name", ["microsoft/resnet-50", pytest.param("google/vit-base-patch16-224", marks=SLOW)])
def test_image_classifier(name, tmp_path):
    module = Wrapped(pretrained(transformers.AutoModelForImageClassification, name), lambda m, x: m(x).logits)
    image = torch.from_numpy(normal(1, 3, 224, 224))
    path = exported(tmp_path, module, [image])
    assert_matches(gw.compile(gw.load(path), threads=1), module, [image])
    script = "import sys, graphweld as gw; gw.compile(gw.load(sys.argv[1])); print(open('/proc/self/status').read())"
    status = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True).stdout
    assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 < 2.5 * path.stat().st_size + 300e6


@SLOW
def test_whisper_encoder(tmp_path):
    encoder = pretrained(transformers.WhisperModel, "openai/whisper-tiny").encoder
    module, mels = Wrapped(encoder, lambda m, x: m(x).last_hidden_state), torch.from_numpy(normal(1, 80, 3000))
    assert_matches(gw.compile(gw.load(exported(tmp_path, module, [mels], dynamo=True)), threads=1), module, [mels])


@SLOW
@pytest.mark.parametrize("dynamo", [False, True])
def test_minilm_compiles_once_for_padded_batches_of_every_length(dynamo, tmp_path):
    def batch(rows, length):
        mask = torch.arange(length) <= torch.arange(rows)[:, None] * length // 2
        return torch.randint(30000, (rows, length)), mask.long(), torch.zeros(rows, length).long()

    torch.manual_seed(0)
    module = Wrapped(pretrained(transformers.AutoModel, MINILM), lambda m, *x: m(*x).last_hidden_state)
    path = exported(tmp_path, module, batch(2, 9), {name: {0: "batch", 1: "length"} for name in TOKENS}, dynamo)
    model = gw.compile(gw.load(path), threads=1)
    for length in range(1, 101):
        assert_matches(model, module, batch(1 + length % 3, length))


def test_distilgpt2_decodes_with_a_cache(tmp_path):
    def step(model, ids, mask, *past):
        cache = transformers.DynamicCache()
        for layer in range(6):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    gpt = pretrained(transformers.AutoModelForCausalLM, "distilbert/distilgpt2")
    prompt = pretrained(transformers.AutoTokenizer, "distilbert/distilgpt2")("A compiler is", return_tensors="pt")
    expected = gpt.generate(**prompt, max_new_tokens=20, do_sample=False)[0].tolist()
    example = [torch.ones(1, 3).long(), torch.ones(1, 8).long(), *(torch.zeros(1, 12, 5, 64) for _ in range(12))]
    axes = {"ids": {1: "length"}, "mask": {1: "total"}} | {f"past_{at}": {2: "past"} for at in range(12)}
    model = gw.compile(gw.load(exported(tmp_path, Wrapped(gpt, step), example, axes)), threads=1)
    tokens, past = prompt.input_ids[0].tolist(), [np.zeros((1, 12, 0, 64), np.float32)] * 12
    while len(tokens) < len(expected):
        logits, *past = model([tokens[past[0].shape[2] :]], [[1] * len(tokens)], *past)
        tokens.append(int(logits[0, -1].argmax()))
    assert tokens == expected


@pytest.mark.parametrize(("file", "tolerance"), [("model.onnx", 1e-3), ("model_quantized.onnx", 0.1)])
def test_minilm_from_the_hub(file, tolerance):
    """One rounding that falls the other way moves a dynamically quantised model by several of its steps."""
    sentences = pretrained(transformers.AutoTokenizer, MINILM)(["Hello there, world.", "Hi"], padding=True)
    path = downloaded(f"hf://Xenova/all-MiniLM-L6-v2/onnx/{file}")
    assert_agrees(path, [np.array(sentences[name]) for name in TOKENS], tolerance=tolerance)


CALIBRATION = ["The train leaves at noon.", "She planted tomatoes along the south wall.", "Why is the sky blue?"]
UNSEEN = [
    "A compiler turns source code into machine instructions.",
    "My dog hates thunderstorms!",
    "Quarterly revenue fell by 12% to $4.1 billion, the company said on Tuesday.",
    "Wo ist der Bahnhof?",
    "Preheat the oven, then whisk the eggs with sugar until pale.",
]


@pytest.mark.parametrize(
    ("dtype", "calibration", "least"),
    [("int8", None, 0.995), ("int8", CALIBRATION, 0.995), pytest.param("int4", None, 0.96, marks=SLOW)],
)
def test_quantised_minilm_keeps_its_embeddings(dtype, calibration, least, tmp_path):
    def tokens(sentences):
        encoded = tokenizer(sentences, padding=True)
        return tuple(np.array(encoded[name]) for name in TOKENS)

    def embeddings(model):
        pooled = (model(*unseen)[0] * unseen[1][..., None]).sum(1)
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)

    tokenizer = pretrained(transformers.AutoTokenizer, MINILM)
    path, written = downloaded("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"), tmp_path / "small.onnx"
    unseen, samples = tokens(UNSEEN), calibration and [tokens([sentence]) for sentence in calibration]
    gw.save(gw.quantize(gw.load(path), dtype, samples), written)
    assert written.stat().st_size < 0.26 * Path(path).stat().st_size
    for model in (peer(written), gw.compile(gw.load(written), threads=1)):
        assert (embeddings(model) * embeddings(peer(path))).sum(1).min() >= least


@pytest.mark.parametrize(("rate", "chunk", "context"), [(16000, 512, 64), (8000, 256, 32)])
def test_silero_vad_over_a_minute_of_chained_state(rate, chunk, context):
    path = Path(importlib.util.find_spec("silero_vad").origin).parent / "data" / "silero_vad.onnx"
    ours, theirs = gw.compile(gw.load(path, shapes={"input": ("batch", chunk + context)}), threads=1), peer(path)
    time = np.arange(60 * rate) / rate
    pitch = 2 * np.pi * np.cumsum(140 + 40 * np.sin(5 * time)) / rate
    audio = (sum(np.sin(k * pitch) / k for k in range(1, 20)) * 0.1 * (np.sin(9 * time) > 0)).astype(np.float32)
    states, found = [np.zeros((2, 1, 128), np.float32)] * 2, []
    for start in range(0, len(audio) - chunk - context, chunk):
        window = audio[None, start : start + chunk + context]
        speech, states = zip(*(run(window, state, np.array(rate)) for run, state in zip((ours, theirs), states)))
        found.append(speech)
    assert_close(*np.swapaxes(found, 0, 1), 1e-3)
    assert np.ptp(found) > 0.1
