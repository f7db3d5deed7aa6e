import pytest

import graphweld as gw
from graphweld.cli.options import parse_attributes, parse_shapes


@pytest.mark.parametrize(
    ("option", "sizes", "dtype"),
    [
        ("x=1x3x224", ("1", "3", "224"), None),
        ("%x=batchx10", ("batch", "10"), None),
        ("x=2xmax_len:int64", ("2", "max_len"), "int64"),
        ("x=(batch, extent)", ("batch", "extent"), None),
        ("x=(3,)", ("3",), None),
        ("x=:bool", (), "bool"),
    ],
)
def test_shapes(option, sizes, dtype):
    assert parse_shapes([option]) == {"x": (sizes, dtype)}


@pytest.mark.parametrize("option", ["x", "=3", "x=3x", "x=-1x2", "x=2.5", "x=2,,3"])
def test_bad_shapes(option):
    with pytest.raises(gw.InputError, match="--shape"):
        parse_shapes([option])


def test_attributes():
    options = ["7.limit=0.5", "7.axes=[2, 3]", "8.force=True", "8.layout=NCHW"]
    assert parse_attributes(options) == {"7": {"limit": 0.5, "axes": [2, 3]}, "8": {"force": True, "layout": "NCHW"}}
    with pytest.raises(gw.InputError, match=r"ID\.NAME=VALUE"):
        parse_attributes(["limit=0.5"])
