"""The commands, on models that carry state."""

import json

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import graphweld as gw
from graphweld.cli.main import app
from tests.formats.aten.test_stateful import Lazy
from tests.runtime.test_state import total
from tests.torch.test_attributes import BATCHES, MODULES


def report(*arguments, status=0):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"])
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gw.save(total(), "m.fx")


def test_run_checks_the_new_state():
    np.savez("x.npz", x=np.float32([1, 2]))
    found = report("run", "m.fx", "--inputs", "x.npz", "--check")
    assert [(each["name"], each["first"]) for each in found["written"]] == [("total", [11, 12])]
    assert [each["written"] for each in found["check"]["results"]] == [False, True]


@pytest.mark.parametrize("other", ["b.onnx", "b.ts"])
def test_diff_starts_each_model_from_its_own_state(other):
    for start, status in ((10, 0), (20, 1)):
        gw.save(total(start), other)
        assert len(report("diff", "m.fx", other, "--random", "--steps", 3, status=status)["drift"]) == 3


def test_an_archive_agrees_with_pytorch_and_is_timed_past_the_end_of_its_cache():
    torch.export.save(torch.export.export(MODULES["cache"](), (BATCHES[0],)), "m.pt2")
    assert report("diff", "m.pt2", "--against", "torch", "--trust", "--random", "--steps", 3)["ok"]
    assert report("bench", "m.pt2", "--random", "--seconds", 0)["samples"]
    assert report("profile", "m.pt2", "--random", "--seconds", 0)["kernels"]


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_a_scripted_module_agrees_with_pytorch():
    torch.jit.script(Lazy()).save("m.pt")
    found = report("diff", "m.pt", "--against", "torch", "--trust", "--random", "--shape", "x=2", "--steps", 3)
    assert [each["name"] for each in found["results"]][1:] == ["&later/hidden.0", "&later/hidden.1", "&later/started"]
