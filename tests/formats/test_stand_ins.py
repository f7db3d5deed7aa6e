import json
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import graphweld as gw
from graphweld.cli.main import app
from graphweld.ir.graph import STAND_INS

MODEL = """
class Model(torch.nn.Module):
    def forward(self, x: "f32[4, 8]"):
        w: "f32[8, 8]" = self.w
        mm = torch.ops.aten.mm.default(x, w)
        return (mm,)
"""
W = np.eye(8, dtype=np.float32)
SUFFIXES = "gwm", "onnx", "mlpackage", "mlmodelc", "mil", "ts", "fx", "relay"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.txt").write_text(MODEL)


def made_up():
    graph = gw.loads(MODEL)
    return graph.bind(gw.stand_ins(graph))


def save(graph, path):
    gw.compile(graph).save(path) if path.endswith(".gwm") else gw.save(graph, path)


def opened(path, **options):
    with pytest.warns(gw.StandInWarning, match="random stand-ins") as caught:
        graph = gw.load(path, **options)
    assert (graph.notes.count(STAND_INS), caught[0].filename) == (1, __file__)
    return graph


def opens_quietly(path, **options):
    with warnings.catch_warnings(action="error", category=gw.StandInWarning):
        return STAND_INS not in gw.load(path, **options).notes


def command(line, *more):
    result = CliRunner().invoke(app, [*line.split(), *more])
    assert result.exit_code == 0, result.output
    return result


def test_the_mark_survives_a_trip_through_every_format():
    graph = made_up()
    for suffix in SUFFIXES:
        save(graph, f"m.{suffix}")
        graph = gw.optimize(opened(f"m.{suffix}"))
    onnx.checker.check_model("m.onnx")
    with pytest.warns(gw.StandInWarning, match=r"m\.gwm"):
        gw.load_model("m.gwm")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_real_weights_remove_the_mark(suffix):
    save(made_up(), path := f"m.{suffix}")
    assert opens_quietly(path, weights={"w": W})
    save(opened(path).bind({"w": W}), path)
    assert opens_quietly(path)


def test_a_file_of_weights_carries_the_mark_to_another_model():
    gw.save(made_up(), "m.fx")
    opened("model.txt", weights="m.fx.safetensors")


@pytest.mark.parametrize("line", ["build -o m.gwm", "convert -o m.onnx --fp16", "convert -o m.ts --fused"])
def test_the_command_marks_what_it_writes_and_warns_of_it(line):
    verb, _, file, *_ = line.split()
    command(line.replace(verb, f"{verb} model.txt --random"))
    report = json.loads(command(f"show {file} --json").stdout)
    assert STAND_INS in report["notes"] and report["warnings"] == [f"{file}: {STAND_INS}"]


def test_a_reduced_case_keeps_the_mark():
    command("reduce model.txt --random --check", "false {graph}")
    opened("reduced.onnx")


def test_a_c_header_says_so():
    np.savez("w.npz", w=W)
    for weights, is_marked in (("--random", True), ("--weights w.npz", False)):
        command(f"build model.txt {weights} --c out")
        assert ("#define MODEL_STAND_INS 1" in Path("out/model.h").read_text()) == is_marked
        assert (STAND_INS.encode() in Path("out/model.o").read_bytes()) == is_marked


def test_a_graphs_weights_carry_the_mark_to_another():
    assert STAND_INS in gw.loads(MODEL).bind(made_up().weights).notes


def test_a_checkpoint_is_marked_until_its_stand_ins_are_trained():
    step = gw.train_step(made_up(), "mse")
    step.save("untrained.safetensors")
    assert STAND_INS in step.graph().notes
    step(W[:4], W[:4])
    step.save("trained.safetensors")
    with warnings.catch_warnings(action="error", category=gw.StandInWarning):
        step.restore("trained.safetensors")
    assert STAND_INS not in step.graph().notes
    with pytest.warns(gw.StandInWarning, match="untrained"):
        step.restore("untrained.safetensors")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_graphs_weights_cannot_be_written(suffix):
    save(gw.loads(MODEL, {"w": W}), path := f"m.{suffix}")
    with pytest.raises(ValueError, match="read-only"):
        gw.load(path).weights["w"][0] = 5
