"""PyTorch 2's quantised layers are computed on integers, from weights that stay int8."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import graphweld as gw
from tests.passes.checking import assert_narrow

LIBRARY, LIMITS = torch.ops.quantized_decomposed, (-128, 127, torch.int8)


class Layer(nn.Module):
    def __init__(self, shape, per_channel, is_dynamic):
        super().__init__()
        self.per_channel, self.is_dynamic = per_channel, is_dynamic
        self.register_buffer("codes", torch.randint(-127, 128, shape, dtype=torch.int8))
        self.register_buffer("scales", torch.rand(shape[0], dtype=torch.float64) / 100 + 0.01)
        self.register_buffer("zeros", torch.zeros(shape[0], dtype=torch.int64))
        self.register_buffer("bias", torch.randn(shape[0]))

    def forward(self, x):
        scale, zero = LIBRARY.choose_qparams(x, -128, 127, 1e-7, torch.int8) if self.is_dynamic else (0.03, -3)
        x = LIBRARY.dequantize_per_tensor(LIBRARY.quantize_per_tensor(x, scale, zero, *LIMITS), scale, zero, *LIMITS)
        if self.per_channel:
            weight = LIBRARY.dequantize_per_channel(self.codes, self.scales, self.zeros, 0, *LIMITS)
        else:
            weight = LIBRARY.dequantize_per_tensor(self.codes, 0.01, 0, *LIMITS)
        return F.linear(x, weight, self.bias) if weight.ndim == 2 else F.conv2d(x, weight, self.bias, padding=1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("input", "weight", "per_channel", "is_dynamic", "decomposed"),
    [
        ((2, 3, 256), (192, 256), True, False, False),
        ((2, 3, 256), (192, 256), True, False, True),
        ((3, 256), (192, 256), False, False, True),
        ((2, 3, 256), (192, 256), True, True, False),
        ((2, 3, 256), (192, 256), True, True, True),
        ((1, 32, 7, 7), (64, 32, 3, 3), True, False, False),
    ],
)
def test_a_layer(input, weight, per_channel, is_dynamic, decomposed, tmp_path):
    torch.manual_seed(0)
    layer, x = Layer(weight, per_channel, is_dynamic), torch.randn(input)
    program = torch.export.export(layer, (x,))
    torch.export.save(program.run_decompositions() if decomposed else program, tmp_path / "m.pt2")
    stored = sum(buffer.nbytes for buffer in layer.buffers())
    assert_narrow(gw.load(tmp_path / "m.pt2"), stored, "integer", [x.numpy()], [layer(x).numpy()])


@pytest.mark.parametrize(("group", "products"), [(32, "blocks"), (256, "integer")])
def test_a_scale_for_each_token_and_each_group_of_weights(group, products):
    torch.manual_seed(0)

    def layer(x, codes, scales, zeros):
        each = LIBRARY.choose_qparams_per_token_asymmetric(x, torch.int8)
        x = LIBRARY.dequantize_per_token(LIBRARY.quantize_per_token(x, *each, *LIMITS), *each, *LIMITS, torch.float32)
        return F.linear(x, LIBRARY.dequantize_per_channel_group(codes, scales, zeros, *LIMITS, group, torch.float32))

    x, scales = torch.randn(2, 9, 256) + torch.randn(9, 1) * 3, torch.rand(192, 256 // group)
    weights = torch.randint(-8, 8, (192, 256), dtype=torch.int8), scales, (scales * 4).round()
    graph = gw.loads(make_fx(layer)(x, *weights).print_readable(print_output=False))
    graph = graph.bind({name: weight.numpy() for name, weight in zip(list(graph.inputs)[1:], weights)})
    assert_narrow(graph, sum(weight.nbytes for weight in weights), products, [x.numpy()], [layer(x, *weights).numpy()])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: LIBRARY.choose_qparams_symmetric(x, -127, 127, 1e-7, torch.int8),
        lambda x: LIBRARY.choose_qparams_symmetric(x, 0, 255, 1e-7, torch.uint8),
        lambda x: LIBRARY.choose_qparams_per_token(x, torch.int8),
        lambda x: [LIBRARY.quantize_per_channel_group(x, x[:, :4].abs() / 50, x[:, 4:8].round(), *LIMITS, 16)],
    ],
)
def test_choosing_and_applying_scales(function):
    x = torch.randn(5, 64, generator=torch.Generator().manual_seed(0))
    graph = gw.loads(make_fx(function)(x).print_readable(print_output=False))
    for actual, expected in zip(gw.compile(graph)(x), function(x), strict=True):
        torch.testing.assert_close(torch.from_numpy(actual), expected)
