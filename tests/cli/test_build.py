import json
from pathlib import Path

import numpy as np

import graphweld as gw
from tests.cli.test_commands import X, folder, graphweld  # noqa: F401
from tests.compiler.test_saving import rewrite

EXPECTED = [[1, 3, 7], [4, 9, 16]]


def test_build_writes_a_model():
    report = json.loads(graphweld("build model.txt --weights w.npz -o m.gwm --json").stdout)
    assert report["built"]["bytes"] == Path("m.gwm").stat().st_size
    assert gw.load_model("m.gwm")(X)[0].tolist() == EXPECTED


def test_build_serves_any_target():
    assert "code for aarch64" in graphweld("build model.txt --weights w.npz -o m.gwm --target aarch64").stdout
    assert gw.load_model("m.gwm")(X)[0].tolist() == EXPECTED


def test_other_commands_never_run_the_code_in_a_file():
    graphweld("build model.txt --weights w.npz -o m.gwm")
    rewrite(Path("m.gwm"), code=b"not code")
    graphweld("run m.gwm --inputs x.npz --check -o out.npz")
    assert np.load("out.npz")["output_0"].tolist() == EXPECTED
    assert "mul" in graphweld("show m.gwm").stdout
    graphweld("build m.gwm -o fresh.gwm")
    assert gw.load_model("fresh.gwm")(X)[0].tolist() == EXPECTED


def test_a_build_that_fails_leaves_the_previous_file():
    graphweld("build model.txt --random -o m.gwm")
    before = Path("m.gwm").read_bytes()
    assert "const_0" in graphweld("build model.txt -o m.gwm", status=2).stderr
    graphweld("build cut.txt -o m.gwm", status=2)
    assert Path("m.gwm").read_bytes() == before


def test_build_needs_a_destination():
    assert "-o FILE.gwm" in graphweld("build model.txt --random", status=2).stderr
