"""Tiled producer-consumer fusion: kernels that pass on large tensors run together, a block of rows at a time.

What they pass then stays in the cache, and takes no room in the arena. Softmax, the norms and attention all come out
this way however a source writes them, since only the kernels' index arithmetic is consulted.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from graphweld.backends.cpu.machine import Machine
from graphweld.backends.cpu.schedule.nests import LoopNest, plan_nest, reach
from graphweld.backends.cpu.schedule.specs import PATCHES, Gemm, Local, Stage, TileFusion
from graphweld.backends.cpu.schedule.tiles import Blocks
from graphweld.backends.cpu.schedule.winograd import Winograd
from graphweld.fusion.buffers import Address, Buffer
from graphweld.fusion.faults import Fault
from graphweld.fusion.formula import Formula, Operand
from graphweld.fusion.indices import Axis, typical, unflatten
from graphweld.fusion.steps import Launch, bodies, buffers_of, walk
from graphweld.ir import Dim, dims
from graphweld.system import CACHE_LINE

_LEAST_BYTES = 128 << 10  # less than this stays in the cache anyway
_LEAST_BLOCKS = 12  # for threads to share
_LEAST_TILES = 4  # in a block, to make a contraction's pass over its rhs worth while
_BLOCK_SHARE_OF_L2 = 2
_LONGEST = 12


class _Access(NamedTuple):
    buffer: Buffer
    offset: Dim
    guards: tuple[Dim, ...]
    writes: bool


class _Member(NamedTuple):
    launch: Launch  # with the tile fusion's batches and rows as its kernel's first axes
    touched: set[Buffer]
    written: set[Buffer]
    cross_row: set[Buffer]  # those that it touches outside the row at hand


def fuse_tiles(steps: list[Any], machine: Machine) -> None:
    users = Counter(buffer for step in walk(steps) for buffer in set(buffers_of(step)))
    recast = functools.cache(functools.partial(_recast, machine))  # repeated layers have equal kernels
    for sequence in [steps, *(body for step in walk(steps) for body in bodies(step))]:
        at = 0
        while at < len(sequence):
            for kinds in (LoopNest | Gemm, LoopNest):  # there may be too few rows for a product's tiles
                members, hoisted = _gather(sequence[at : at + _LONGEST], kinds, recast)
                if len(members) > 1 and (fused := _tile_fusion(members, users, machine)):
                    sequence[at : at + len(members) + len(hoisted)] = [*hoisted, fused]
                    at += len(hoisted)
                    break
                if all(isinstance(member.launch.kernel, LoopNest) for member in members):
                    break
            at += 1


def _gather(
    steps: Sequence[Any], kinds: Any, recast: Callable[..., LoopNest | Gemm | None]
) -> tuple[list[_Member], list[Launch]]:
    """The tile fusion that starts with the first step, and the kernels in its way that can run before it."""
    members: list[_Member] = []
    hoisted: list[Launch] = []
    passed: list[Launch] = []
    may_fail = False
    for step in steps:
        if not isinstance(step, Launch) or not isinstance(step.kernel, kinds):
            break
        if not members and not (space := _row_space(step.kernel)):
            break
        assert space
        if typical(space[0].extent * space[1].extent) < _LEAST_BLOCKS:
            break
        touched = {buffer for member in members for buffer in member.touched}
        written = {buffer for member in members for buffer in member.written}
        own = {access.buffer for access in _accesses(step) if access.writes}
        shared = (written & set(buffers_of(step))) | (own & touched)
        # A call's own tensors are not written beside a kernel that may fail, as one of them may be an input.
        if may_fail and any(buffer.tensor is not None for buffer in own):
            break
        may_fail |= any(isinstance(operand, Fault) for operand in step.operands)
        if members and not shared:
            passed.append(step)
            continue
        kernel = recast(step.kernel, *space)
        member = kernel and _as_member(dataclasses.replace(step, kernel=kernel), *space)
        if not member or any(shared & other.cross_row for other in (*members, member)):
            break
        members.append(member)
        hoisted, passed = hoisted + passed, []
    return members, hoisted


def _row_space(kernel: LoopNest | Gemm) -> tuple[Axis, Axis] | None:
    if isinstance(kernel, Gemm):
        return kernel.batch, kernel.row
    if kernel.formula.reductions and kernel.lanes == 1:
        return Axis("·batch", 1), Axis("·row", dims.product(axis.extent for axis in kernel.formula.axes))
    return None


def _recast(machine: Machine, kernel: LoopNest | Gemm, batch: Axis, row: Axis) -> LoopNest | Gemm | None:
    """The kernel with these as its first axes, if it can run well by blocks of such rows."""
    if isinstance(kernel, Gemm):
        # Each block reads all of the rhs, which must therefore stay near.
        weights = typical(kernel.run * kernel.columns * dims.product(tap.extent for tap in kernel.taps))
        is_near = weights * kernel.rhs.dtype.itemsize <= machine.l2_bytes * 3 // 4
        return kernel if is_near and not kernel.method and (kernel.batch, kernel.row) == (batch, row) else None
    formula = None if kernel.is_serial or kernel.is_transposing else _by_rows(kernel.formula, batch, row)
    return None if formula is None or (len(formula.axes) == 2 and kernel.lanes > 1) else plan_nest(formula, machine, 2)


def _as_member(launch: Launch, batch: Axis, row: Axis) -> _Member:
    accesses = list(_accesses(launch))
    cross_row = {access.buffer for access in accesses if not _stays_in_row(access, batch, row)}
    return _Member(launch, set(buffers_of(launch)), {access.buffer for access in accesses if access.writes}, cross_row)


def _by_rows(formula: Formula, batch: Axis, row: Axis) -> Formula | None:
    """The formula with its outer loops rewritten as these two, if they come to as many steps."""
    axes = sorted(formula.axes, key=lambda axis: -reach(formula.stores[0].offset, axis))
    wanted, taken = batch.extent * row.extent, list[Dim]()
    for at, axis in enumerate(axes):
        part = wanted // dims.product(taken)
        if part * dims.product(taken) == wanted and (rest := axis.extent // part) * part == axis.extent and rest != 0:
            index = unflatten(batch.counter * row.extent + row.counter, [*taken, part])
            inner = Axis(f"{axis.name}.rest", rest)
            values = dict(zip(dict(axes[:at]), index)) | {axis.name: index[-1] * rest + inner.counter}
            changed = formula.with_loops(lambda axes: axes, values)
            return dataclasses.replace(changed, axes=(batch, row, *[inner] * (rest != 1), *axes[at + 1 :]))
        taken.append(axis.extent)
    return None


def _accesses(launch: Launch) -> Iterator[_Access]:
    kernel = launch.kernel

    def access(number: int, offset: Dim, guards: tuple[Dim, ...] = (), writes: bool = False) -> _Access:
        address = launch.operands[number]
        assert isinstance(address, Address)
        return _Access(address.buffer, address.offset + offset, guards, writes)

    if isinstance(kernel, Gemm):
        yield access(0, kernel.lhs.offset, kernel.lhs.guards)
        yield access(1, 0)
        if isinstance(kernel.method, Winograd) and not kernel.method.multiplies:
            yield access(PATCHES, 0, writes=True)
        formulas = [formula for _, formula in kernel.epilogue]
    else:
        assert isinstance(kernel, LoopNest)
        formulas = [kernel.formula]
    for formula in formulas:
        yield from (access(term.operand, term.offset, term.guards) for term in formula.terms if term.op == "load")
        yield from (access(store.operand, store.offset, writes=True) for store in formula.stores)


def _stays_in_row(access: _Access, batch: Axis, row: Axis) -> bool:
    """An access that moves on by a row's length with each row, and is never out of bounds, cannot leave its row."""
    length = access.buffer.size // (batch.extent * row.extent)
    rest = access.offset - (batch.counter * row.extent + row.counter) * length
    is_steady = all(dims.symbols(dim).isdisjoint((batch.name, row.name)) for dim in (rest, *access.guards))
    return is_steady and length * batch.extent * row.extent == access.buffer.size


def _tile_fusion(members: Sequence[_Member], users: Counter[Buffer], machine: Machine) -> Launch | None:
    kernels: list[Any] = [member.launch.kernel for member in members]
    batch, row = kernels[0].formula.axes[:2] if isinstance(kernels[0], LoopNest) else (kernels[0].batch, kernels[0].row)
    inside = Counter(buffer for member in members for buffer in member.touched)
    written = [buffer for member in members for buffer in buffers_of(member.launch) if buffer in member.written]
    passed = [buffer for buffer in dict.fromkeys(written) if inside[buffer] > 1]
    total = sum(typical(buffer.nbytes) for buffer in passed)
    rows, batches = typical(row.extent), typical(batch.extent)
    unit = math.lcm(*(kernel.tiling.rows for kernel in kernels if isinstance(kernel, Gemm)))
    least = _LEAST_TILES if any(isinstance(kernel, Gemm) for kernel in kernels) else 1
    if total < _LEAST_BYTES or batches * (rows // (unit * least)) < _LEAST_BLOCKS:
        return None
    fitting = machine.l2_bytes // _BLOCK_SHARE_OF_L2 * rows * batches // total
    blocks = Blocks.of(row.extent, unit, max(fitting, unit * least), -(-_LEAST_BLOCKS // batches), least)

    private = [buffer for buffer in passed if users[buffer] == inside[buffer] and not buffer.is_pinned]
    lengths = {buffer: buffer.size // (batch.extent * row.extent) for buffer in private}
    starts, local_bytes = _place({x: lengths[x] * blocks.most * x.dtype.itemsize for x in private}, members)
    everything = list(dict.fromkeys(operand for member in members for operand in member.launch.operands))
    locals = [operand for operand in everything if isinstance(operand, Address) and operand.buffer in starts]
    operands: list[Operand] = [operand for operand in everything if operand not in locals]
    numbers = {operand: at for at, operand in enumerate([*operands, *locals])}
    stages = tuple(_stage(member.launch, blocks, numbers, len(operands)) for member in members)
    places = tuple(Local(x.buffer.dtype, starts[x.buffer], x.offset, lengths[x.buffer]) for x in locals)
    nodes = list(dict.fromkeys(node for member in members for node in member.launch.nodes))
    return Launch(TileFusion(batch.extent, blocks, stages, places, local_bytes), operands, nodes)


def _place(sizes: dict[Buffer, Dim], members: Sequence[_Member]) -> tuple[dict[Buffer, Dim], Dim]:
    """Where each private buffer starts, and where they all end. One may take the place of an equal, dead one."""
    starts: dict[Buffer, Dim] = {}
    end: Dim = 0
    tenants: list[Buffer] = []
    for buffer, size in sizes.items():
        born = next(at for at, member in enumerate(members) if buffer in member.touched)
        later = members[born + 1 :]
        is_dead = (
            x
            for x in tenants
            if sizes[x] == size and _may_replace(members[born], x, buffer) and all(x not in m.touched for m in later)
        )
        if dead := next(is_dead, None):
            starts[buffer] = starts[dead]
            tenants.remove(dead)
        else:
            starts[buffer], end = end, end + dims.ceil_div(size, CACHE_LINE) * CACHE_LINE
        tenants.append(buffer)
    return starts, end


def _may_replace(member: _Member, old: Buffer, new: Buffer) -> bool:
    """Whether a kernel is done with each element of one buffer when it writes that element of another."""
    kernel = member.launch.kernel
    if old not in member.touched:
        return True
    if not isinstance(kernel, LoopNest) or kernel.formula.reductions or kernel.is_transposing or old.dtype != new.dtype:
        return False
    accesses = [access for access in _accesses(member.launch) if access.buffer in (old, new)]
    return len({access.offset for access in accesses}) == 1 and all(x.writes == (x.buffer is new) for x in accesses)


def _stage(launch: Launch, blocks: Blocks, numbers: dict[Operand, int], first_local: int) -> Stage:
    kernel, operands = launch.kernel, tuple(numbers[operand] for operand in launch.operands)
    if isinstance(kernel, LoopNest):
        return Stage(dataclasses.replace(kernel, blocks=blocks), operands)
    assert isinstance(kernel, Gemm)
    far = frozenset(at for at in kernel.far if operands[at] < first_local)
    tiling = dataclasses.replace(kernel.tiling, blocks=blocks)
    return Stage(dataclasses.replace(kernel, tiling=tiling, far=far), operands)
