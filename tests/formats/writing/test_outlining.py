"""Fusion groups in TorchScript, as PyTorch parses, prints and runs them."""

import re

import numpy as np
import pytest

import graphweld as gw
from graphweld.compiler.fusion_groups import with_fusion_groups
from graphweld.ir import TensorType
from graphweld.passes.mixed_precision import to_half
from tests.formats.writing.peers import parsed, run_outside
from tests.formats.writing.test_programs import PROGRAMS
from tests.graphs import assert_close, trace


def form(text):
    """PyTorch renames values, and has its own way to print a float."""
    return re.sub(r"%[\w.]+", "%", re.sub(r"(?m)(: float.* = prim::Constant).*$", r"\1", text))


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("name", ["network", "variable scan", "branch taken", "sizes"])
def test_pytorch_prints_the_same_text_and_gets_the_same_results(name, half, tmp_path):
    function, shape, x = PROGRAMS[name]
    graph = trace(function, TensorType(shape))
    fused = with_fusion_groups(to_half(graph) if half else graph, lowered=not half)
    text = gw.dumps(fused, "torchscript")
    assert "with prim::FusionGroup_0" in text
    assert form(str(parsed(text))) == form(text)
    for actual, wanted in zip(run_outside(fused, "torchscript", [x], tmp_path), gw.interpret(graph, x), strict=True):
        assert_close(actual.astype(np.float32), wanted.astype(np.float32), 1e-2 if half else 1e-4)
