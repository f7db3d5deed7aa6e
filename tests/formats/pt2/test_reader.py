import io
import json
import pickle
import random
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import graphweld as gw
from tests.torch.compiling import Function, assert_close


class Varied(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("shift", torch.ones(4, dtype=torch.bfloat16), persistent=False)
        self.strided = torch.arange(9.0)[1::2]

    def forward(self, x, longer, power):
        with torch.no_grad():
            y = self.linear(x) + self.shift + self.strided
        y = torch.cond(y.sum() > 0, lambda y: y + 1, lambda y: y.clamp(max=torch.inf), (y,))
        picked = x[:, torch.tensor([2, 0])].half()
        return y.reshape(x.shape[0] * 2, 2).max(1)[0] ** power, picked, (x > 0).nonzero(), longer.chunk(2, 1)


def saved(exported):
    file = io.BytesIO()
    torch.export.save(exported, file)
    return file.getvalue()


@pytest.fixture(scope="module")
def varied():
    torch.manual_seed(0)
    module, n = Varied(), torch.export.Dim("n", max=50)
    inputs, sizes = (torch.ones(3, 4), torch.ones(7, 2), 2), ({0: n}, {0: 2 * n + 1}, None)
    return module, saved(torch.export.export(module, inputs, dynamic_shapes=sizes))


def edited(data, suffix, change):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, change(source.read(name)) if name.endswith(suffix) else source.read(name))
    return file.getvalue()


def test_a_file_runs_at_any_size_with_its_weights_in_place(varied, tmp_path, monkeypatch):
    module, data = varied
    (tmp_path / "model.pt2").write_bytes(data)
    for loader in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, loader)
    graph = gw.load(tmp_path / "model.pt2")
    monkeypatch.undo()
    assert not any(array.flags.owndata or array.flags.writeable for array in graph.weights.values())
    model = gw.compile(graph)
    for x, longer in ((torch.randn(1, 4), torch.randn(3, 2)), (torch.randn(5, 4) * 9, torch.randn(11, 2))):
        assert_close(model(x, longer), module(x, longer, 2))
    with pytest.raises(gw.Error):
        model(torch.ones(51, 4), torch.ones(103, 2))


def test_one_given_shape_settles_the_others(varied):
    assert gw.loads(varied[1], shapes={"x": (5, 4)}).inputs["longer"].shape == (11, 2)
    assert str(gw.loads(varied[1], shapes={"x": ("rows", 4)}).inputs["longer"].shape[0]) == "2*rows + 1"
    for shapes in ({"x": (60, 4)}, {"longer": (4, 2)}):
        with pytest.raises(gw.Error, match=r"exported for|does not fit"):
            gw.loads(varied[1], shapes=shapes)


def test_a_functional_program_still_writes_its_input():
    exported = torch.export.export(Function(lambda x: x.add_(1) * 2), (torch.ones(2),)).run_decompositions()
    x = np.float32([1, 2])
    assert (gw.interpret(gw.loads(saved(exported)), x)[0].tolist(), x.tolist()) == ([4, 6], [2, 3])


def test_a_buffer_that_is_given_a_shape_is_state():
    data = saved(torch.export.export(nn.BatchNorm1d(1, momentum=0.5), (torch.ones(2, 1),)))
    mean = np.float32([4])
    gw.interpret(gw.loads(data, shapes={"running_mean": (1,)}), {"input": np.float32([[1], [3]]), "running_mean": mean})
    assert mean.tolist() == [3]


@pytest.mark.parametrize("from_file", [False, True])
def test_a_size_that_would_have_taken_another_branch_is_refused(from_file):
    module = Function(lambda x: x + 1 if x.shape[0] % 3 == 1 else x - 1)
    inputs, sizes = (torch.zeros(4),), [({0: torch.export.Dim.AUTO},)]
    if from_file:
        graph = gw.loads(saved(torch.export.export(module, inputs, dynamic_shapes=sizes)))
    else:
        graph = gw.torch.export(module, inputs, sizes)
    model = gw.compile(graph)
    assert model(torch.zeros(7))[0].tolist() == [1] * 7
    with pytest.raises(gw.Error, match="exported only for"):
        model(torch.zeros(5))


def test_the_long_tail_is_decomposed_or_named():
    module, x = Function(lambda x: nn.functional.softshrink(torch.vstack([x, x]))), torch.randn(2, 2)
    data = saved(torch.export.export(module, (torch.ones(3, 2),), dynamic_shapes=[({0: torch.export.Dim("n")},)]))
    assert_close(gw.interpret(gw.loads(data), x), module(x))


def test_a_refusal_lists_every_unknown_operation():
    data = saved(torch.export.export(Function(lambda x: x.sin().cos().tan()), (torch.ones(2),)))
    data = edited(data, "model.json", lambda text: text.replace(b".sin.", b".first.").replace(b"aten.tan.", b"own.b."))
    with pytest.raises(gw.UnsupportedError, match=r"first.default \(node sin\), own.b.default \(node tan\)\nExport"):
        gw.loads(data)


def test_a_complex_buffer():
    module, x = Function(lambda x: (x * module.turns).imag), torch.randn(2, 3)
    module.register_buffer("turns", torch.randn(3, 2, dtype=torch.complex64).t())
    assert_close(gw.interpret(gw.loads(saved(torch.export.export(module, (x,)))), x), module(x))


def test_a_product_over_one_axis():
    module, x = Function(lambda x: (x.prod(1), x.prod(0, True))), torch.randn(2, 3)
    assert_close(gw.interpret(gw.loads(saved(torch.export.export(module, (x,)))), x), module(x))


@pytest.mark.parametrize(
    ("suffix", "old", "new", "message"),
    [
        ("weights_config.json", b'"use_pickle": false', b'"use_pickle": true', "pickle"),
        ("weights_config.json", b'"weight_0"', b'"../../elsewhere"', "no member"),
        ("weights_config.json", b'offset": {"as_int": 0', b'offset": {"as_int": 1', "reaches outside"),
        ("weights_config.json", b'offset": {"as_int": 0', b'offset": {"as_int": -1', "reaches outside"),
        ("model.json", b"Symbol(", b"print(", "is not a size"),
        ("model.json", b'"major": 8', b'"major": 9', "version 9"),
        ("model.json", b'"nodes"', b'"knots"', "malformed"),
        ("model.json", b"{", b"", "not JSON"),
    ],
)
def test_an_edited_archive_is_refused(varied, suffix, old, new, message):
    with pytest.raises(gw.Error, match=message):
        gw.loads(edited(varied[1], suffix, lambda content: content.replace(old, new)))


def test_a_damaged_archive_is_refused(varied):
    module, data = varied
    at = data.index(module.linear.weight.detach().numpy().tobytes())
    with pytest.raises(gw.ReadError, match="checksum"):
        gw.loads(data[:at] + b"oops" + data[at + 4 :])
    for end in range(100, len(data), len(data) // 20):
        with pytest.raises(gw.ReadError):
            gw.loads(data[:end])


def test_any_wrong_field_gives_an_error_of_ours_or_a_graph(varied):
    def spoil(content):
        document = json.loads(content)
        holder, key = None, None
        item = document["graph_module"][choices.choice(["graph", "signature"])]
        while item and isinstance(item, dict | list) and (holder is None or choices.random() < 0.85):
            holder, key = item, choices.choice(list(item) if isinstance(item, dict) else range(len(item)))
            item = holder[key]
        holder[key] = choices.choice([None, -1, 2**70, "x", [], {}, 0.5])
        return json.dumps(document)

    choices, refused = random.Random(0), 0
    for _ in range(60):
        try:
            gw.loads(edited(varied[1], "model.json", spoil))
        except gw.Error:
            refused += 1
    assert refused > 10
