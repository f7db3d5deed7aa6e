"""Files of named arrays. None of the formats can run code."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path

import numpy as np

from graphweld.errors import InputError, Origin
from graphweld.formats.relay.ndarrays import PARAMS_MAGIC, read_params
from graphweld.ir import Array
from graphweld.ir.types import BF16


def read_arrays(path: Path) -> dict[str, Array]:
    """The arrays in a `.safetensors`, `.npz` or TVM `.params` file, told apart by content."""
    from safetensors import SafetensorError

    try:
        with path.open("rb") as file:
            magic = file.read(len(PARAMS_MAGIC))
        if magic == PARAMS_MAGIC:
            return read_params(path.read_bytes())
        return _read_npz(path) if magic.startswith((b"PK\3\4", b"PK\5\6")) else _read_safetensors(path)
    except OSError as error:
        problem, remedy = f"cannot read the file: {error.strerror or error}", "Check the path."
    except (SafetensorError, zipfile.BadZipFile, zlib.error, ValueError, TypeError, AttributeError, EOFError) as error:
        problem = f"this is not a .safetensors or .npz file of plain arrays, nor a whole .params file ({error})"
        remedy = "Save it with safetensors or numpy.savez. Pickles, such as .pt files, are never opened."
    raise InputError(problem, where=Origin(str(path)), remedy=remedy)


def weights_path(path: Path) -> Path:
    """Where `save` puts the weights of a text, and `load` looks for them."""
    return path.with_name(f"{path.name}.safetensors")


def _read_npz(path: Path) -> dict[str, Array]:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        arrays = {name: archive[name] for name in archive.files}
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise ValueError(f"{name!r} is not an array")
    # NumPy saves bfloat16 as two anonymous bytes.
    return {name: array.view(BF16) if array.dtype == "V2" else array for name, array in arrays.items()}


def _read_safetensors(path: Path) -> dict[str, Array]:
    from safetensors.numpy import load_file

    return load_file(path)  # it finds bfloat16 by name, which importing ml_dtypes registers
