"""The GPU's workloads, as PyTorch modules with random weights. They need no file and no network."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.equivalents.classifiers import small
from benchmarks.equivalents.lstm import Cell, Unrolled, advance

Example = tuple[nn.Module, tuple[Tensor, ...]]


class Product(nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b


class Decoder(nn.Module):
    """An RNN transducer's prediction network, with the sizes of the reference dump."""

    def __init__(self, width: int = 640) -> None:
        super().__init__()
        self.embedding, self.projector = nn.Embedding(8193, width), nn.Linear(width, width)
        self.gates = nn.ModuleList(nn.Linear(width, 4 * width) for _ in range(4))

    def forward(self, token: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, ...]:
        x, states = self.embedding(token), []
        for layer in range(2):
            x, cell = advance(self.gates[2 * layer](x) + self.gates[2 * layer + 1](h[layer]), c[layer])
            states.append((x, cell))
        return self.projector(x), *map(torch.stack, zip(*states))


class Encoder(nn.Module):
    """MiniLM: six layers of width 384."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(30522, 384), nn.Embedding(128, 384)
        sizes = (384, 1152), (384, 384), (384, 1536), (1536, 384)
        self.layers = nn.ModuleList(nn.ModuleList(nn.Linear(*size) for size in sizes) for _ in range(6))
        self.norms = nn.ModuleList(nn.LayerNorm(384) for _ in range(13))

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        x = self.norms[-1](self.tokens(tokens) + self.places.weight)
        for at, (heads, joined, up, down) in enumerate(self.layers):
            q, k, v = (part.unflatten(-1, (12, 32)).transpose(1, 2) for part in heads(x).chunk(3, -1))
            attended = nn.functional.scaled_dot_product_attention(q, k, v, mask[:, None, None])
            x = self.norms[2 * at](x + joined(attended.transpose(1, 2).flatten(2)))
            x = self.norms[2 * at + 1](x + down(nn.functional.gelu(up(x))))
        return x


def _normed(inputs: int, outputs: int, size: int, stride: int = 1, *, relu: bool = True) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), *[nn.ReLU()] * relu)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        layers = _normed(inputs, width, 1), _normed(width, width, 3, stride), _normed(width, 4 * width, 1, relu=False)
        self.main = nn.Sequential(*layers)
        self.shortcut = nn.Identity() if inputs == 4 * width else _normed(inputs, 4 * width, 1, stride, relu=False)

    def forward(self, x: Tensor) -> Tensor:
        return (self.main(x) + self.shortcut(x)).relu()


def _resnet_stages() -> list[nn.Module]:
    stages: list[nn.Module] = [nn.Sequential(_normed(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1))]
    for inputs, width, count in (64, 64, 3), (256, 128, 4), (512, 256, 6), (1024, 512, 3):
        first = Bottleneck(inputs, width, 1 if width == 64 else 2)
        stages.append(nn.Sequential(first, *(Bottleneck(4 * width, width, 1) for _ in range(count - 1))))
    return stages


class Detector(nn.Module):
    """The SSD on ResNet-50, up to its scores and offsets."""

    def __init__(self) -> None:
        super().__init__()
        *early, last = _resnet_stages()
        widths, anchors = (1024, 2048, 512, 512, 256, 256), (4, 6, 6, 6, 4, 4)
        extras = (nn.Sequential(_normed(a, b, 1), _normed(b, b, 3, 2)) for a, b in itertools.pairwise(widths[1:]))
        self.levels = nn.ModuleList([nn.Sequential(*early), last, *extras])
        self.heads = nn.ModuleList(nn.Conv2d(width, 25 * n, 3, padding=1) for width, n in zip(widths, anchors))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        rows = [
            head(x := level(x)).permute(0, 2, 3, 1).reshape(len(x), -1, 25)
            for level, head in zip(self.levels, self.heads)
        ]
        scores, offsets = torch.cat(rows, 1).split([21, 4], -1)
        return scores.softmax(-1), offsets * 0.1


def _lstm(module: type[nn.Module], batch: int, width: int, *steps: int) -> Example:
    shapes = (batch, *steps, width), *[(batch, width)] * 2, *[(4 * width, width)] * 2, *[(4 * width,)] * 2
    return module({}), tuple(torch.randn(shape) / 4 for shape in shapes)


def _in_half(module: nn.Module, *inputs: Tensor) -> Example:
    return module.half(), tuple(x.half() if x.is_floating_point() else x for x in inputs)


def _minilm(batch: int) -> Example:
    return _in_half(Encoder(), torch.randint(30522, (batch, 128)), (torch.arange(128) < 125).repeat(batch, 1))


def _resnet50(batch: int) -> Example:
    module = nn.Sequential(*_resnet_stages(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000))
    return _in_half(module, torch.randn(batch, 3, 224, 224))


TRAINING = "train_small"
WORKLOADS: dict[str, Callable[[], Example]] = {
    "lstm_unrolled": partial(_lstm, Unrolled, 1, 3, 5),
    "lstm_cell": partial(_lstm, Cell, 3, 20),
    "rnnt_decoder": lambda: _in_half(Decoder(), torch.tensor([7]), *torch.randn(2, 2, 1, 640)),
    TRAINING: lambda: (small(), (torch.randn(32, 16), torch.randint(4, (32,)))),
    "product_4096": lambda: _in_half(Product(), *torch.randn(2, 4096, 4096)),
    **{f"minilm_{batch}": partial(_minilm, batch) for batch in (1, 32)},
    **{f"resnet50_{batch}": partial(_resnet50, batch) for batch in (1, 32)},
    **{f"ssd_{batch}": lambda n=batch: _in_half(Detector(), torch.randn(n, 3, 512, 512)) for batch in (1, 32)},
}
