"""Well-known architectures, tiny and random or else with their published weights."""

import torch
import transformers as hf

from tests.models.hub import pretrained

_ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}


class Named(torch.nn.Module):
    """A model of `transformers` with positional inputs and its first output."""

    def __init__(self, model, *names):
        super().__init__()
        self.model, self.names = model, names
        self.eval()

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs)))[0]


def resnet(real):
    if real:
        model = pretrained(hf.ResNetForImageClassification, "microsoft/resnet-50")
    else:
        model = hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]))
    return Named(model, "pixel_values"), (torch.randn(1, 3, 224, 224) if real else torch.randn(2, 3, 32, 32),)


def minilm(real):
    if real:
        model = pretrained(hf.BertModel, "sentence-transformers/all-MiniLM-L6-v2")
    else:
        model = hf.BertModel(hf.BertConfig(vocab_size=99, **_ENCODER))
    return Named(model, "input_ids", "attention_mask"), padded(3, 9)


def padded(batch, length):
    mask = (torch.arange(length) < torch.linspace(length, 1, batch)[:, None]).long()
    return torch.randint(1, 99, (batch, length)) * mask, mask


def vit(real):
    if real:
        model = pretrained(hf.ViTForImageClassification, "google/vit-base-patch16-224")
    else:
        model = hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=8, **_ENCODER))
    return Named(model, "pixel_values"), (torch.randn(1, 3, *[model.config.image_size] * 2),)


def whisper_encoder(real):
    if real:
        model = pretrained(hf.WhisperModel, "openai/whisper-tiny").encoder
    else:
        sizes = {"d_model": 12, "encoder_layers": 1, "encoder_ffn_dim": 24, "max_source_positions": 10}
        model = hf.models.whisper.modeling_whisper.WhisperEncoder(hf.WhisperConfig(**sizes))
    return Named(model, "input_features"), (torch.randn(1, 80, 2 * model.config.max_source_positions),)


def gpt2(real):
    if real:
        return pretrained(hf.GPT2LMHeadModel, "distilbert/distilgpt2").eval()
    sizes = {"vocab_size": 999, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.5}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()


ENCODERS = [resnet, minilm, vit, whisper_encoder]
