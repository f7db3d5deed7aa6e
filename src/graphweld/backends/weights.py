"""A program's weights: their places in its one block, the copying, and sharing them with another program."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import xxhash

from graphweld import pages, rearranging, system
from graphweld.backends.interface import Progress
from graphweld.fusion.buffers import Buffer
from graphweld.fusion.steps import FusedGraph, buffers_of, walk
from graphweld.ir import Array
from graphweld.rearranging import Part
from graphweld.runtime.executable import Executable, Listing
from graphweld.threads import helpers

_LEAST_LISTED = 16 << 10  # bytes of a weight
_LEAST_LENDER = 4 << 20  # a smaller model gains more from a second copy, in the best order for each program
_SAMPLES = 61
_MOST_THREADS = 4  # each has a weight's source in memory


class Packed(Buffer):
    """A weight that is stored in another order than its `constant` has."""

    fingerprint: str  # of the constant that was asked for
    width: int

    def fill(self, target: Array) -> list[Part]:
        """Given a flat array of zeros, returns the copies that make the weight. It may write other things itself."""
        raise NotImplementedError


def fingerprint(array: Array) -> str:
    """Equal for equal arrays, and quick to find."""
    samples = array.flat[:: array.size // _SAMPLES + 1]
    pages.page_out(array)
    return xxhash.xxh3_64_hexdigest(f"{array.shape}{array.dtype.str}".encode() + samples.tobytes())


class Weights:
    """They lie in the order of their use, so that prefetching runs on from one kernel's into the next's.

    Those that the `lender` already has are `borrowed`, at their offsets in its block.
    """

    def __init__(self, plan: FusedGraph, lender: Executable | None = None) -> None:
        self.offsets: dict[Buffer, int] = {}
        self.borrowed: dict[Buffer, int] = {}
        self.nbytes, offered = 0, defaultdict(list)
        for listing in lender.directory if lender else ():
            offered[listing.fingerprint, listing.width, listing.nbytes].append(listing.offset)
        used = (buffer for step in walk(plan.steps) for buffer in buffers_of(step))
        for buffer in dict.fromkeys(buffer for buffer in used if buffer.constant is not None):
            candidates = offered.get(_listing(buffer, 0)[:3]) if offered and _nbytes(buffer) >= _LEAST_LISTED else None
            if lender and candidates and (offset := _find(buffer, lender.weights, candidates)) is not None:
                self.borrowed[buffer] = offset
            else:
                self.offsets[buffer] = system.aligned(self.nbytes)
                self.nbytes = self.offsets[buffer] + _nbytes(buffer)

    def directory(self) -> tuple[Listing, ...]:
        offsets = self.offsets if self.nbytes >= _LEAST_LENDER else {}
        return tuple(_listing(buffer, at) for buffer, at in offsets.items() if _nbytes(buffer) >= _LEAST_LISTED)

    def gathered(self, progress: Progress) -> Array:
        """The block, as bytes. A weight's source takes memory only while that weight is copied."""
        memory, block = rearranging.recorded(system.allocate(self.nbytes))

        def fill(buffer: Buffer) -> list[rearranging.Move]:
            return _fill(buffer, memory[self.offsets[buffer] :][: _nbytes(buffer)])

        with helpers(min(system.usable_cores(), _MOST_THREADS)) as pool:
            for done, moves in enumerate((pool.map if self.nbytes > pages.PIECE else map)(fill, self.offsets)):
                progress("packing", done, len(self.offsets))
                block.moves += moves
        return memory


def _nbytes(weight: Buffer) -> int:
    assert isinstance(weight.nbytes, int)
    return weight.nbytes


def _listing(buffer: Buffer, offset: int) -> Listing:
    if isinstance(buffer, Packed):
        return Listing(buffer.fingerprint, buffer.width, _nbytes(buffer), offset)
    return Listing(fingerprint(buffer.constant), 0, _nbytes(buffer), offset)


def _find(buffer: Buffer, block: Array, offsets: list[int]) -> int | None:
    """The first of these places in a block that holds the weight."""
    _fill(buffer, own := np.zeros(_nbytes(buffer), np.uint8))
    digest = xxhash.xxh3_128_digest(own.data)
    return next((at for at in offsets if xxhash.xxh3_128_digest(block[at : at + own.size].data) == digest), None)


def _fill(buffer: Buffer, memory: Array) -> list[rearranging.Move]:
    constant, target = buffer.constant, memory.view(buffer.dtype)
    assert constant is not None
    parts = buffer.fill(target) if isinstance(buffer, Packed) else [Part(target.reshape(constant.shape), constant)]
    for part in parts:
        rearranging.copy(part)
    pages.page_out(constant)
    return list(map(rearranging.move_of, parts))
