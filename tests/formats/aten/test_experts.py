"""The operations of a mixture of experts, against PyTorch's."""

import pytest
import torch

import graphweld as gw
from graphweld.formats import aten
from tests.graphs import assert_close, normal, trace


def compiled(name, examples, *options):
    graph = trace(lambda *values: aten.call(name, [*map(aten.Tensor, values), *options]).value, *examples)
    return gw.compile(graph, threads=1)


@pytest.mark.parametrize("options", [(4, 0, 3), (7, -0.5, 1.25), (5, 0, 0)])
def test_histc(options):
    samples = [torch.from_numpy(normal(40)), torch.arange(40.0) % 6, torch.full([40], 2.0)]
    model = compiled("histc", [samples[0].numpy()], *options)
    for x in samples:
        assert model(x.numpy())[0].tolist() == torch.histc(x, *options).tolist()


def test_grouped_mm_with_idle_experts():
    x, matrices = normal(12, 8), normal(4, 8, 20)
    groups = torch.tensor([[3, 4, 9, 12], [0, 5, 5, 12], [12, 12, 12, 12]], dtype=torch.int32)
    model = compiled("_grouped_mm", [x, matrices, groups[0].numpy()])
    for ends in groups:
        expected = torch._grouped_mm(torch.from_numpy(x), torch.from_numpy(matrices), ends)
        assert_close(model(x, matrices, ends.numpy())[0], expected)
    with pytest.raises(gw.RunError):
        model(x, matrices, groups[0].numpy() + 1)
