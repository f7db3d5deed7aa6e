"""Has this processor follow another's schedule, with a plain expansion for each instruction that it lacks."""

import ctypes
import dataclasses
import threading

import numpy as np

from graphweld.backends.cpu import backend
from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.microkernels import amx, dots, table
from graphweld.backends.cpu.targets import find_target
from graphweld.ir.types import BF16, F32, I8, I16, I32, I64, U8, U16


def disguise(name, monkeypatch):
    host, machine = find_target(None), find_target(name).machine
    rows = [row for row in table.MICROKERNELS if row.features <= machine.features]
    plain = [row._replace(dot=_expansion(row.dot), features=frozenset()) if row.features else row for row in rows]
    monkeypatch.setattr(table, "MICROKERNELS", plain)
    monkeypatch.setattr(dots, "byte_pairs", lambda a, b: dots.plain(k.literal(0, I16, a.lanes // 2), a, b))
    monkeypatch.setattr(dots, "_word_pairs", lambda a, b: dots.plain(k.literal(0, I32, a.lanes // 2), a, b))
    monkeypatch.setattr(amx, "instruction", _emulated_instruction)
    machine = dataclasses.replace(machine, name=f"plain {name}", features=host.machine.features)
    monkeypatch.setattr(backend, "find_target", lambda _: dataclasses.replace(host, machine=machine))
    monkeypatch.setenv("GRAPHWELD_CACHE", "off")


def _expansion(dot):
    return _plain_pairs if dot in (dots.usmmla, dots.bfmmla) else dots.plain


def _plain_pairs(total, a, b):
    first, second = list(range(a.lanes // 2)), list(range(a.lanes // 2, a.lanes))
    return dots.plain(total, k.shuffle(a, a, first * 2 + second * 2), k.shuffle(b, b, (first + second) * 2))


class TileUnit(threading.local):
    """AMX as Intel's manual defines it. Where the processor would fault, this raises."""

    tiles = None

    def ldtilecfg(self, address):
        config = _memory(address, (1, 64), 0)[0]
        widths, heights = config[16:48].view(U16), config[48:]
        assert config[0] == 1 and not (config[1:16].any() or widths[8:].any() or heights[8:].any())
        assert widths.max() <= 64 and heights.max() <= 16
        self.tiles = [np.zeros(shape, U8) for shape in zip(heights[:8], widths[:8])]

    def tilerelease(self):
        self.tiles = None

    def tilezero(self, tile):
        self.tiles[tile][...] = 0

    def tileloadd64(self, tile, address, stride):
        self.tiles[tile][...] = _memory(address, self.tiles[tile].shape, stride)

    tileloaddt164 = tileloadd64

    def tilestored64(self, tile, address, stride):
        _memory(address, self.tiles[tile].shape, stride)[...] = self.tiles[tile]

    def tdpbusd(self, *tiles):
        self._multiply(tiles, I32, U8, I8)

    def tdpbf16ps(self, *tiles):
        self._multiply(tiles, F32, BF16, BF16)

    def _multiply(self, tiles, *dtypes):
        assert len(set(tiles)) == 3
        sums, lhs, rhs = (self.tiles[tile].view(dtype) for tile, dtype in zip(tiles, dtypes))
        matrix = rhs.reshape(len(rhs), sums.shape[1], -1).swapaxes(1, 2).reshape(-1, sums.shape[1])
        with np.errstate(all="ignore"):  # spare rows hold anything
            sums += lhs.astype(sums.dtype) @ matrix.astype(sums.dtype)


def _memory(address, shape, stride):
    span = (ctypes.c_uint8 * ((shape[0] - 1) * stride + shape[1])).from_address(address)
    return np.ndarray(shape, U8, span, strides=(stride, 1))


_UNIT = TileUnit()


@ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)
def _execute(opcode, count, *operands):
    getattr(_UNIT, list(vars(TileUnit))[opcode])(*operands[:count])


def _emulated_instruction(name, *operands, registers=()):
    words = [*registers, *operands]
    address = k.convert(k.literal(ctypes.cast(_execute, ctypes.c_void_p).value, I64), k.ADDRESS)
    k.call(address, list(vars(TileUnit)).index(name), len(words), *words, *[0] * (3 - len(words)))
