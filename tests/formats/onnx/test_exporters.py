"""Models of the usual kinds, from both of PyTorch's exporters, with their sizes left variable."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import graphweld as gw
from tests.graphs import assert_close

pytestmark = [pytest.mark.exhaustive, pytest.mark.filterwarnings("ignore")]


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1), nn.GroupNorm(2, 8), nn.SiLU(), nn.MaxPool2d(2, ceil_mode=True)
        )
        self.up = nn.Sequential(nn.ConvTranspose2d(8, 8, 2, 2), nn.InstanceNorm2d(8, affine=True), nn.PixelShuffle(2))
        self.last = nn.Conv2d(5, 2, 3, padding=1, padding_mode="reflect")

    def forward(self, x):
        y = functional.interpolate(self.up(self.down(x)), size=x.shape[2:], mode="bilinear")
        return functional.interpolate(self.last(torch.cat([x, y], 1)), scale_factor=2.0)


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.head = layer(8, 6, 2, batch_first=True, bidirectional=True), nn.Linear(12, 3)

    def forward(self, x):
        return self.head(self.layer(x)[0][:, -1]).log_softmax(-1)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.norm = nn.Linear(8, 24), nn.LayerNorm(8)

    def forward(self, x):
        batch, length, _ = x.shape
        angles = torch.arange(length, dtype=torch.float32)[:, None] * torch.tensor([1.0, 0.1, 1.0, 0.1])
        q, k, v = self.mix(x).view(batch, length, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind()
        q, k = (t * angles.cos() + torch.cat([-t[..., 2:], t[..., :2]], -1) * angles.sin() for t in (q, k))
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.norm(x + functional.gelu(y.transpose(1, 2).flatten(2))).roll(1, 1).cumsum(1)


def mobile():
    block = [nn.Conv2d(3, 6, 3, groups=3), nn.BatchNorm2d(6), nn.Hardswish(), nn.AvgPool2d(3, 2, 1, ceil_mode=True)]
    return nn.Sequential(*block, nn.ReLU6(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 4))


IMAGES, TEXTS = [(2, 3, 20, 24), (3, 3, 17, 30)], [(2, 7, 8), (3, 19, 8)]
MODELS = {
    "unet": (UNet, IMAGES),
    "mobile": (mobile, IMAGES),
    "lstm": (lambda: Recurrent(nn.LSTM), TEXTS),
    "gru": (lambda: Recurrent(nn.GRU), TEXTS),
    "decoder": (Decoder, TEXTS),
    "encoder": (lambda: nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)), [(2, 7, 8), (3, 7, 8)]),
}


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_export(name, dynamo, tmp_path):
    torch.manual_seed(0)
    make, shapes = MODELS[name]
    module, inputs = make().eval(), [torch.randn(shape) for shape in shapes]
    axes = {axis: f"n{axis}" for axis, (a, b) in enumerate(zip(*shapes)) if a != b}
    variable = {"dynamic_shapes": [axes]} if dynamo else {"dynamic_axes": {"x": axes}}
    torch.onnx.export(module, (inputs[0],), tmp_path / "m.onnx", input_names=["x"], dynamo=dynamo, **variable)
    model = gw.compile(gw.load(tmp_path / "m.onnx"), threads=1)
    for x in inputs:
        assert_close(model(x)[0], module(x).detach(), 1e-4)
