"""The page, in real headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import graphweld as gw
from graphweld import ops
from graphweld.backends.interface import Peak, find_backend
from graphweld.compiler.pipeline import to_program
from graphweld.errors import Origin
from graphweld.explain.page import write_page, write_profile_page
from graphweld.explain.page.layout import Repeat, find_repeats
from graphweld.explain.profiling import time_kernels
from graphweld.ir import current
from tests.graphs import normal, trace

HOSTILE = "</script><img src=x onerror=\"document.title='broken'\"><!--"
DUMP = """fn (%x: Tensor[(64, 64), float32], %w: Tensor[(64, 64), float32]) {
  %0 = nn.dense(%x, %w, units=64);
  %1 = tanh(%0); // </script><b id="injected">
  %2 = nn.softmax(%1);
  %2
}"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Opens a file, and afterwards insists that it fetched nothing else and logged no error."""
    tab, complaints = browser.new_page(), []
    tab.on("pageerror", lambda error: complaints.append(str(error)))
    tab.on("console", lambda message: complaints.append(message.text))

    def go(path):
        tab.on("request", lambda request: request.url == path.as_uri() or complaints.append(request.url))
        tab.goto(path.as_uri())
        return tab

    yield go
    tab.close()
    assert not complaints


def layers(count, name=lambda at: f"layer{at}"):
    def network(x, w):
        for at in range(count):
            with current().at(Origin(name=name(at), operation="dense")):
                x = ops.tanh(x @ w)
        return x

    return trace(network, normal(2, 8), normal(8, 8))


def test_repeats():
    assert find_repeats("xabcabcabcyy") == [Repeat(0, 1, 1), Repeat(1, 3, 3), Repeat(10, 1, 2)]


def test_a_profile_shows_source_lines_loops_and_a_roofline(visit, tmp_path):
    (tmp_path / "model.txt").write_text(DUMP)
    program = to_program(gw.load(tmp_path / "model.txt"), "default", find_backend(None))
    profile = time_kernels(program, find_backend(None), {"x": normal(64, 64), "w": normal(64, 64)}, 1, 0)
    write_profile_page(tmp_path / "page.html", program, "a model", profile, Peak(400, 180, 40, 900, 400))
    tab = visit(tmp_path / "page.html")
    tab.locator(".box", has_text="1 = tanh").click()
    assert "line 3" in tab.inner_text("#source")
    assert '%1 = tanh(%0); // </script><b id="injected">' in tab.inner_text("#source")
    assert tab.locator("#injected").count() == 0
    assert "fma(" in tab.inner_text("#loops")
    assert tab.locator("#roofline circle").count() == sum(kernel.flops > 0 for kernel in profile.kernels) > 1


def test_errors_colour_the_boxes_and_names_stay_text(visit, tmp_path):
    graph = layers(3, lambda at: f"{HOSTILE}{at}")
    errors = {
        Origin(name=f"{HOSTILE}{at}", operation="dense"): error for at, error in enumerate([0, 0.5, float("inf")])
    }
    write_page(tmp_path / "page.html", graph, HOSTILE, errors)
    tab = visit(tmp_path / "page.html")
    assert tab.title() == tab.inner_text("#title") == HOSTILE
    assert f"{HOSTILE}1 = dense" in tab.inner_text("#source"), "it opens on the first kernel that is far off"
    assert "error 5.0e-1" in tab.inner_text("#source")
    tab.locator(".box", has_text="worst of 3").click()
    assert f"{HOSTILE}2 = dense" in tab.inner_text("#source"), (
        "a collapsed box opens on the member that gave its figure"
    )
    tab.uncheck("#collapse")
    colours = tab.eval_on_selector_all(".box", "boxes => boxes.map(box => box.style.backgroundColor)")
    assert colours[0] == "rgb(255, 255, 255)" != colours[1] == colours[2]
    assert tab.locator("img").count() == 0


def test_five_thousand_nodes_collapse_and_can_be_searched(visit, tmp_path):
    write_page(tmp_path / "page.html", layers(2500), "deep", {})
    tab = visit(tmp_path / "page.html")
    assert (tab.locator(".box").count(), tab.inner_text(".block")) == (1, "×2500")
    tab.fill("#search", "layer1234")
    assert "layer1234 = dense" in tab.inner_text(".box.chosen")
    tab.get_by_role("button", name="#1235").click()
    assert "layer1235 = dense" in tab.inner_text("#source")
    tab.uncheck("#collapse")
    tab.fill("#search", "LAYER222")
    assert tab.inner_text("#matches") == "1 of 11"
    tab.press("#search", "Enter")
    assert "layer2220 = dense" in tab.inner_text(".box.chosen")
    tab.press("#search", "Shift+Enter")
    assert tab.inner_text("#matches") == "1 of 11"
    expect(tab.locator(".box.chosen")).to_be_in_viewport()  # it waits for the boxes to be drawn again
    assert tab.locator(".box").count() < 50
