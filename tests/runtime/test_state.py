"""Models that own state, from compiling to saving, streams and training."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphweld as gw

TOTAL = """
graph(%total : Float(2), %x : Float(2)):
  %one : int = prim::Constant[value=1]()
  %new : Float(2) = aten::add_(%total, %x, %one)
  %y : Float(2) = aten::mul(%new, %x)
  return (%y)
"""
COUNTS = """
graph(%counts : Float(3), %calls : Long(), %at : Long(1)):
  %zero : int = prim::Constant[value=0]()
  %one : int = prim::Constant[value=1]()
  %a : Long() = aten::add_(%calls, %one, %one)
  %b : Float(3) = aten::add_(%counts, %one, %one)
  %y : Float(1) = aten::index_select(%b, %zero, %at)
  return (%y)
"""
ONES = np.ones(2, np.float32)


def total(start=10):
    return gw.loads(TOTAL).bind({"total": start * ONES})


def firsts(call, count=3):
    return [call(ONES)[0][0] for _ in range(count)]


def test_a_written_input_that_is_bound_becomes_state():
    graph = total()
    model = gw.compile(graph)
    assert list(graph.inputs) == list(model.inputs) == ["x"]
    assert firsts(model) == [11, 12, 13]
    assert model({"x": [1, 1]})[0][0] == 14
    assert graph.weights["total"].tolist() == [10, 10]
    assert firsts(gw.compile(gw.optimize(graph))) == [11, 12, 13]


def test_reset_returns_to_the_start_or_to_a_snapshot():
    model = gw.compile(total())
    model(ONES)
    snapshot = model.state
    model(ONES)
    model.reset(snapshot)
    assert firsts(model, 1) == [12]
    model.reset()
    assert firsts(model, 1) == [11]
    for wrong in ({"sum": ONES}, {"total": np.ones(3, np.float32)}, 5):
        with pytest.raises(gw.InputError):
            model.reset(wrong)
    assert firsts(model, 1) == [12]


def test_a_failed_call_leaves_the_state_as_it_was():
    model = gw.compile(gw.loads(COUNTS, weights={"counts": np.zeros(3), "calls": 0}))
    model([0])
    with pytest.raises(gw.RunError):
        model([7])
    with pytest.raises(gw.InputError, match="takes 1 inputs"):
        model([0], [0])
    assert (model.state["calls"], model([2])[0]) == (1, 2)


def test_calls_from_several_threads_take_turns():
    size = 50_000
    model = gw.compile(gw.loads(TOTAL.replace("(2)", f"({size})")).bind({"total": np.zeros(size)}), threads=1)
    with ThreadPoolExecutor(4) as pool:
        results = [y for (y,) in pool.map(model, [np.ones(size, np.float32)] * 100)]
    assert sorted((y.min(), y.max()) for y in results) == [(n, n) for n in range(1, 101)]


def test_the_cache_tells_initial_values_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHWELD_CACHE", str(tmp_path / "cache"))
    (path := tmp_path / "total.txt").write_text(TOTAL)
    for start in (1, 2, 1):
        np.savez(tmp_path / "start.npz", total=start * ONES)
        assert firsts(gw.compile(gw.load(path, tmp_path / "start.npz")), 2) == [start + 1, start + 2]


@pytest.mark.parametrize("how", ["copy", "deepcopy", "pickle", "file", "recompiled"])
def test_a_copy_goes_on_by_itself(how, tmp_path):
    model = gw.compile(total())
    model(ONES)
    model.save(path := tmp_path / "m.gwm")
    twin = {
        "copy": lambda: copy.copy(model),
        "deepcopy": lambda: copy.deepcopy(model),
        "pickle": lambda: pickle.loads(pickle.dumps(model)),
        "file": lambda: gw.load_model(path),
        "recompiled": lambda: gw.load_model(path, recompile=True),
    }[how]()
    assert firsts(twin) == firsts(model) == [12, 13, 14]
    twin.reset()
    assert firsts(twin, 1) == [11]
    assert firsts(gw.compile(gw.load(path)), 1) == [12]


def test_the_interpreter_carries_state_in_a_dict():
    graph, state = total(), {}
    assert firsts(lambda x: gw.interpret(graph, x, state=state)) == [11, 12, 13]
    assert firsts(lambda x: gw.interpret(graph, x), 1) == [11]


def test_each_stream_has_its_own_state():
    model = gw.compile(total())
    stream = model.stream({})
    assert firsts(stream.step, 2) == [11, 12]
    assert stream.scan(np.ones((2, 2), np.float32))[0][:, 0].tolist() == [13, 14]
    stream.reset()
    assert stream.scan(np.ones((2, 2), np.float32))[0][:, 0].tolist() == [11, 12]
    assert firsts(model, 1) == [11]


def test_gradients_see_the_state_of_their_call():
    model = gw.compile(gw.vjp(total()))
    assert [model(ONES, ONES)[1][0] for _ in range(2)] == [12, 13]  # total + 2 x


@pytest.mark.parametrize("suffix", ["ts", "fx"])
def test_pytorch_texts_keep_the_state(suffix, tmp_path):
    gw.save(total(), path := tmp_path / f"m.{suffix}")
    assert firsts(gw.compile(gw.load(path))) == [11, 12, 13]


@pytest.mark.parametrize("suffix", ["onnx", "relay", "mlpackage"])
def test_other_dialects_take_the_state_as_inputs_that_start_at_zero(suffix, tmp_path):
    gw.save(total(), path := tmp_path / f"m.{suffix}")
    graph = gw.load(path)
    pairs = {name: f"{name}_new" for name in ("total", "started")}
    if suffix == "mlpackage":
        call = gw.compile(graph.bind({name: np.zeros(graph.inputs[name].shape) for name in pairs}))
    else:
        call = gw.compile(graph).stream(dict(zip(pairs, list(graph.outputs)[1:]))).step
    assert firsts(call) == [11, 12, 13]
