"""Reading a ZIP file, such as a .pt2 or an .npz. A member that is not compressed is a view of the file's bytes."""

from __future__ import annotations

import io
import struct
import zipfile
import zlib

from graphweld.contents import Buffer

# What a damaged archive raises. A RuntimeError is for a password or an unknown compression.
ZIP_ERRORS = zipfile.BadZipFile, zlib.error, struct.error, OSError, EOFError, ValueError, RuntimeError

_HEADER = struct.Struct("<26xHH")  # of a member: the lengths of the two fields between it and the data
_LONGEST_TRAILER = 24  # bytes that may follow a member's data


class ZipArchive:
    def __init__(self, data: Buffer) -> None:
        self._data = memoryview(data).toreadonly()
        self._zip = zipfile.ZipFile(_File(self._data))
        self.members = self._zip.infolist()

    def read(self, member: zipfile.ZipInfo) -> memoryview:
        with self._zip.open(member) as file:  # which checks the directory against the member's own header
            if member.compress_type != zipfile.ZIP_STORED:
                return memoryview(file.read())
        content = self._data[self._start(member) :][: member.file_size]
        if len(content) != member.file_size:
            raise zipfile.BadZipFile(f"{member.filename!r} lies outside the file")
        if member.CRC and zlib.crc32(content) != member.CRC:  # PyTorch can be told to leave the checksums at 0
            raise zipfile.BadZipFile(f"the checksum of {member.filename!r} is wrong")
        return content

    def check_directory(self) -> None:
        """The members must fill the file, since a damaged directory can skip some unnoticed."""
        ends = sorted(self._start(member) + member.compress_size for member in self.members)
        starts = sorted(member.header_offset for member in self.members)
        if any(start - end > _LONGEST_TRAILER for end, start in zip([0, *ends], [*starts, self._zip.start_dir])):
            raise zipfile.BadZipFile("its directory does not list all of its members")

    def _start(self, member: zipfile.ZipInfo) -> int:
        return member.header_offset + _HEADER.size + sum(_HEADER.unpack_from(self._data, member.header_offset))


class _File(io.RawIOBase):
    """A buffer as the file that `zipfile` wants, without the copy that `BytesIO` would make."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._at = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if (at := offset + (0, self._at, len(self._data))[whence]) < 0:
            raise OSError("an offset lies outside the file")
        self._at = at
        return at

    def read(self, size: int = -1) -> bytes:
        piece = self._data[self._at :][: None if size < 0 else size]
        self._at += len(piece)
        return bytes(piece)
