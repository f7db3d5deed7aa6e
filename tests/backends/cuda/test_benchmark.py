"""The GPU benchmark's models give PyTorch's answers, so that the first run on a GPU can go to timing them."""

import pytest

import graphweld as gw
from benchmarks import gpu
from benchmarks.gpu_models import TRAINING, WORKLOADS
from tests.backends.cuda.running import DEVICE, program_of

LARGE = ["rnnt_decoder", "minilm_1", "resnet50_1"]


@pytest.mark.parametrize(
    "name", ["lstm_cell", TRAINING, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in LARGE)]
)
def test_a_row_is_measured(name, monkeypatch):
    monkeypatch.setattr(gpu, "_ROUNDS", 1)
    assert gpu.measure(name, gpu.RUNNERS[:2], DEVICE)[-2] != "nanx"


@pytest.mark.parametrize(("name", "most"), [("minilm_32", 44), ("resnet50_32", 57)])
def test_a_layer_takes_few_kernels_and_all_products_are_in_float16(name, most):
    module, inputs = WORKLOADS[name]()
    program = program_of(gw.torch.export(module.eval(), inputs))
    kernels = list(map(program.describe, program.launches))
    assert len(kernels) <= most and not [kernel for kernel in kernels if " of float32" in kernel]
