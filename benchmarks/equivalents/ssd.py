"""SSD on ResNet-50 (v1) for 512x512 images and 20 classes, with its scales folded and its two heads merged."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

CLASSES = 20
MAP_SIZES = (32, 16, 8, 4, 2, 1)
SCORE_THRESHOLD, IOU_THRESHOLD, CANDIDATES = 0.01, 0.45, 400


def convolution(weight: Tensor, constants: Iterator[Tensor], affine: str, stride: int = 1) -> nn.Conv2d:
    """Folds in what is left of a batch norm: one constant for each `+` or `*` in `affine`."""
    weight, bias = weight.double(), torch.zeros(len(weight), dtype=torch.float64)
    for operation in affine:
        vector = next(constants).double().flatten()
        if operation == "*":
            weight, bias = weight * vector.view(-1, 1, 1, 1), bias * vector
        else:
            bias = bias + vector
    outputs, inputs, size, _ = weight.shape
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, device="meta")
    layer.load_state_dict({"weight": weight.float(), "bias": bias.float()}, assign=True)
    return layer


def layer(constants: Iterator[Tensor], affine: str, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(convolution(next(constants), constants, affine, stride), nn.ReLU(inplace=True))


class Bottleneck(nn.Module):
    """With a `stride`, the block projects its shortcut, whose weights come joined to the first layer's."""

    def __init__(self, constants: Iterator[Tensor], width: int, stride: int | None = None, affine: str = "++") -> None:
        super().__init__()
        joined = next(constants)
        self.branch = nn.Sequential(
            convolution(joined[:width], constants, affine, stride or 1),
            nn.ReLU(inplace=True),
            layer(constants, "+"),
            convolution(next(constants), constants, "+*+"),
        )
        self.shortcut = convolution(joined[width:], constants, "*+", stride) if stride else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu_(self.branch(x) + self.shortcut(x))


def stage(constants: Iterator[Tensor], width: int, blocks: int, stride: int, last: str = "++") -> nn.Sequential:
    first = Bottleneck(constants, width, stride)
    middle = [Bottleneck(constants, width) for _ in range(blocks - 2)]
    return nn.Sequential(first, *middle, Bottleneck(constants, width, affine=last))


class SSD(nn.Module):
    """Gives each anchor's probabilities, background first, and its box as corners. `detections` does the rest."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        constants = (value for name, value in values.items() if name.startswith("const_"))
        stem = nn.Sequential(layer(constants, "+", 2), nn.MaxPool2d(3, 2, 1))
        early = stage(constants, 64, 3, 1, last="+*+"), stage(constants, 128, 4, 2), stage(constants, 256, 6, 2)
        self.trunk = nn.ModuleList([nn.Sequential(stem, *early)])
        heads = [(next(constants), next(constants))]
        for level in range(5):
            if level == 0:
                self.trunk.append(stage(constants, 512, 3, 2))
            else:
                self.trunk.append(nn.Sequential(layer(constants, "+"), layer(constants, "+", 2)))
            heads.append((next(constants), next(constants)))
        self.heads = nn.ModuleList(
            convolution(weight, iter([torch.cat([class_bias, next(constants)])]), "+") for weight, class_bias in heads
        )
        anchors = [grid[0, 0, :size, :size].reshape(-1, 4) for size, grid in zip(MAP_SIZES, constants, strict=True)]
        self.register_buffer("anchors", torch.cat(anchors))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, offsets = [], []
        for trunk, head in zip(self.trunk, self.heads):
            x = trunk(x)
            predicted = head(x).permute(0, 2, 3, 1)
            split = head.out_channels // (CLASSES + 5) * (CLASSES + 1)
            logits.append(predicted[..., :split].reshape(len(x), -1, CLASSES + 1))
            offsets.append(predicted[..., split:].reshape(len(x), -1, 4))
        shift, growth = torch.cat(offsets, 1).chunk(2, -1)
        centre = self.anchors[:, :2] + 0.1 * shift * self.anchors[:, 2:]
        half = torch.exp(0.2 * growth) * self.anchors[:, 2:] / 2
        return torch.cat(logits, 1).softmax(-1), torch.cat([centre - half, centre + half], -1)


def detections(scores: Tensor, boxes: Tensor) -> Tensor:
    """For the first image, the rows (class, score, x1, y1, x2, y2) that survive, best first, then rows of -1."""
    by_class = scores[0, :, 1:].t()
    kinds, anchors = torch.nonzero(by_class > SCORE_THRESHOLD, as_tuple=True)
    rows = torch.column_stack([kinds.float(), by_class[kinds, anchors], boxes[0, anchors]])
    rows = rows[rows[:, 1].argsort(descending=True, stable=True)[:CANDIDATES]]
    low, high = rows[:, 2:4], rows[:, 4:]
    shared = (torch.minimum(high[:, None], high) - torch.maximum(low[:, None], low)).clamp(min=0).prod(-1)
    areas = (high - low).prod(-1)
    union = areas[:, None] + areas - shared
    clash = (union > 0) & (shared / union >= IOU_THRESHOLD) & (rows[:, :1] == rows[:, 0])
    kept: list[int] = []
    for row in range(len(rows)):
        if not clash[row, kept].any():
            kept.append(row)
    return torch.cat([rows[kept], torch.full((CANDIDATES - len(kept), 6), -1.0)])
