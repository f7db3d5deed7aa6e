"""Scheduling matrix products and convolutions, which are one kernel: a convolution's rows are its pixels, and its
depth runs over the channels of each tap in turn. Nothing is ever unfolded in memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from graphweld import ops
from graphweld.backends.cpu.machine import Machine
from graphweld.backends.cpu.schedule.packing import SHARED_BYTES
from graphweld.backends.cpu.schedule.tiles import (
    DOT_SIDE,
    Tiling,
    choose_dot_tiling,
    choose_line_tiling,
    choose_patch_tiling,
    choose_tiling,
)
from graphweld.backends.cpu.schedule.winograd import Winograd, apart, choose_winograd
from graphweld.fusion.buffers import Address, Buffer, Placement, dense_strides
from graphweld.fusion.contractions import Channels, Conv, Matmul, Patches
from graphweld.fusion.formula import Store
from graphweld.fusion.fuser import Fuser, Point
from graphweld.fusion.groups import Group
from graphweld.fusion.indices import Axis, ample, inside, typical, unflatten
from graphweld.fusion.kinds import is_depthwise, known_array, viewed
from graphweld.fusion.steps import Depthwise, Launch, Left, Product, Right
from graphweld.fusion.tracing import Scene, window_guards
from graphweld.ir import Array, Dim, Node, dims
from graphweld.ir.types import F32, NARROW_FLOATS
from graphweld.ops.windows import Window

_ENOUGH_BLOCKS = 8  # for threads to take whole blocks of patches
# With no more rows than this, packing a right operand that changes from call to call costs more than it saves.
_FEW_ROWS = 12
_NEAR_BYTES = 16 << 10  # nor does it pay for one that stays in the nearest cache as it is
_ALIASING_BYTES = 1024  # addresses that are multiples of this apart use a sixteenth of the nearest cache
_MANY_COLUMNS = 64  # enough to repay a copy of the left operand


def schedule_product(node: Node, fuser: Fuser, machine: Machine, before_loops: list[Group] | None) -> Point:
    """Starts the node's kernel, and returns where it has the result. Work that a loop around the node need not
    repeat goes into `before_loops`."""
    shape = Conv(node) if node.op is ops.conv else Matmul(node)
    weights = known_array(node.inputs[1], fuser.scene.captured)
    if isinstance(shape, Conv) and (method := choose_winograd(node, weights, machine)):
        assert weights is not None
        product, operands = _by_winograd(node, method, weights, fuser, machine)
    elif isinstance(shape, Conv) and is_depthwise(node, machine.lanes(node.output.dtype)):
        shape = Channels(node)
        product, operands = _depthwise(node, shape, fuser, machine, before_loops)
    else:
        product, operands = _direct(node, shape, fuser, machine, before_loops)
    part = fuser.start(product=product, operands=operands, nodes={node: None}).add_part(
        [shape.batch, shape.row, shape.column]
    )
    part.tracer.product = node.output
    return part, shape.result()


def _depthwise(
    node: Node, shape: Channels, fuser: Fuser, machine: Machine, before_loops: list[Group] | None
) -> tuple[Product, list[Address]]:
    x, window, (images, channels, *extents) = fuser.dense(shape.x, shape.left_order), shape.window, node.output.shape
    group = shape.depth.extent
    assert isinstance(channels, int) and isinstance(group, int)
    line = Axis("·line", dims.product([images, *extents[:-1]]))
    image, *position = unflatten(line.counter, [images, *extents[:-1]])
    across = Window(*(field[:-1] for field in window))  # type: ignore[arg-type]
    source = across.source(position, [tap.counter for tap in shape.taps[:-1]])
    address, offset = _located(x.buffer, x.at((image, 0, *source, 0)), [line, *shape.taps])
    left = Left(offset, window_guards(across, source, shape.x.shape[2:-1]), 1)
    sizes = window.sizes[-1], window.strides[-1], window.dilations[-1], window.pads[-1][0]
    method = Depthwise(*sizes, shape.x.shape[-1], extents[-1], channels, group)
    tiling = choose_line_tiling(machine, node.output.dtype, line.extent, extents[-1], channels)
    weights, right = _packed(node, shape, tiling.width, fuser, before_loops)
    product = Product(
        node.output.dtype, shape.batch, line, channels, shape.taps[:-1], group, left, right, tiling, method=method
    )
    return product, [address, weights, Address(fuser.scene.weights.zeros(node.output.dtype, 1))]


def reserve_panels(node: Node, scene: Scene, machine: Machine) -> None:
    """Settles how a matrix product's large constant is packed, so that a tied embedding can read the same copy."""
    matrix = known_array(node.inputs[1], scene.captured)
    if matrix is not None and matrix.ndim == 2 and matrix.nbytes > SHARED_BYTES:
        sizes = 1, dims.product(node.output.shape[:-1]), matrix.shape[1], scene.weights.packed_width(matrix)
        scene.weights.packed(matrix, 0, choose_tiling(machine, node.output.dtype, *sizes).width)


def _by_winograd(
    node: Node, method: Winograd, weights: Array, fuser: Fuser, machine: Machine
) -> tuple[Product, list[Address]]:
    shape, (columns, depth) = Patches(node, method), weights.shape[:2]
    source, left = _left(node, shape, fuser)
    tiling = choose_patch_tiling(machine, shape.row.extent, columns, depth, method.points)
    constants, matrices = fuser.scene.weights, shape.matrices(weights)
    transformed, plain = (constants.packed(matrices, 1, tiling.width, size) for size in (method.size, 0))
    operands = [source, *map(Address, (transformed, constants.zeros(F32, depth), plain, constants.gains(weights)))]
    right = Right("panels", F32, 0, tiling.width)
    product = Product(F32, shape.batch, shape.row, columns, shape.taps, depth, left, right, tiling, method=method)
    blocks = tiling.blocks.count
    if typical(blocks) >= _ENOUGH_BLOCKS or columns <= tiling.width:
        return product, operands
    # The threads must share the blocks, so a kernel of its own transforms each once.
    length = depth + -depth % machine.lanes(F32)
    operands.append(Address(Buffer(F32, blocks * method.planes * apart(tiling.blocks.most, length))))
    fuser.steps.append(Launch(dataclasses.replace(product, method=method._replace(multiplies=False)), operands, [node]))
    return dataclasses.replace(product, method=method._replace(transforms=False)), operands


def _direct(
    node: Node, shape: Matmul, fuser: Fuser, machine: Machine, before_loops: list[Group] | None
) -> tuple[Product, list[Address]]:
    dtype = node.output.dtype
    source, left = _left(node, shape, fuser)
    address, right, tiling = _right(node, shape, left, fuser, machine, before_loops)
    taps, depth = [tap for tap in shape.taps if tap.extent != 1], shape.depth.extent
    while taps and _continues_run(taps[-1], depth, left):
        tap = taps.pop()
        left, depth = Left(dims.substitute(left.offset, {tap.name: 0}), left.guards, left.step), depth * tap.extent
    zeros = Address(fuser.scene.weights.zeros(dtype, typical(depth))) if left.guards else source
    product = Product(dtype, shape.batch, shape.row, shape.column.extent, tuple(taps), depth, left, right, tiling)
    return product, [source, address, zeros]


def _continues_run(tap: Axis, depth: Dim, left: Left) -> bool:
    is_guarded = any(tap.name in dims.symbols(guard) for guard in left.guards)
    return not is_guarded and dims.coefficient(left.offset, tap.name) == depth * left.step


def _stride(offset: Dim, axis: Axis, others: Sequence[Axis]) -> Dim | None:
    """How far apart an operand's elements are along an axis, if that is the same everywhere."""
    stride = 1 if axis.extent == 1 else dims.coefficient(offset, axis.name)
    return stride if stride is not None and dims.symbols(stride).isdisjoint(dict(others)) else None


def _located(buffer: Buffer, offset: Dim, axes: Sequence[Axis]) -> tuple[Address, Dim]:
    """An operand's address, and what is left of the offset, which varies with the axes."""
    start = dims.substitute(offset, {axis.name: 0 for axis in axes})
    return Address(buffer, start), offset - start


def _thrashes(node: Node, shape: Matmul, step: Dim) -> bool:
    """Whether a strided left operand would be read many times, from addresses that share a few sets of the cache."""
    is_aliased = step * node.output.dtype.itemsize % _ALIASING_BYTES == 0
    return is_aliased and typical(shape.column.extent) >= _MANY_COLUMNS


def _left(node: Node, shape: Matmul, fuser: Fuser) -> tuple[Address, Left]:
    (index, guards), axes = shape.left(), [shape.batch, shape.row, *shape.taps]
    load = fuser.peek(node.inputs[0], index)
    step = _stride(load.offset, shape.depth, axes) if load else None
    if load and step is not None and (step == 1 or (node.op is ops.matmul and not _thrashes(node, shape, step))):
        buffer, offset = load.operand, load.offset
    else:
        copy: Placement = fuser.dense(node.inputs[0], shape.left_order)
        buffer, offset, step = copy.buffer, copy.at(index), 1
    address, offset = _located(buffer, dims.substitute(offset, {shape.depth.name: 0}), axes)
    return address, Left(offset, guards, step)


def _right(
    node: Node, shape: Matmul, left: Left, fuser: Fuser, machine: Machine, before_loops: list[Group] | None
) -> tuple[Address, Right, Tiling]:
    value, scene = node.inputs[1], fuser.scene
    sizes = machine, value.dtype, shape.batch.extent, shape.row.extent, shape.column.extent
    array = known_array(value, scene.captured)
    is_invariant = before_loops is not None and viewed(value) in scene.captured
    if array is None and not is_invariant and (found := _in_place(node, shape, left, fuser)):
        return *found, (choose_dot_tiling if found[1].form == "columns" else choose_tiling)(*sizes)
    tiling = choose_tiling(*sizes, None if array is None else scene.weights.packed_width(shape.matrices(array)))
    return *_packed(node, shape, tiling.width, fuser, before_loops), tiling


def _packed(
    node: Node, shape: Matmul, width: int, fuser: Fuser, before_loops: list[Group] | None
) -> tuple[Address, Right]:
    """The right operand in panels: packed now if it is constant, and otherwise by a kernel."""
    value, scene = node.inputs[1], fuser.scene
    array = known_array(value, scene.captured)
    matrices = None if array is None else shape.matrices(array)
    panel, within = Axis("·panel", dims.ceil_div(shape.column.extent, width)), Axis("·within", width)
    axes = [shape.batch, panel, *shape.taps, shape.depth, within]
    strides = dense_strides(tuple(axis.extent for axis in axes))
    start = shape.batch.counter * strides[0]
    if matrices is not None:
        rank = len(shape.batch_shape)
        distinct = matrices[tuple(slice(None if stride else 1) for stride in matrices.strides[:rank])]  # if broadcast
        buffer = scene.weights.packed(distinct, rank, width)
        start = dims.dot(shape.batches, dense_strides(distinct.shape[:rank])) * dims.product(a.extent for a in axes[1:])
    else:
        buffer = Buffer(value.dtype, dims.product(axis.extent for axis in axes))
        group = Group(scene, fuser.now(), nodes={node: None})
        (before_loops if before_loops is not None and viewed(value) in scene.captured else fuser.steps).append(group)
        part, column = group.add_part(axes), panel.counter * width + within.counter
        term = part.tracer.read(value, shape.right(column), inside([column], [shape.column.extent]))
        part.stores.append(Store(buffer, dims.dot([axis.counter for axis in axes], strides), term))
    return Address(buffer), Right("panels", buffer.dtype, start, width)


def _in_place(node: Node, shape: Matmul, left: Left, fuser: Fuser) -> tuple[Address, Right] | None:
    """The right operand as it lies, if it is best read so."""
    load = fuser.peek(node.inputs[1], shape.right(shape.column.counter), may_be_narrow=True)
    if not load or any(tap.extent != 1 for tap in shape.taps) or load.dtype not in (node.output.dtype, *NARROW_FLOATS):
        return None
    axes = [shape.batch, shape.depth, shape.column]
    down, along = _stride(load.offset, shape.depth, axes), _stride(load.offset, shape.column, axes)
    if down is None or along is None:
        return None
    address, offset = _located(
        load.operand, dims.substitute(load.offset, {shape.depth.name: 0, shape.column.name: 0}), axes
    )
    has_few_rows, columns = ample(shape.row.extent) <= _FEW_ROWS, ample(shape.column.extent)
    if down == 1 and left.step == 1 and (columns <= DOT_SIDE or (has_few_rows and along != 1)):
        return address, Right("columns", load.dtype, offset, along)
    if along == 1 and (has_few_rows or typical(shape.depth.extent * down) * load.dtype.itemsize <= _NEAR_BYTES):
        return address, Right("rows", load.dtype, offset, down)
    return None
