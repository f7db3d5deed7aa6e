"""The CPU's tests of variable sizes, branches, loops, faults and written inputs, with every model on the GPU."""

import math

import pytest

import graphweld as gw
from graphweld.compiler import driver
from tests.backends.cuda.running import HAS_GPU
from tests.compiler import test_compiled_control
from tests.compiler.test_compiled_control import *  # noqa: F403
from tests.compiler.test_compiled_effects import *  # noqa: F403


@pytest.fixture(autouse=True)
def always_cuda(monkeypatch):
    if not HAS_GPU:  # the interpreter takes half a minute over the largest
        monkeypatch.setattr(test_compiled_control, "SIZES", sorted(test_compiled_control.SIZES, key=math.prod)[:-1])
    monkeypatch.setattr(gw, "compile", lambda graph, **options: driver.compile(graph, **options | {"target": "cuda"}))
