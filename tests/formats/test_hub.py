import shutil
import sys

import huggingface_hub
import numpy as np
import onnx
import pytest

import graphweld as gw
from tests.formats.onnx.peer import model_of
from tests.graphs import normal


@pytest.fixture
def requests(tmp_path, monkeypatch):
    """Stands a folder in for the hub, and lists what is asked of it."""
    asked = []
    for folder in ("remote", "cache"):
        (tmp_path / folder / "onnx").mkdir(parents=True)
    model = model_of("g (float[1, 40] x) => (float[1, 50] y) { y = MatMul(x, w) }", w=normal(40, 50))
    onnx.save(model, tmp_path / "remote/onnx/m.onnx", save_as_external_data=True, location="m.data")

    def download(repository, path, revision):
        asked.append((repository, path, revision))
        return shutil.copy(tmp_path / "remote" / path, tmp_path / "cache" / path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return asked


def test_a_model_comes_with_its_external_data(requests):
    np.testing.assert_array_equal(gw.load("hf://owner/name@v1/onnx/m.onnx").weights["w"], normal(40, 50))
    assert requests == [("owner/name", "onnx/m.onnx", "v1"), ("owner/name", "onnx/m.data", "v1")]


@pytest.mark.parametrize(
    ("address", "problem"),
    [
        ("hf://owner/name", "names no file"),
        ("hf://o/n/../m.onnx", "names no file"),
        ("hf://o/n/x.onnx", "cannot download"),
    ],
)
def test_bad_addresses(requests, address, problem):
    with pytest.raises(gw.InputError, match=problem):
        gw.load(address)


def test_the_extra_is_named_when_it_is_absent(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(gw.InputError, match=r"graphweld\[hub\]"):
        gw.load("hf://owner/name/m.onnx")
