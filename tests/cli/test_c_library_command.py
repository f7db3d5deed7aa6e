"""`graphweld build --c`, and the example in its page."""

import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from graphweld.cli.main import app
from tests.c_programs import foreign, native, valgrind

ROOT = Path(__file__).resolve().parents[2]
DUMP = """graph(%x : Float(2), %h : Float(2)):
  %y : Float(2) = aten::mul(%x, %h)
  %next : Float(2) = aten::tanh(%x)
  return (%y, %next)
"""


def build(*arguments):
    return CliRunner().invoke(app, ["build", *map(str, arguments)])


@pytest.fixture
def dump(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("My cell.txt").write_text(DUMP)
    return "My cell.txt"


def test_the_report(dump):
    result = build(dump, "--c", "new/folder", "--state", "%h=%next", "--target", "aarch64", "--json")
    library = json.loads(result.stdout)["library"]
    assert (library["name"], library["target"], library["threads"]) == ("my_cell", "aarch64", 1)
    assert sorted(library["files"]) == sorted(map(str, Path("new/folder").iterdir()))
    assert "float in_h[2];" in Path("new/folder/my_cell.h").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--c out -o m.gwm", "either -o"),
        ("-o m.gwm --state h=next", "only a C library takes --state"),
        ("--c out --state h", "not an input and an output"),
        ("--c out --state h=nxt", "no output 'nxt'"),
        ("--c out --state h=next --state h=y", "two outputs"),
        ("--c out --target arm", "no target 'arm'"),
        ("--c out --name 3d", "cannot name"),
        ("--c 'My cell.txt'", "not a folder"),
        ("--c 'My cell.txt/out'", "cannot write"),
    ],
)
def test_bad_options_are_refused(dump, options, message):
    result = build(dump, *shlex.split(options))
    assert result.exit_code == 2 and message in result.stderr
    assert os.listdir() == [dump]


def record(path, samples, rate=16000):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(samples.tobytes())


@pytest.fixture
def speech(tmp_path):
    """The page's files in a folder, and what ONNX Runtime makes of each frame of the recording."""
    onnxruntime = pytest.importorskip("onnxruntime")
    package = Path((importlib.util.find_spec("silero_vad") or pytest.skip("silero-vad is not installed")).origin).parent
    (tmp_path / "silero").symlink_to(package.parent)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    time = np.arange(50_000) / 16000
    pitch = 2 * np.pi * np.cumsum(140 + 40 * np.sin(5 * time)) / 16000
    samples = (sum(np.sin(k * pitch) / k for k in range(1, 20)) * 3000 * (np.sin(9 * time) > 0)).astype("<i2")
    record(tmp_path / "speech.wav", samples)
    peer = onnxruntime.InferenceSession(package / "data" / "silero_vad.onnx")
    audio, state, expected = np.pad(samples / np.float32(32768), (64, 512)), np.zeros((2, 1, 128), np.float32), []
    for start in range(0, len(samples), 512):
        inputs = {"input": audio[None, start : start + 576], "state": state, "sr": np.array(16000)}
        probability, state = peer.run(None, inputs)
        expected.append([start / 16000, probability.item()])
    assert np.ptp(expected, 0)[1] > 0.1
    return expected


def commands():
    """Those of the page, after the one that fetches the model."""
    return re.search(r"```sh\npip .*?\n(.*?)```", (ROOT / "docs" / "c.md").read_text(), re.S)[1]


def test_the_pages_example(speech, tmp_path):
    native()
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    summary, *rows = subprocess.check_output(["sh", "-ec", commands()], cwd=tmp_path, env=environment).splitlines()
    np.testing.assert_allclose(np.loadtxt(rows), speech, atol=2e-4)
    weights = int(re.search(rb"([\d,]+) bytes of weights", summary)[1].replace(b",", b""))
    smallest_export = tmp_path / "silero/silero_vad/data/silero_vad_16k_op15.onnx"
    assert (tmp_path / "build/vad").stat().st_size < min(weights, smallest_export.stat().st_size) + 100_000

    record(tmp_path / "phone.wav", np.zeros(99, "<i2"), rate=8000)
    for file, message in (("phone.wav", b"16 kHz"), ("build/vad.h", b"not a WAV")):
        result = subprocess.run(["build/vad", file], cwd=tmp_path, capture_output=True)
        assert result.returncode == 2 and message in result.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("find", [valgrind, foreign])
def test_the_example_elsewhere(find, speech, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = shlex.split(commands().replace("\\\n", "").splitlines()[0])[2:]
    assert build(*arguments, "--target", find().target).exit_code == 0
    find().link(tmp_path, "-Ibuild", "examples/vad.c", "build/vad.o")
    np.testing.assert_allclose(np.loadtxt(find().run(tmp_path, "speech.wav").splitlines()), speech, atol=2e-4)
