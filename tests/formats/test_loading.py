import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import graphweld as gw
from graphweld.ir import TensorType, symbol

TYPED = "fn (%x: Tensor[(2), float32]) { multiply(%x, meta[relay.Constant][0] /* ty=Tensor[(2), float32] */) }"
UNTYPED = "fn (%x) { negative(%x) }"
X = np.float32([1, 2])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize("kind", ["mapping", "npz", "safetensors"])
def test_weights(kind, dtype, tmp_path):
    weights, path = {"const_0": np.array([3, -0.5], dtype)}, tmp_path / f"w.{kind}"
    if kind == "npz":
        np.savez(path, **weights)
    elif kind == "safetensors":
        save_file(weights, path)
    graph = gw.loads(TYPED, weights=weights if kind == "mapping" else path)
    assert not graph.missing
    assert gw.interpret(graph, X)[0].tolist() == [3, -1]


def test_weights_may_fix_an_input():
    assert gw.interpret(gw.loads(UNTYPED, weights={"%x": X}))[0].tolist() == [-1, -2]


def test_files_that_are_not_plain_arrays(tmp_path):
    np.savez(tmp_path / "objects.npz", const_0=np.array([{}], object))
    (tmp_path / "junk.safetensors").write_bytes(b"junk" * 9)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "objects.npz").read_bytes()[:60])
    for name in ("objects.npz", "junk.safetensors", "cut.npz", "absent.npz"):
        with pytest.raises(gw.InputError, match=name):
            gw.loads(TYPED, weights=tmp_path / name)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ((2, 3), TensorType((2, 3))),
        ((), TensorType(())),
        (([2, 3], "int64"), TensorType((2, 3), "int64")),
        (("n", 3), TensorType((symbol("n"), 3))),
        (TensorType((4,), "float16"), TensorType((4,), "float16")),
    ],
)
def test_shapes(spec, expected):
    assert gw.loads(UNTYPED, shapes={"x": spec}).inputs == {"x": expected}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"const_9": X}}, "no constant or input 'const_9'"),
        ({"weights": {"const_0": np.ones(3)}}, "given as float32\\[3\\]"),
        ({"weights": [X]}, "must be a mapping"),
        ({"shapes": {"y": (2,)}}, "no input or constant \\['y'\\]"),
        ({"shapes": {"x": (3,)}}, "the source says"),
        ({"shapes": {"x": "2x3"}}, "not a shape"),
        ({"shapes": {"x": (-1,)}}, "not a shape"),
        ({"attributes": {7: {"axis": 1}}}, "no attribute record 7"),
        ({"attributes": {7: 1}}, "must be a mapping"),
        ({"outputs": ["y"]}, "no tensor named"),
        ({"outputs": []}, "empty"),
        ({"dialect": "caffe"}, "no dialect 'caffe'"),
        ({"function": "other"}, "no function 'other'"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(gw.InputError, match=message):
        gw.loads(TYPED, **options)


def test_wrong_sources(tmp_path):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "noise.bin").write_bytes(np.random.default_rng(0).bytes(4096))
    cases = {"absent.txt": "cannot read", "empty.txt": "is empty", "noise.bin": "no graph", ".": "holds no .*model.mil"}
    for name, message in cases.items():
        with pytest.raises(gw.Error, match=message):
            gw.load(tmp_path / name)
    with pytest.raises(gw.InputError, match=r"gw\.loads"):
        gw.load(TYPED + "\n")


def test_the_dialect_option_overrides_the_content():
    text = f"Converted from program(1.3):\n{TYPED}"
    assert list(gw.loads(text, dialect="relay").inputs) == ["x"]
    with pytest.raises(gw.ReadError, match="no function"):
        gw.loads(TYPED, dialect="mil")


def test_errors_name_the_line_of_the_file_as_saved(tmp_path):
    path = tmp_path / "dump.txt"
    path.write_bytes("Look:\r\n```\r\nfn (%x: float32) {\r\n  exp(%y)\r\n}\r\n```".encode("utf-16"))
    with pytest.raises(gw.ReadError, match="%y is not defined") as caught:
        gw.load(path)
    assert caught.value.where[:2] == (str(path), 4)
