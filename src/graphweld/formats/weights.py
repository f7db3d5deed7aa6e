"""Files of named arrays. None of the formats can run code."""

from __future__ import annotations

import io
import math
import tokenize
from pathlib import Path
from zipfile import ZIP_STORED, ZipInfo

import numpy as np
from numpy.lib import format as npy

from graphweld.contents import Buffer, contents, note_version, unchanged
from graphweld.errors import InputError, Origin
from graphweld.formats import stand_ins
from graphweld.formats.tvm_params import PARAMS_MAGIC, read_params
from graphweld.formats.zip_archive import ZIP_ERRORS, ZipArchive
from graphweld.ir import Array
from graphweld.ir.graph import StandIn
from graphweld.ir.types import BF16
from graphweld.pages import release
from graphweld.threads import helpers

_BAD_HEADER = tokenize.TokenError, SyntaxError, ValueError, TypeError, AttributeError
_READERS = 4
_LONGEST_HEADER = 1 << 14  # NumPy refuses any that is longer


def read_arrays(path: Path) -> dict[str, Array]:
    """The arrays in a `.safetensors`, `.npz`, `.npy` or TVM `.params` file, told apart by content."""
    from safetensors import SafetensorError

    try:
        with unchanged(path):
            with path.open("rb") as file:
                magic = file.read(len(PARAMS_MAGIC))
            if magic == PARAMS_MAGIC:
                return read_params(contents(path))
            if magic.startswith(npy.MAGIC_PREFIX):
                return {path.stem: _view_npy(memoryview(contents(path)), path.name)}
            return _read_npz(contents(path)) if magic.startswith((b"PK\3\4", b"PK\5\6")) else _read_safetensors(path)
    except OSError as error:
        problem, remedy = f"cannot read the file: {error.strerror or error}", "Check the path."
    except (SafetensorError, *ZIP_ERRORS, *_BAD_HEADER) as error:
        problem = f"this is not a whole .safetensors, .npz, .npy or .params file of plain arrays ({error})"
        remedy = "Save it with safetensors or numpy.savez. Pickles, such as .pt files, are never opened."
    raise InputError(problem, where=Origin(str(path)), remedy=remedy)


def weights_path(path: Path) -> Path:
    """Where `save` puts the weights of a text, and `load` looks for them."""
    return path.with_name(f"{path.name}.safetensors")


def _read_npz(data: Buffer) -> dict[str, Array]:
    archive = ZipArchive(data)
    archive.check_directory()

    def read(member: ZipInfo) -> Array:
        content = archive.read(member)
        array = _view_npy(content, member.filename).copy("K")  # a member starts at any byte, and is not aligned
        if member.compress_type == ZIP_STORED:
            release(np.frombuffer(content, np.uint8))
        return array

    with helpers(_READERS) as pool:
        names = (member.filename.removesuffix(".npy") for member in archive.members)
        return dict(zip(names, pool.map(read, archive.members)))


def _view_npy(content: memoryview, name: str) -> Array:
    header = io.BytesIO(content[:_LONGEST_HEADER])
    read = npy.read_array_header_1_0 if npy.read_magic(header) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read(header)
    if dtype.hasobject or header.tell() + math.prod(shape) * dtype.itemsize != len(content):
        raise ValueError(f"{name!r} does not hold the plain data of {dtype}{list(shape)}")
    dtype = BF16 if dtype == "V2" else dtype  # NumPy saves bfloat16 as two anonymous bytes
    return np.ndarray(shape, dtype, content, header.tell(), order="F" if is_fortran else "C")


def _read_safetensors(path: Path) -> dict[str, Array]:
    from safetensors import safe_open

    note_version(path)
    with safe_open(path, "numpy", backend="pread") as file:  # by default it maps the file, and dies if that shrinks
        arrays = file.get_tensors()  # it finds bfloat16 by name, which importing ml_dtypes registers
        is_made_up = stand_ins.KEY in (file.metadata() or {})
    return {name: array.view(StandIn) if is_made_up else array for name, array in arrays.items()}
