"""The schedules of the processors that this is not, run here. LLVM splits or joins their vectors as it must."""

import dataclasses

import pytest

from graphweld.backends.cpu.targets import TARGETS, find_target
from tests.backends.cpu.kernels import test_gemm as products
from tests.native import RUNNABLE_TARGETS


@pytest.fixture(params=[name for name in TARGETS if name not in RUNNABLE_TARGETS])
def target(request, monkeypatch):
    host = find_target(None)
    machine = dataclasses.replace(TARGETS[request.param].machine, features=host.machine.features)
    disguised = dataclasses.replace(host, machine=machine)
    monkeypatch.setitem(TARGETS, request.param, disguised)
    return request.param


@pytest.mark.parametrize("name", products.CONVOLUTIONS)
def test_convolution(name, target):
    products.test_convolution(name, True, target)


@pytest.mark.parametrize("sizes", products.SIZES, ids=str)
def test_matmul(sizes, target):
    products.check_matmul(sizes, "rows", "columns", True, target)


def test_attention(target):
    products.test_attention("float32", target)
