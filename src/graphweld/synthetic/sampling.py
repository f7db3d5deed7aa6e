"""Samples random arrays from the chosen ranges."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping

import ml_dtypes
import numpy as np

from graphweld import ops
from graphweld.errors import InputError
from graphweld.ir import Array, DType, Graph, dims
from graphweld.ir.arguments import bound_margins
from graphweld.ir.graph import StandIn
from graphweld.ir.types import F32, F64, NARROW_FLOATS
from graphweld.synthetic.dataflow import Dataflow, Tensor
from graphweld.synthetic.ranges import Range, choose_ranges

_LIKELY_SIZES = (8, 16, 32, 64, 128, 256, 512, 1024, 4, 2, 1)
_OTHER_SIZES = range(1, 2049)  # for a model that wants, say, a multiple of its hop length
_MASK_DENSITY = 0.75
_POOL = 1 << 16


def stand_ins(graph: Graph, seed: int = 0) -> dict[str, Array]:
    """Well-scaled random values for `graph.missing`, ready for `graph.bind`."""
    if not graph.missing:
        return {}
    flow = Dataflow(graph, free_sizes(graph, {}))
    return {name: array.view(StandIn) for name, array in _draw_all(flow, flow.missing, seed).items()}


def random_inputs(graph: Graph, seed: int = 0, sizes: Mapping[str, int] | None = None) -> dict[str, Array]:
    """Random values for `graph.inputs`. `sizes` gives the variable dimensions; the others get a small size."""
    flow = Dataflow(graph, free_sizes(graph, sizes or {}))
    return _draw_all(flow, flow.inputs, seed)


def free_sizes(graph: Graph, given: Mapping[str, int]) -> dict[str, int]:
    """`given`, and for every other variable dimension of the inputs a size that the graph accepts."""
    declared = [size for type in graph.inputs.values() for size in type.shape]
    conditions = [*declared, *(margin for size in declared for margin in bound_margins(size))]
    conditions += [node.attrs["condition"] for node in graph.body.nodes if node.op is ops.require]
    sizes = dict(given)
    for name in sorted({name for size in declared for name in dims.symbols(size)} - sizes.keys()):
        open_ = [c for c in (dims.substitute(c, sizes) for c in conditions) if dims.symbols(c) == {name}]
        edges = [abs(edge) for c in open_ if isinstance(edge := dims.substitute(c, {name: 0}), int) and edge]
        fitting = (
            n
            for n in (*_LIKELY_SIZES, *edges, *_OTHER_SIZES)
            if all(dims.proves(dims.substitute(c, {name: n})) for c in open_)
        )
        sizes[name] = next(fitting, _LIKELY_SIZES[0])
    return sizes


def _draw_all(flow: Dataflow, leaves: Mapping[str, Tensor], seed: int) -> dict[str, Array]:
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"the seed is {seed!r}", remedy="Give a whole number that is not negative.")
    ranges, arrays = choose_ranges(flow), {}
    for name, leaf in leaves.items():
        rng = np.random.default_rng([int(seed), zlib.crc32(name.encode(errors="replace"))])
        try:
            arrays[name] = _draw(rng, ranges[leaf], leaf.shape, leaf.dtype)
        except (MemoryError, ValueError):
            problem = f"{name!r} is {leaf.dtype}{list(leaf.shape)}, which does not fit in memory"
            raise InputError(problem, remedy="Check its shape.") from None
    return arrays


def _draw(rng: np.random.Generator, range: Range, shape: tuple[int, ...], dtype: DType) -> Array:
    if range.mask:
        return _mask(rng, shape).astype(dtype)
    if range.palette:  # a few entries would share an offset, which a product adds up over its whole depth
        half = _draw(rng, range._replace(palette=False), ((math.prod(shape) + 1) // 2, 1), dtype)
        return np.resize(np.hstack([half, -half]), shape)
    if range.whole:
        return np.asarray(rng.integers(int(range.low), int(range.high), shape)).astype(dtype)
    if dtype in NARROW_FLOATS:
        return _narrow_floats(rng, range, shape, dtype)
    values = np.empty(shape, dtype)
    rng.random(out=values, dtype=F64 if dtype == F64 else F32)
    values *= range.high - range.low
    values += range.low
    return values


def _mask(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Every row holds both values if it can, since a mask may say what to keep or what to drop."""
    mask = np.asarray(rng.random(shape) < _MASK_DENSITY)
    rows = np.atleast_1d(mask)
    rows[..., -1:], rows[..., :1] = False, True
    return mask


def _narrow_floats(rng: np.random.Generator, bounds: Range, shape: tuple[int, ...], dtype: DType) -> Array:
    """NumPy rounds to 16 bits slowly, so a large tensor picks from a pool of rounded values."""
    values = np.empty(shape, dtype)
    flat = values.reshape(-1)
    wide = _draw(rng, bounds, (min(flat.size, _POOL),), F32)
    pool = np.where(np.abs(wide) < float(ml_dtypes.finfo(dtype).tiny), 0, wide).astype(dtype)
    flat[:_POOL] = pool
    for start in range(_POOL, flat.size, _POOL):
        part = flat[start : start + _POOL]
        picks = rng.bit_generator.random_raw(_POOL // 4).view(np.uint16)[: part.size]
        pool.view(np.uint16).take(picks, out=part.view(np.uint16), mode="wrap")
    return values
