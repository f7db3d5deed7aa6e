"""The CPU's tests of variable sizes, branches, loops, faults and written inputs, with every model on the GPU."""

import pytest

import graphweld as gw
from graphweld.compiler import driver
from tests.compiler.test_compiled_control import *  # noqa: F403
from tests.compiler.test_compiled_effects import *  # noqa: F403


@pytest.fixture(autouse=True)
def always_cuda(monkeypatch):
    monkeypatch.setattr(gw, "compile", lambda graph, **options: driver.compile(graph, **options | {"target": "cuda"}))
