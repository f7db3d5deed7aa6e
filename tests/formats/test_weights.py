"""Reading .npz files that NumPy wrote, whole and damaged."""

import io
import zipfile

import numpy as np
import pytest

import graphweld as gw
from graphweld.formats.weights import read_arrays
from tests.graphs import normal

every_writer = pytest.mark.parametrize("save", [np.savez, np.savez_compressed])


@every_writer
def test_every_form_of_array(save, tmp_path):
    arrays = {
        "large": normal(300, 301),
        "fortran": np.asfortranarray(normal(3, 4, 2)),
        "big-endian": normal(3).astype(">f4"),
        "scalar": np.array(3),
        "empty": np.zeros((0, 3)),
        "é/mask.npy": np.array([True, False]),
    }
    save(tmp_path / "w.npz", **arrays)
    read = read_arrays(tmp_path / "w.npz")
    assert list(read) == list(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(read[name], array, strict=True)
        assert read[name].flags.aligned and read[name].flags.writeable


@every_writer
@pytest.mark.parametrize("bit", [0x01, 0x40])
def test_a_flipped_bit_is_refused_or_harmless(save, bit, tmp_path):
    path, array = tmp_path / "w.npz", normal(3, 2)
    save(path, weight=array, bias=array[0])
    whole, refused = path.read_bytes(), 0
    for at, byte in enumerate(whole):
        path.write_bytes(whole[:at] + bytes([byte ^ bit]) + whole[at + 1 :])
        try:
            np.testing.assert_equal(read_arrays(path), {"weight": array, "bias": array[0]})
        except gw.InputError:
            refused += 1
    assert refused > len(whole) / 2


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("length", [1, 3, 1 << 45])
def test_a_shape_must_match_its_data(length, method, tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (length,)})
    with zipfile.ZipFile(tmp_path / "w.npz", "w", method) as archive:
        archive.writestr("bias.npy", header.getvalue() + bytes(8))
    with pytest.raises(gw.InputError, match=r"bias\.npy"):
        read_arrays(tmp_path / "w.npz")


def test_one_array_is_named_for_its_file(tmp_path):
    np.save(path := tmp_path / "bias.npy", normal(2, 3).T)
    np.testing.assert_equal(read_arrays(path), {"bias": normal(2, 3).T})
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(gw.InputError, match=r"float32\[3, 2\]"):
        read_arrays(path)
