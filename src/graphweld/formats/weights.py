"""Files of named arrays. None of the formats can run code."""

from __future__ import annotations

import functools
import math
import os
import struct
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from graphweld.contents import unchanged
from graphweld.errors import InputError, Origin
from graphweld.formats import stand_ins
from graphweld.formats.relay.ndarrays import PARAMS_MAGIC, read_params
from graphweld.ir import Array
from graphweld.ir.graph import StandIn
from graphweld.ir.types import BF16
from graphweld.threads import helpers

_BAD_ZIP = zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError  # the last: a password, or a method
_BAD_HEADER = tokenize.TokenError, SyntaxError, ValueError, TypeError, AttributeError
_READERS = 4
_LONGEST_TRAILER = 24  # bytes that may follow a zip member's data
_LENGTHS_AT = 26  # in a zip member's own header: those of its name and its extra field, after which its data starts


def read_arrays(path: Path) -> dict[str, Array]:
    """The arrays in a `.safetensors`, `.npz`, `.npy` or TVM `.params` file, told apart by content."""
    from safetensors import SafetensorError

    try:
        with unchanged(path):
            with path.open("rb") as file:
                magic = file.read(len(PARAMS_MAGIC))
            if magic == PARAMS_MAGIC:
                return read_params(path.read_bytes())
            if magic.startswith(npy.MAGIC_PREFIX):
                return {path.stem: _read_npy(path)}
            return _read_npz(path) if magic.startswith((b"PK\3\4", b"PK\5\6")) else _read_safetensors(path)
    except OSError as error:
        problem, remedy = f"cannot read the file: {error.strerror or error}", "Check the path."
    except (SafetensorError, *_BAD_ZIP, *_BAD_HEADER) as error:
        problem = f"this is not a whole .safetensors, .npz, .npy or .params file of plain arrays ({error})"
        remedy = "Save it with safetensors or numpy.savez. Pickles, such as .pt files, are never opened."
    raise InputError(problem, where=Origin(str(path)), remedy=remedy)


def weights_path(path: Path) -> Path:
    """Where `save` puts the weights of a text, and `load` looks for them."""
    return path.with_name(f"{path.name}.safetensors")


def _read_npy(path: Path) -> Array:
    with path.open("rb") as file:
        _check_header(file, path.name, path.stat().st_size)
        file.seek(0)
        return _restored(npy.read_array(file))


def _restored(array: Array) -> Array:
    return array.view(BF16) if array.dtype == "V2" else array  # NumPy saves bfloat16 as two anonymous bytes


def _read_npz(path: Path) -> dict[str, Array]:
    with zipfile.ZipFile(path) as archive, helpers(_READERS) as pool:
        members = archive.infolist()
        arrays = pool.map(functools.partial(_read_member, path, archive, _data_starts(path, archive)), members)
        return {member.filename.removesuffix(".npy"): _restored(array) for member, array in zip(members, arrays)}


def _data_starts(path: Path, archive: zipfile.ZipFile) -> dict[zipfile.ZipInfo, int]:
    """Where each member's data is. Members must fill the file, since a damaged directory can skip some unnoticed."""
    starts, end, gaps = {}, 0, []
    with path.open("rb") as file:
        for member in sorted(archive.infolist(), key=lambda member: member.header_offset):
            gaps.append(member.header_offset - end)
            file.seek(member.header_offset + _LENGTHS_AT)
            starts[member] = file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
            end = starts[member] + member.compress_size
    if max([*gaps, archive.start_dir - end]) > _LONGEST_TRAILER:
        raise ValueError("its directory does not list all of its arrays")
    return starts


def _read_member(
    path: Path, archive: zipfile.ZipFile, starts: dict[zipfile.ZipInfo, int], member: zipfile.ZipInfo
) -> Array:
    """One that is not compressed is read straight into its array, which is three times as fast as NumPy's way."""
    with archive.open(member) as stream:  # which checks the directory against the member's own header
        header_bytes = _check_header(stream, member.filename, member.file_size)
        if member.compress_type != zipfile.ZIP_STORED:
            stream.seek(0)
            return npy.read_array(stream)
    with path.open("rb") as file:
        file.seek(starts[member])
        array = npy.read_array(file)
        file.seek(starts[member])
        if zlib.crc32(array.ravel("K").view(np.uint8).data, zlib.crc32(file.read(header_bytes))) != member.CRC:
            raise ValueError(f"the checksum of {member.filename!r} is wrong")
    return array


def _check_header(stream: IO[bytes], name: str, nbytes: int) -> int:
    """The header's length. Its array must fill the rest, or NumPy would allocate whatever a damaged shape asks for."""
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read(stream)
    if dtype.hasobject or stream.tell() + math.prod(shape) * dtype.itemsize != nbytes:
        raise ValueError(f"{name!r} does not hold the plain data of {dtype}{list(shape)}")
    return stream.tell()


def _read_safetensors(path: Path) -> dict[str, Array]:
    from safetensors import safe_open

    with safe_open(path, "numpy", backend="pread") as file:  # by default it maps the file, and dies if that shrinks
        arrays = file.get_tensors()  # it finds bfloat16 by name, which importing ml_dtypes registers
        is_made_up = stand_ins.KEY in (file.metadata() or {})
    return {name: array.view(StandIn) if is_made_up else array for name, array in arrays.items()}
