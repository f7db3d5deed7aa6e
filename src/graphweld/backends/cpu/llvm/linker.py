"""Joins LLVM's object files into one piece of code, which a process can load without LLVM.

It knows only what generated code uses: ELF for x86-64 and AArch64, read-only sections, and relative addresses.
"""

from __future__ import annotations

import struct
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from graphweld.backends.cpu.runtime.library import stored

_HEADER, _SECTION, _SYMBOL, _RELOCATION = map(struct.Struct, ("<18xH20xQ12xH", "<4xIQ8xQQIIQ8x", "<IBxHQ8x", "<QIIq"))
_SYMBOL_TABLE, _RELOCATIONS, _ALLOCATED = 2, 4, 2
_X86_64, _AARCH64 = 62, 183

# An import is called through a stub, which jumps to the address in the word 8 bytes after its start.
_STUBS = {
    _X86_64: bytes.fromhex("ff2502000000 cccc"),  # jmp [rip + 2]
    _AARCH64: struct.pack("<2I", 0x58000050, 0xD61F0200),  # ldr x16, .+8; br x16
}
_RELATIVE_32 = (2, 4, 261)  # R_X86_64_PC32, R_X86_64_PLT32, R_AARCH64_PREL32
_BRANCH_26 = (282, 283)  # R_AARCH64_JUMP26, R_AARCH64_CALL26
_PAGE_21 = 275  # R_AARCH64_ADR_PREL_PG_HI21
_LOW_12 = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}  # R_AARCH64_ADD and LDST*_ABS_LO12_NC, with their shifts


class _Section(NamedTuple):
    kind: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int


class _Object:
    """An object file whose sections have been added to the code."""

    def __init__(self, data: bytes, code: bytearray) -> None:
        self.machine, table, count = _HEADER.unpack_from(data)
        self._data = data
        self._sections = [_Section(*_SECTION.unpack_from(data, table + at * _SECTION.size)) for at in range(count)]
        self._starts: dict[int, int] = {}
        for at, section in enumerate(self._sections):
            if section.flags & _ALLOCATED:
                self._starts[at] = _append(code, self._contents(section), section.alignment)
        (symbols,) = (section for section in self._sections if section.kind == _SYMBOL_TABLE)
        names = self._contents(self._sections[symbols.link])
        self._symbols: list[int | str] = []  # a place in the code, or the name of what is elsewhere
        self.defined: dict[str, int] = {}
        for start, info, section, value in _SYMBOL.iter_unpack(self._contents(symbols)):
            name = names[start : names.index(0, start)].decode()
            self._symbols.append(self._starts[section] + value if section in self._starts else name)
            if section in self._starts and info >> 4:  # it is not local
                self.defined[name] = self._starts[section] + value

    def relocations(self) -> Iterator[tuple[int, int, int | str, int]]:
        """Each one's place, kind, symbol and addend."""
        for section in self._sections:
            if section.kind == _RELOCATIONS and section.info in self._starts:
                for offset, kind, symbol, addend in _RELOCATION.iter_unpack(self._contents(section)):
                    yield self._starts[section.info] + offset, kind, self._symbols[symbol], addend

    def _contents(self, section: _Section) -> bytes:
        return self._data[section.offset : section.offset + section.size]


def link(files: Sequence[bytes], exported: Collection[str]) -> bytes:
    """What a `Library` takes."""
    code, imports = bytearray(), {}
    objects = [_Object(data, code) for data in files]
    defined = {name: place for each in objects for name, place in each.defined.items()}
    for each in objects:
        for place, kind, symbol, addend in each.relocations():
            if isinstance(symbol, str) and symbol not in defined:
                defined[symbol] = _append(code, _STUBS[each.machine] + bytes(8), 16)
                imports[symbol] = defined[symbol] + 8
            _relocate(code, place, kind, addend + (defined[symbol] if isinstance(symbol, str) else symbol))
    return stored(bytes(code), {name: defined[name] for name in exported}, imports)


def _append(code: bytearray, part: bytes, alignment: int) -> int:
    code += bytes(-len(code) % max(alignment, 1)) + part
    return len(code) - len(part)


def _relocate(code: bytearray, place: int, kind: int, target: int) -> None:
    if kind in _RELATIVE_32:
        return struct.pack_into("<i", code, place, target - place)
    if kind in _BRANCH_26:
        field = (target - place) >> 2 & 0x3FFFFFF
    elif kind == _PAGE_21:
        pages = (target >> 12) - (place >> 12)
        field = (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    else:
        field = (target & 0xFFF) >> _LOW_12[kind] << 10
    struct.pack_into("<I", code, place, struct.unpack_from("<I", code, place)[0] | field)
