"""`graphweld build --c`, and the example in its page."""

import json
import os
import shlex
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from graphweld.cli.main import app
from tests.c_programs import foreign, valgrind
from tests.docs import stand_ins
from tests.docs.manual import SECTIONS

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
        ("--c 'My cell.txt/out'", "cannot make the folder"),
    ],
)
def test_bad_options_are_refused(dump, options, message):
    result = build(dump, *shlex.split(options))
    assert result.exit_code == 2 and message in result.stderr
    assert os.listdir() == [dump]


@pytest.mark.exhaustive
@pytest.mark.parametrize("find", [valgrind, foreign])
def test_the_example_elsewhere(find, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stand_ins.common()
    speech = stand_ins.speech()
    _, (command, _), *_ = SECTIONS["c.md: Silero VAD on a WAV file"][0].commands()
    assert build(*shlex.split(command)[2:], "--target", find().target).exit_code == 0
    find().link(tmp_path, "-Ibuild", "examples/vad.c", "build/vad.o")
    np.testing.assert_allclose(np.loadtxt(find().run(tmp_path, "speech.wav").splitlines()), speech, atol=2e-4)
