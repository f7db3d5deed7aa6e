import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import graphweld as gw
from graphweld.cli.main import app
from tests.graphs import assert_close, normal

MODEL = """
class Model(torch.nn.Module):
    def forward(self, x: "f32[4, 8]"):
        w: "f32[8, 8]" = self.w
        mm = torch.ops.aten.mm.default(x, w)
        tanh = torch.ops.aten.tanh.default(mm)
        again = torch.ops.aten.mm.default(tanh, w)
        exp = torch.ops.aten.exp.default(again)
        return (exp,)
"""
X, W = normal(4, 8), normal(8, 8) / 4
EXPECTED = np.exp(np.tanh(X @ W) @ W)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.txt").write_text(MODEL)
    Path("keep.txt").write_text("# too large for 16 bits\nexp\n")
    np.savez("w.npz", w=W)


def convert(options, status=0):
    result = CliRunner().invoke(app, ["convert", "model.txt", *options.split()])
    assert result.exit_code == status, result.output
    return result


@pytest.mark.parametrize("name", ["out.onnx", "out.ts", "out.fx", "out.relay", "out.mlmodelc"])
def test_the_suffix_names_the_dialect(name):
    for _ in range(2):
        convert(f"--weights w.npz -o {name}")
    assert_close(gw.interpret(gw.load(name), X)[0], EXPECTED)


@pytest.mark.parametrize(("dialect", "mark"), [("torchscript", "with prim::FusionGroup"), ("relay", "Primitive=1")])
@pytest.mark.parametrize("weights", ["", "--weights w.npz"])
def test_each_product_is_fused_with_what_follows_it(dialect, mark, weights):
    convert(f"--to {dialect} --fused {weights} -o out.txt")
    assert Path("out.txt").read_text().count(mark) == 2
    assert_close(gw.interpret(gw.load("out.txt", weights=None if weights else "w.npz"), X)[0], EXPECTED)


@pytest.mark.parametrize(("keep", "dtype"), [("", "f16"), ("exp,tanh", "f32"), ("@keep.txt", "f32")])
def test_fp16(keep, dtype):
    convert("--weights w.npz --fp16 -o out.fx" + f" --keep-fp32 {keep}" * bool(keep))
    graph = gw.load("out.fx")
    assert (graph.inputs["x"].dtype, graph.weights["w"].dtype) == (np.float32, np.float16)
    assert f'"{dtype}[4, 8]" = torch.ops.aten.exp' in Path("out.fx").read_text()
    assert_close(gw.interpret(graph, X)[0].astype(np.float32), EXPECTED, 1e-2)


@pytest.mark.parametrize(("dialect", "mark"), [("torchscript", "with prim::FusionGroup"), ("relay", "Primitive=1")])
@pytest.mark.parametrize("weights", ["", "--weights w.npz"])
def test_fusion_groups_in_fp16(dialect, mark, weights):
    convert(f"--to {dialect} --fused --fp16 {weights} -o out.txt")
    assert Path("out.txt").read_text().count(mark) == 2
    graph = gw.load("out.txt", weights=None if weights else {"w": W.astype(np.float16)})
    assert {node.output.dtype for node in graph.body.walk()} == {np.dtype("float16")}
    assert_close(gw.interpret(graph, X)[0].astype(np.float32), EXPECTED, 1e-2)


def test_text_goes_to_standard_output():
    text = convert("--to torchscript").stdout
    assert_close(gw.interpret(gw.loads(text, weights="w.npz"), X)[0], EXPECTED)
    assert json.loads(convert("--to torchscript --json").stdout)["text"] == text


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ("", "needs a dialect"),
        ("--to onnx", "not text"),
        ("-o out.onnx", "--random"),
        ("--to fx --fused", "no fusion groups"),
        ("--to fx --keep-fp32 exp", "Add --fp16"),
        ("--to fx -o model.txt", "would replace the model"),
    ],
)
def test_refusals(options, problem):
    assert problem in convert(options, status=2).stderr


@pytest.fixture
def wide():
    Path("model.txt").write_text(MODEL.replace("8", "96"))
    np.savez("w.npz", w=(weight := normal(96, 96) / 20))
    return lambda x: np.exp(np.tanh(x @ weight) @ weight)


@pytest.mark.parametrize("shape", [(4, 96), (12, 96), (3, 4, 96)])
def test_quantize_reports_what_it_did(wide, shape):
    np.save("samples.npy", samples := normal(*shape, dtype=np.float64))
    report = json.loads(convert("--weights w.npz --quantize int8 --samples samples.npy -o out.onnx --json").stdout)
    assert report["quantization"]["layers"] == 2 and report["quantization"]["kept"] == []
    assert 0 < report["quantization"]["error"] < 0.05
    assert f"on {samples.size // (4 * 96)} sample(s)" in report["notes"][-1]
    assert_close(gw.interpret(gw.load("out.onnx"), x := normal(4, 96) / 2)[0], wide(x), 0.05)


def test_a_tolerance_names_the_layers_that_stay_in_floats(wide):
    np.savez("samples.npz", x=normal(4, 96))
    result = convert("--weights w.npz --quantize int4 --samples samples.npz --tolerance 1e-4 -o out.onnx --json")
    assert json.loads(result.stdout)["quantization"]["kept"] == ["mm", "again"]
    assert "stay in floats: mm, again" in result.stderr


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ("--quantize int8 --samples none.npy", "no samples"),
        ("--quantize int8 --samples nan.npy", "not finite"),
        ("--quantize int8 --tolerance 0.1", "needs samples"),
        ("--quantize int8 --fp16", "exclude"),
        ("--samples nan.npy", "no effect"),
    ],
)
def test_quantize_writes_nothing_from_bad_input(options, problem):
    np.save("none.npy", np.zeros((0, 4, 8)))
    np.save("nan.npy", X * np.nan)
    assert problem in convert(f"--weights w.npz {options} -o out.onnx", status=2).stderr
    assert not Path("out.onnx").exists()
