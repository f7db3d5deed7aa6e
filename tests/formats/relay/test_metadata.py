import base64
import json
import struct

import numpy as np
import pytest

import graphweld as gw
from tests.formats.damage import assert_graph_or_remedy

# As TVM 0.8 serialises float32 [[1, 2, 3], [4, 5, 6]].
TENSOR = "P6G0lvBAXt0AAAAAAAAAAAEAAAAAAAAAAgAAAAIgAQACAAAAAAAAAAMAAAAAAAAAGAAAAAAAAAAAAIA/AAAAQAAAQEAAAIBAAACgQAAAwEA="
VALUES = np.float32([[1, 2, 3], [4, 5, 6]])

PROGRAM = """\
#[version = "0.0.5"]
def @main(%x: Tensor[(2, 3), float32]) {
  %0 = add(%x, meta[relay.Constant][0]);
  %1 = cumsum(%0, meta[relay.attrs.ScanopAttrs][0]);
  broadcast_to(%1, meta[relay.attrs.InitOpAttrs][0])
}
"""
NODES = [
    {"type_key": ""},
    {
        "type_key": "Map",
        "keys": ["relay.attrs.InitOpAttrs", "relay.Constant", "relay.attrs.ScanopAttrs"],
        "data": [2, 3, 4],
    },
    *({"type_key": "Array", "data": [row]} for row in (5, 6, 7)),
    {"type_key": "relay.attrs.InitOpAttrs", "attrs": {"dtype": "", "shape": "8"}},
    {"type_key": "relay.Constant", "attrs": {"_checked_type_": "0", "data": "0", "span": "0"}},
    {"type_key": "relay.attrs.ScanopAttrs", "attrs": {"axis": "9", "dtype": "", "exclusive": "0"}},
    {"type_key": "Array", "data": [9, 10, 11]},
    *({"type_key": "IntImm", "attrs": {"dtype": "int32", "value": value}} for value in "123"),
]
TABLE = json.dumps({"root": 1, "nodes": NODES, "b64ndarrays": [TENSOR]}, indent=2)
DUMP = f"{PROGRAM}\n#[metadata]\n{TABLE}\n"
ONES = np.ones((2, 3), np.float32)


def run(text, **options):
    return gw.interpret(gw.loads(text, **options), ONES)[0].tolist()


@pytest.mark.parametrize("heading", ["#[metadata]", "METADATA:", "/* meta data */"])
def test_constants_and_attributes_come_from_the_metadata(heading):
    text = DUMP.replace("#[metadata]", heading)
    assert run(text) == [(VALUES + 1).cumsum(1).tolist()]
    assert (gw.loads(text).notes, list(gw.loads(text).weights)) == ((), ["const_0"])


def test_the_user_overrides_the_metadata():
    options = {"weights": {"const_0": VALUES * 2}, "attributes": {"ScanopAttrs[0]": {"axis": 0}}}
    assert run(DUMP, **options) == [(VALUES * 2 + 1).cumsum(0).tolist()]


def test_a_later_module_keeps_its_metadata_to_itself():
    with pytest.raises(gw.InputError, match=r"ScanopAttrs\[0\]"):
        gw.loads(PROGRAM + DUMP)
    assert run(PROGRAM + DUMP, function="main#2") == run(DUMP)


@pytest.mark.parametrize("text", [DUMP[:-30], DUMP.replace(TENSOR, TENSOR[:-8]), DUMP.replace("[0]);", "[1]);", 1)])
def test_broken_metadata_is_refused(text):
    with pytest.raises(gw.ReadError, match="metadata") as caught:
        gw.loads(text)
    assert caught.value.where.line == 9


def test_damage_gives_a_graph_or_a_remedy():
    assert_graph_or_remedy(DUMP, 300)


def test_a_params_file(tmp_path):
    text = "fn (%x: Tensor[(2, 3), float32], %w: Tensor[(2, 3), float32]) { multiply(%x, %w) }"
    data = struct.pack("<4Q", 0xF7E58D4F05049CB7, 0, 1, 1) + b"w" + struct.pack("<Q", 1) + base64.b64decode(TENSOR)
    path = tmp_path / "deploy.params"
    path.write_bytes(data)
    assert run(text, weights=path) == VALUES.tolist()
    for end in range(8, len(data)):
        path.write_bytes(data[:end])
        with pytest.raises(gw.InputError, match="cut off"):
            gw.loads(text, weights=path)
