"""Well-known models as PyTorch modules, each with its inputs. The caller seeds the random numbers."""

from __future__ import annotations

import torch
import transformers as hf
from torch import Tensor, nn

from benchmarks.silero import package_file

Example = tuple[nn.Module, dict[str, Tensor]]


class FirstOutput(nn.Module):
    """A model of `transformers` with positional inputs."""

    def __init__(self, model: nn.Module, names: tuple[str, ...]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> tuple[Tensor]:
        return (self.model(**dict(zip(self.names, inputs)))[0],)


class NextToken(nn.Module):
    """From a token and each layer's keys and values, to the logits and the longer keys and values."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, token: Tensor, mask: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache = hf.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2])):
            cache.update(keys, values, layer)
        result = self.model(input_ids=token, attention_mask=mask, past_key_values=cache, use_cache=True)
        return result.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


class Recurrent(nn.Module):
    def __init__(self, layer: nn.RNNBase) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, sequence: Tensor) -> tuple[Tensor]:
        return (self.layer(sequence)[0],)


class VoiceFrame(nn.Module):
    """Silero's 16 kHz network, called as its ONNX file is."""

    def __init__(self) -> None:
        super().__init__()
        self.network = torch.jit.load(package_file("silero_vad.jit"))._model

    def forward(self, sound: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return self.network(sound, state)


def resnet50(batch: int) -> Example:
    return _on_images(hf.ResNetForImageClassification.from_pretrained("microsoft/resnet-50"), batch)


def minilm(batch: int, length: int) -> Example:
    return _on_tokens(hf.BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"), batch, length)


def bert_base(length: int) -> Example:
    return _on_tokens(hf.BertModel.from_pretrained("google-bert/bert-base-uncased"), 1, length)


def distilgpt2(past: int) -> Example:
    model = hf.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2").eval()
    tokens = torch.randint(model.config.vocab_size, (1, past + 1))
    layers = model(tokens[:, :past], use_cache=True).past_key_values.layers
    cache = [part.contiguous() for layer in layers for part in (layer.keys, layer.values)]
    inputs = {"input_ids": tokens[:, past:], "attention_mask": torch.ones_like(tokens)}
    return NextToken(model), inputs | {f"past_{at}": part for at, part in enumerate(cache)}


def recurrent(kind: str, width: int, steps: int, batch: int) -> Example:
    return Recurrent(getattr(nn, kind)(width, width)), {"sequence": torch.randn(steps, batch, width)}


def silero() -> Example:
    return VoiceFrame(), {"input": 0.1 * torch.randn(1, 64 + 512), "state": 0.1 * torch.randn(2, 1, 128)}


def mobilenet_v2() -> Example:
    return _on_images(_well_scaled(hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(num_labels=1000))))


def efficientnet_b0() -> Example:
    config = hf.EfficientNetConfig(width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280, num_labels=1000)
    model = hf.EfficientNetForImageClassification(config)
    model.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)  # its own window overhangs the map, which OpenVINO refuses
    return _on_images(_well_scaled(model))


def convnext_tiny() -> Example:
    config = hf.ConvNextConfig(layer_scale_init_value=0.5, num_labels=1000)
    return _on_images(_well_scaled(hf.ConvNextForImageClassification(config)))


def vit_base() -> Example:
    return _on_images(hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000)))


def whisper_encoder() -> Example:
    """The configuration's defaults are the sizes of whisper-tiny."""
    model = hf.models.whisper.modeling_whisper.WhisperEncoder(hf.WhisperConfig())
    return _example(model, input_features=torch.randn(1, 80, 3000))


def _example(model: nn.Module, **inputs: Tensor) -> Example:
    return FirstOutput(model, tuple(inputs)), inputs


def _on_tokens(model: nn.Module, batch: int, length: int) -> Example:
    mask = (torch.arange(length) < length - 3).long().repeat(batch, 1)  # padded, so that the mask matters
    tokens = torch.randint(1000, model.config.vocab_size, (batch, length)) * mask
    return _example(model, input_ids=tokens, attention_mask=mask, token_type_ids=torch.zeros_like(mask))


def _on_images(model: nn.Module, batch: int = 1) -> Example:
    return _example(model, pixel_values=torch.randn(batch, 3, 224, 224))


def _well_scaled(model: nn.Module) -> nn.Module:
    """With the usual initial weights, activations dwindle into denormals, which would be timed instead."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        elif isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.weight, 0.8, 1.2)
            nn.init.normal_(layer.bias, std=0.1)
    return model
