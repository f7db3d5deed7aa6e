from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import graphweld as gw
from graphweld import terminal
from graphweld.passes.mixed_precision import read_keep_list, to_half
from tests.explain.planted import graphweld, position_table, report, written
from tests.graphs import normal

X, W = normal(4, 16), normal(16, 16) / 4
LOWEST = np.finfo(np.float32).min


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("x.npz", x=X)


def between_layers(body, **weights):
    """A model in which `body` takes p to q."""
    text = f"(float[4,16] x) => (float[4,16] y) {{ m = MatMul(x, w) p = Tanh(m) {body} n = MatMul(q, w) y = Sin(n) }}"
    return written("m.onnx", text, w=W, **{name: np.float32(value) for name, value in weights.items()})


NORM = "s = Mul(p, k) square = Mul(s, s) mean = ReduceMean(square) root = Sqrt(mean) q = Div(s, root)"
CASES = {
    "mask": ("masked = Add(p, mask) q = Softmax(masked)", {"mask": [[0], [0], [LOWEST], [0]]}, "overflow", "masked"),
    "overflow": (NORM, {"k": 1000}, "overflow", "square"),
    "underflow": (NORM, {"k": 1e-4}, "underflow", "square"),
    "cancellation": ("up = Add(p, k) q = Sub(up, k)", {"k": 1000}, "cancellation", "q"),
    "after a harmless overflow": (
        "big = Mul(p, far) e = Exp(big) gate = Sigmoid(e) up = Add(gate, k) q = Sub(up, k)",
        {"far": 30, "k": 1000},
        "cancellation",
        "q",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_first_hazard_that_matters_is_named_and_the_list_mends_it(case):
    body, weights, kind, name = CASES[case]
    found = report("precision", between_layers(body, **weights), "--inputs", "x.npz", "-o", "keep.txt", status=1)
    assert (found["hazards"][0]["kind"], found["hazards"][0]["where"]["name"]) == (kind, name)
    keep = read_keep_list("keep.txt")
    assert keep == found["keep"]
    assert {"m", "p", "n", "y", "big", "e"}.isdisjoint(keep)
    graph = gw.load("m.onnx")
    (exact,), (mixed,) = gw.interpret(graph, X), gw.interpret(to_half(graph, keep), X, precision="strict")
    assert np.abs(mixed - exact).max() <= 1e-2 * np.abs(exact).max()


def test_a_wholly_masked_row_is_uniform_in_fp32_and_the_check_names_the_mask():
    text = "(float[4,16] x) => (float[4,16] y) { scores = Add(x, mask) y = Softmax(scores) }"
    written("m.onnx", text, mask=np.float32([[0], [0], [LOWEST], [0]]))
    np.testing.assert_array_equal(gw.compile(gw.load("m.onnx"))(X)[0][2], np.full(16, 1 / 16))
    printed = graphweld("precision", "m.onnx", "--inputs", "x.npz", status=1).stdout
    assert "first overflow at m.onnx (scores = Add): its operand 'mask' reaches -3.4e+38" in printed
    assert "not Apple's hardware" in printed


def test_a_mask_that_leaves_each_row_something_does_no_harm():
    between_layers("masked = Add(p, mask) q = Softmax(masked)", mask=[0] * 8 + [LOWEST] * 8)
    found = report("precision", "m.onnx", "--inputs", "x.npz")
    assert (found["hazards"], found["keep"]) == ([], [])
    assert 1e-5 < found["results"][0]["error"] < 1e-2


def test_no_list_is_written_if_none_is_enough():
    between_layers("q = Neg(p)")
    found = report("precision", "m.onnx", "--inputs", "x.npz", "--tolerance", 1e-12, "-o", "keep.txt", status=1)
    assert found["keep"] is None
    assert not Path("keep.txt").exists()


def test_a_model_that_is_already_in_fp16():
    written("m.onnx", "(float16[4] x) => (float16[4] y) { square = Mul(x, x) y = Sqrt(square) }")
    np.savez("x.npz", x=np.float16([1, 2, 3, 300]))
    found = report("precision", "m.onnx", "--inputs", "x.npz", "-o", "page.html", status=1)
    assert (found["hazards"][0]["where"]["name"], found["keep"]) == ("square", ["square", "y"])
    assert "already computes in float16" in found["warnings"][0]
    assert "square" in Path("page.html").read_text()


def test_random_numbers_are_refused():
    written("m.onnx", "(float[4] x) => (float[4] y) { r = RandomUniformLike(x) y = Add(x, r) }")
    assert "draws random numbers" in graphweld("precision", "m.onnx", "--random", status=2).stderr


def test_every_stage_of_the_search_reports_its_progress(monkeypatch):
    heard = []
    monkeypatch.setattr(terminal, "progress_bar", lambda: nullcontext(lambda *report: heard.append(report)))
    graphweld("precision", between_layers(NORM, k=1000), "--inputs", "x.npz", "--trials", 3, status=1)
    assert all(0 <= done <= total for _, done, total in heard)
    assert ("rounding each operation", 9, 9) in heard
    assert ("lengthening the list", 1, 9) in heard
    assert heard[-3:] == [("shortening the list", done, 3) for done in range(3)]


def test_a_table_of_positions_is_the_one_that_float32_gives():
    found = report("precision", position_table("m.onnx", W[:8, :8]), "--random")
    assert found["results"][0]["error"] < 2e-3


def test_conversion_does_not_round_the_arithmetic_of_indices():
    text = "(float[2] x) => (float[2] y) { s = Mul(steps, k) i = Cast<to=7>(s) t = Gather(w, i) y = Mul(x, t) }"
    written("m.onnx", text, steps=np.float32([1, 2]), k=np.float32(0.9999), w=np.float32([10, 20, 30]))
    (y,) = gw.interpret(to_half(gw.load("m.onnx")), np.ones(2, np.float32), precision="strict")
    np.testing.assert_array_equal(y, [10, 20])
