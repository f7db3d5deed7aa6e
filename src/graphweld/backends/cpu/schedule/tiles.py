"""How a matrix product is cut up: a register tile from a cost model, and blocks that fit the caches."""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass

from graphweld.backends.cpu.machine import Machine
from graphweld.fusion.indices import Blocks, ample, typical
from graphweld.ir import Dim, DType, dims
from graphweld.ir.types import F32

_MOST_ROWS = 8  # each row of a tile takes a general register for its pointer
_MOST_VECTORS = 4
_MOST_STREAMS = 3  # more gain nothing
_L2_BYTES_PER_CYCLE = 32
_ODD_WIDTH_COST = 1.01  # such panels seldom divide the columns, or share out evenly
_LOOP_CYCLES = 0.5  # what a step costs beyond its loads and multiplications
_LOAD_CYCLES = 0.25  # what a load's misses cost on average, even when a port is free for it
_L2_BYTES_PER_ROW = 5400  # the rows that share one pass over a panel stay in that cache, at common depths
_BLOCK_LINES = 24  # of a depthwise convolution
_BLOCK_BYTES = 128 << 10  # a block of a panel shares the second cache with the next one, and with the left operand
_LONGEST_SUM = 1024  # terms that one lane of a dot product adds in a row, which bounds its rounding error
_WIDEST_LINE_PANEL = 256  # channels, so that a tile's sums and inputs stay in the nearest cache
_LEAST_TILES = 8  # in a block that is cut smaller for the sake of threads
_LEAST_PATCHES = 18  # in a block, to make a pass over the filters worth while
_LEAST_BLOCKS = 32  # so that threads can balance their loads
_NANOSECONDS_PER_CYCLE = 0.3

DOT_SIDE = 4  # a tile of dot products has at most this many rows, and this many columns at a time


@dataclass(frozen=True)
class Tiling:
    rows: int  # of a register tile
    width: int  # of a register tile, and so of a panel of the right operand
    blocks: Blocks
    block_depth: int
    nanoseconds: float  # for one tile and one step of depth
    streams: int = 1  # the depth is read at this many places at once


def choose_tiling(
    machine: Machine, dtype: DType, batches: Dim, rows: Dim, columns: Dim, width: int | None = None
) -> Tiling:
    """For the kernel that multiplies a broadcast element of each row by vectors of columns."""
    lanes = machine.lanes(dtype)
    vectors = -(-ample(columns) // lanes)

    def step(m: int, v: int) -> float:
        limits = m * v / machine.fma_ports, (m + v) / machine.load_ports, v * machine.vector_bytes / _L2_BYTES_PER_CYCLE
        return max(*limits, machine.fma_latency) + _LOOP_CYCLES

    def total(tile: tuple[int, int]) -> float:
        pieces = itertools.product(_pieces(ample(rows), tile[0]), _pieces(vectors, tile[1]))
        return sum(a * b * (step(m, v) + (m + v) * _LOAD_CYCLES) for (m, a), (v, b) in pieces)

    tiles = [
        (m, v)
        for v in ([width // lanes] if width else range(min(_MOST_VECTORS, vectors), 0, -1))
        for m in range(min(_MOST_ROWS, ample(rows)), 0, -1)
        if m * v + v + 1 <= machine.registers
    ]
    m, v = min(tiles, key=lambda tile: total(tile) * (_ODD_WIDTH_COST if tile[1] % 2 else 1))
    tiling = _blocked(machine, dtype, batches, rows, columns, m, v * lanes, step(m, v))
    if ample(rows) > m or (m + 2) * v >= machine.registers:  # the loads of two streams overlap
        return tiling
    # One tile reads each weight once, so it waits for memory, which delivers several streams faster than one.
    streams = min(_MOST_STREAMS, _MOST_ROWS // m)
    return dataclasses.replace(tiling, streams=streams, block_depth=tiling.block_depth * streams)


def choose_dot_tiling(machine: Machine, dtype: DType, batches: Dim, rows: Dim, columns: Dim) -> Tiling:
    """For the kernel whose vectors run along the depth."""
    m = min(ample(rows), DOT_SIDE, (machine.registers - 2) // (DOT_SIDE + 1))
    lanes = machine.lanes(dtype)
    tiling = _blocked(machine, dtype, batches, rows, columns, m, _MOST_VECTORS * lanes, 2 * max(m, DOT_SIDE))
    return dataclasses.replace(tiling, block_depth=_LONGEST_SUM * lanes)


def choose_patch_tiling(machine: Machine, patches: Dim, columns: int, depth: int, points: int) -> Tiling:
    """For Winograd's method, where a block's patches and sums at all points should stay in the cache together."""
    tiling = choose_tiling(machine, F32, 1, patches, columns)
    fitting = machine.l2_bytes // 2 // (points * (depth + tiling.width) * F32.itemsize)
    # Large filters come from farther away, and need more rows to make that worth while.
    is_large = points * depth * columns * F32.itemsize > machine.l2_bytes
    most = max(fitting, _LEAST_PATCHES * (2 if is_large else 1))
    return dataclasses.replace(tiling, blocks=Blocks.of(patches, tiling.rows, most))


def choose_line_tiling(machine: Machine, dtype: DType, lines: Dim, pixels: Dim, channels: int) -> Tiling:
    """For a depthwise convolution: even tiles along a line, and even panels of channels."""
    lanes, panels = machine.lanes(dtype), -(-channels // _WIDEST_LINE_PANEL)
    tile = -(-ample(pixels) // -(-ample(pixels) // _MOST_ROWS))
    blocks = Blocks.of(lines, 1, _BLOCK_LINES, -(-_LEAST_BLOCKS // panels))
    return Tiling(tile, -(-channels // (panels * lanes)) * lanes, blocks, 0, 0)


def _pieces(count: int, size: int) -> list[tuple[int, int]]:
    """The sizes of the pieces that `count` is cut into, and how many there are of each."""
    return [(size, count // size), *[(count % size, 1)] * bool(count % size)]


def _blocked(
    machine: Machine, dtype: DType, batches: Dim, rows: Dim, columns: Dim, m: int, width: int, cycles: float
) -> Tiling:
    others = typical(batches * dims.ceil_div(columns, width))
    blocks = Blocks.of(rows, m, machine.l2_bytes // _L2_BYTES_PER_ROW, -(-_LEAST_BLOCKS // others), _LEAST_TILES)
    depth = _BLOCK_BYTES // (width * dtype.itemsize)
    return Tiling(m, width, blocks, depth, cycles * _NANOSECONDS_PER_CYCLE)
