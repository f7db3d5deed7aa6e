"""`sizes=` fixes a named dimension everywhere."""

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import graphweld as gw
from graphweld import ops
from graphweld.cli.main import app
from graphweld.ir import TensorType, symbol
from tests.graphs import assert_close, normal, trace

GRAPH = trace(ops.mul, TensorType((symbol("batch"), symbol("n"))), TensorType((symbol("batch"), 1)))


@pytest.mark.parametrize("suffix", ["onnx", "gwm"])
def test_every_input_and_output_gets_the_size(suffix, tmp_path):
    path = tmp_path / f"m.{suffix}"
    gw.compile(GRAPH).save(path) if suffix == "gwm" else gw.save(GRAPH, path)
    graph = gw.load(path, sizes={"batch": 3})
    shapes = [type.shape for type in (*graph.inputs.values(), *graph.outputs.values())]
    assert shapes == [(3, symbol("n")), (3, 1), (3, symbol("n"))]
    assert_close(gw.compile(graph)(normal(3, 5), normal(3, 1))[0], normal(3, 5) * normal(3, 1))
    shown = CliRunner().invoke(app, ["show", str(path), "--size", "batch=3", "--size", "n=7", "--stage", "read"])
    assert "float32[3, 7]" in shown.stdout and "batch" not in shown.stdout


def test_an_exported_program_keeps_its_range(tmp_path):
    dimension = torch.export.Dim("batch", min=2, max=8)
    program = torch.export.export(torch.nn.Flatten(0), (torch.ones(4, 3),), dynamic_shapes=({0: dimension},))
    torch.export.save(program, path := tmp_path / "m.pt2")
    (name,) = (str(type.shape[0]) for type in gw.load(path).inputs.values())
    assert gw.compile(gw.load(path, sizes={name: 5}))(np.ones((5, 3), np.float32))[0].shape == (15,)
    with pytest.raises(gw.InputError, match=f"does not allow the size {name}=9"):
        gw.load(path, sizes={name: 9})


@pytest.mark.parametrize(
    ("sizes", "problem"),
    [({"bach": 1}, r"no variable size \['bach'\]\n.*'batch', 'n'"), ({"n": -1}, "not a size"), ({"n": 1.5}, "not a")],
)
def test_a_mistake_is_named(sizes, problem, tmp_path):
    gw.save(GRAPH, tmp_path / "m.onnx")
    with pytest.raises(gw.InputError, match=problem):
        gw.loads((tmp_path / "m.onnx").read_bytes(), sizes=sizes)
