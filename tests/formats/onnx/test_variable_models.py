"""Real models whose sizes are whatever arrives, against ONNX Runtime."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

from tests.formats.onnx.peer import assert_one_program_agrees, peer
from tests.graphs import normal
from tests.models.hub import downloaded

pytestmark = [pytest.mark.exhaustive, pytest.mark.filterwarnings("ignore")]


def test_whispers_merged_decoder_takes_an_empty_cache_and_then_a_full_one():
    path, audio = downloaded("hf://Xenova/whisper-tiny/onnx/decoder_model_merged.onnx"), normal(1, 1500, 384)
    first = [np.array([[50258, 50259, 50359]]), audio, *[np.zeros((1, 6, 0, 64), np.float32)] * 16, np.array([False])]
    cache = peer(path)(*first)[1:17]
    assert_one_program_agrees(path, first, [[[50363]], audio, *cache, [True]], tolerance=1e-3)


def test_silero_vad_needs_no_shapes():
    path = Path(importlib.util.find_spec("silero_vad").origin).parent / "data" / "silero_vad.onnx"
    assert_one_program_agrees(path, [(1, 576), (2, 1, 128), 16000], [(3, 288), (2, 3, 128), 8000], tolerance=1e-3)


@pytest.mark.parametrize("dynamo", [False, True])
def test_detr_takes_images_of_any_size(dynamo, tmp_path):
    import torch
    import transformers

    class Detector(transformers.DetrForObjectDetection):
        def forward(self, image, mask):
            found = super().forward(image, mask)
            return found.logits, found.pred_boxes, found.encoder_last_hidden_state

    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4)
    config = transformers.DetrConfig(backbone_config=backbone, d_model=32, encoder_layers=1, decoder_layers=1)
    axes = {"image": {0: "batch", 2: "height", 3: "width"}, "mask": {0: "batch", 1: "height", 2: "width"}}
    example, path = (torch.randn(2, 3, 96, 128), torch.ones(2, 96, 128).long()), tmp_path / "detr.onnx"
    options = {"dynamic_shapes" if dynamo else "dynamic_axes": axes}
    torch.onnx.export(Detector(config).eval(), example, path, dynamo=dynamo, input_names=list(axes), **options)
    sizes = [(1, 64, 96, 96), (2, 97, 131, 90), (1, 20, 31, 31)]
    calls = [[(n, 3, h, w), (np.arange(w) < used) * np.ones((n, h, 1), np.int64)] for n, h, w, used in sizes]
    assert_one_program_agrees(path, *calls, tolerance=1e-3)


def test_a_scripted_decoder_grows_its_tokens_and_its_cache(tmp_path):
    import torch

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places = torch.nn.Embedding(30, 16), torch.nn.Embedding(600, 16)
            self.key, self.head = torch.nn.Linear(16, 16), torch.nn.Linear(16, 30)

        def forward(self, tokens, most: int):
            keys, new = torch.zeros(tokens.size(0), 0, 16), tokens
            for _ in range(most):
                hidden = self.words(new) + self.places(torch.arange(keys.size(1), tokens.size(1)))
                keys = torch.cat([keys, self.key(hidden)], 1)
                hidden = hidden + torch.softmax(hidden @ keys.transpose(1, 2), -1) @ keys
                new = self.head(hidden)[:, -1].argmax(-1, keepdim=True)
                tokens = torch.cat([tokens, new], 1)
                if bool((new == 7).all()):
                    break
            return tokens

    torch.manual_seed(0)
    path, axes = tmp_path / "decoder.onnx", {"tokens": {0: "batch", 1: "length"}}
    module, example = torch.jit.script(Decoder().eval()), (torch.ones(1, 3).long(), 4)
    torch.onnx.export(module, example, path, dynamo=False, input_names=["tokens", "most"], dynamic_axes=axes)
    assert_one_program_agrees(path, [[[1, 2, 3]], 5], [[[4, 1]], 0], [np.arange(12).reshape(6, 2), 300])
