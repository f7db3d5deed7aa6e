import re
from pathlib import Path

import numpy as np
import pytest

from tests.explain.planted import graphweld, plant, written
from tests.graphs import normal

PAGE = (Path(__file__).parents[2] / "docs" / "debugging.md").read_text()
CELL = "(float[8] x, float[8] h_in) => (float[8] h_out) { kept = Mul(h_in, w) h_out = Add(kept, x) }"


@pytest.mark.parametrize("example", re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL), ids=lambda text: text[12:50])
def test_the_examples_print_what_the_page_shows(example, tmp_path, monkeypatch):
    if "onnxruntime" in example:
        pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    written("model.onnx", "(float[2,8] x) => (float[2,8] y) { hidden = MatMul(x, w) y = Tanh(hidden) }", w=normal(8, 8))
    plant("model.onnx", "converted.onnx", "MatMul", 0, 1, np.transpose)
    written("cell.onnx", CELL, w=np.float32(1)), written("leaky.onnx", CELL, w=np.float32(0.99998))
    masked = "(float[2,8] x) => (float[2,8] y) { scores = Add(x, mask) y = Softmax(scores) }"
    written("attention.onnx", masked, mask=np.float32([[0], [np.finfo(np.float32).min]]))
    for command, *lines in map(str.splitlines, example.split("$ graphweld ")[1:]):
        status = any("fault" in line or "overflow" in line for line in lines)
        assert set(lines) <= set(graphweld(*command.split(), status=status).stdout.splitlines())
