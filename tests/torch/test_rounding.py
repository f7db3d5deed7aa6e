"""Under torch.compile, pixels and quotients are those of eager PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.torch.compiling import assert_close, check_inference, check_training, compiled, nothing_in_eager


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear"])
def test_scales_of_variable_sizes(mode):
    def resize(x):
        return [F.interpolate(x, scale_factor=scale, mode=mode) for scale in (1.05, (0.6, 1.1), 2.02)]

    run = compiled(resize, dynamic=True)
    for size in (10, 30, 90):
        x = torch.randn(2, 3, size, size + 5)
        with nothing_in_eager():
            assert_close(run(x), resize(x))


@pytest.mark.parametrize(
    "module",
    [
        nn.Upsample(scale_factor=1.05, mode="bilinear"),
        nn.Upsample(size=(7, 23), mode="bilinear", align_corners=True),
        nn.Upsample(scale_factor=1.5, recompute_scale_factor=True),
    ],
)
def test_gradients_of_a_resize(module):
    check_training(module, torch.randn(2, 3, 10, 10).contiguous(memory_format=torch.channels_last))


def test_gradients_of_a_scaled_variable_size():
    check_training(nn.Upsample(scale_factor=1.1, mode="bilinear"), torch.randn(2, 3, 10, 12), dynamic=True)


def test_a_mask_of_bytes():
    check_inference(nn.Upsample(scale_factor=1.05), torch.arange(100, dtype=torch.uint8).view(1, 1, 10, 10))


def test_an_integer_divided_by_a_fraction():
    run = compiled(lambda x, n: (x * (n // 0.1), x * (n % 0.1), x * (len(x) // 0.1)), dynamic=True)
    for n in (3, 5):
        x = torch.ones(n)
        assert_close(run(x, n), (x * (10 * n - 1), x * 0.1, x * (10 * n - 1)))
