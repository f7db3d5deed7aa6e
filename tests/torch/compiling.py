"""Comparing compiled PyTorch with eager PyTorch."""

import contextlib
import copy
import io
import warnings

import torch
from torch.utils._pytree import tree_leaves

import graphweld as gw


@contextlib.contextmanager
def nothing_in_eager():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "graphweld leaves")
        yield


def compiled(function, **options):
    return torch.compile(function, backend="graphweld", fullgraph=True, **options)


def archived(module, inputs, dynamic_shapes=None):
    """As `gw.torch.export`, but through a .pt2 archive."""
    torch.export.save(torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes), file := io.BytesIO())
    return gw.loads(file.getvalue())


def assert_close(actual, expected, tolerance=1e-4):
    """Within `tolerance` of each result's largest value."""
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        ours, theirs = torch.as_tensor(ours), torch.as_tensor(theirs)
        scale = theirs.detach().mul(1.0).abs().double().nan_to_num(0, 0, 0).max().item() if theirs.numel() else 0
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * scale, equal_nan=True)


def check_inference(function, *inputs, tolerance=1e-4, **options):
    with torch.no_grad(), nothing_in_eager():
        assert_close(compiled(function, **options)(*inputs), function(*inputs), tolerance)


def check_training(module, *inputs, **options):
    """The outputs, the gradients and the updated buffers."""

    def step(module, run):
        given = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in inputs]
        outputs = tree_leaves(run(*given))
        sum((x * torch.linspace(-1, 2, x.numel()).view(x.shape).sin()).sum() for x in outputs).backward()
        slopes = [x.grad.flatten() for x in (*given, *module.parameters()) if x.grad is not None]
        return outputs, torch.cat(slopes), list(module.buffers())

    module.zero_grad()
    twin = copy.deepcopy(module)
    with nothing_in_eager():
        assert_close(step(twin, compiled(twin, **options)), step(module, module))


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)
