import pytest

import graphweld as gw

HEADER = 'def forward(self, x: "f32[4]"):\n'


@pytest.mark.parametrize(
    ("body", "variable", "line"),
    [
        ("y = torch.zeros(99999999999, 9999)\nreturn y", "TENSOR_BYTES", 2),
        ("y = x.new_zeros(3000000)\nz = y.unbind(0)\nreturn z", "NODES", 3),
        ("y = x.new_zeros(3000000)\nz = y.split(1)\nreturn z", "NODES", 3),
        ("y = [1] * 9999999999\nreturn x", "NODES", 2),
        ("\n" * 2_000_001, "NODES", None),
    ],
    ids=["tensor", "unbind", "split", "list", "lines"],
)
def test_too_much_is_refused_with_the_way_out(body, variable, line):
    with pytest.raises(gw.InputError, match=f"GRAPHWELD_MAX_{variable}") as caught:
        gw.loads(HEADER + body)
    assert caught.value.where.line == line


@pytest.mark.parametrize("variable", ["TEXT_BYTES", "NODES", "TENSOR_BYTES"])
def test_each_limit_moves(variable, monkeypatch):
    text = f"{HEADER}y = x + 1\nreturn y"
    for setting, message in (("1", "more than the limit of 1"), ("many", "whole number")):
        monkeypatch.setenv(f"GRAPHWELD_MAX_{variable}", setting)
        with pytest.raises(gw.Error, match=message):
            gw.loads(text)
    monkeypatch.setenv(f"GRAPHWELD_MAX_{variable}", "100")
    assert gw.loads(text).outputs["y"].shape == (4,)
