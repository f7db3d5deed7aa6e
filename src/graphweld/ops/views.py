"""Operations that only rearrange elements. In compiled code they are index arithmetic."""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from graphweld.errors import GraphError
from graphweld.ir import Array, Dim, Node, Op, Shape, TensorType, Value, current, dims
from graphweld.ir.builder import constant
from graphweld.ir.types import DTYPES, as_shape
from graphweld.ops.operands import axes_of, axis_of, common_dtype, same_size
from graphweld.ops.samples import Sample, bools, floats, ints


class Reshape(Op):
    """The same elements in row-major order. One size may be -1."""

    def __call__(self, x: Value, shape: Iterable[Any]) -> Value:
        target = as_shape(shape)
        if target.count(-1) == 1:
            known = dims.product(size for size in target if size != -1)
            if known == 0:
                raise GraphError(f"-1 is ambiguous in reshaping {x.type} to {list(target)}")
            target = tuple(x.type.size // known if size == -1 else size for size in target)
        return x if target == x.shape else current().emit(self, [x], shape=target)[0]

    def infer(self, x: TensorType, *, shape: Shape) -> TensorType:
        result = TensorType(shape, x.dtype)
        if isinstance(excess := result.size - x.size, int) and excess:
            raise GraphError(f"cannot reshape {x} to {list(shape)}")
        return result

    def conditions(self, x: TensorType, *, shape: Shape) -> Iterable[Dim]:
        return dims.product(shape) - x.size, x.size - dims.product(shape), *shape

    def evaluate(self, x: Array, *, shape: tuple[int, ...]) -> Array:
        return x.reshape(shape)

    def samples(self) -> Iterable[Sample]:
        return Sample(floats(6, 35), (10, -1, 7)), Sample(ints(1, 1), ()), Sample(floats(0, 3), (3, 0))


class Transpose(Op):
    """Axis i of the result is axis `axes[i]` of the operand."""

    def __call__(self, x: Value, axes: Iterable[int]) -> Value:
        order = tuple(axis_of(axis, x.rank) for axis in axes)
        return x if order == tuple(range(x.rank)) else current().emit(self, [x], axes=order)[0]

    def infer(self, x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
        if sorted(axes) != list(range(x.rank)):
            raise GraphError(f"{list(axes)} is not an order of the axes of {x}")
        return TensorType([x.shape[axis] for axis in axes], x.dtype)

    def evaluate(self, x: Array, *, axes: tuple[int, ...]) -> Array:
        return x.transpose(axes)

    def samples(self) -> Iterable[Sample]:
        return Sample(floats(37, 19), (1, 0)), Sample(floats(2, 17, 3, 5), (0, 2, 3, 1)), Sample(bools(3, 33), (1, 0))


class Broadcast(Op):
    """Repeats along new leading axes and axes of size 1."""

    def __call__(self, x: Value, shape: Iterable[Any]) -> Value:
        target = as_shape(shape)
        if x.rank <= len(target):
            x = relabel(x, [1 if have == 1 else want for have, want in zip(x.shape, target[len(target) - x.rank :])])
        return x if target == x.shape else current().emit(self, [x], shape=target)[0]

    def infer(self, x: TensorType, *, shape: Shape) -> TensorType:
        if x.rank > len(shape) or any(have not in (1, want) for have, want in zip(x.shape[::-1], shape[::-1])):
            raise GraphError(f"cannot broadcast {x} to {list(shape)}")
        return TensorType(shape, x.dtype)

    def conditions(self, x: TensorType, *, shape: Shape) -> Iterable[Dim]:
        return shape

    def evaluate(self, x: Array, *, shape: tuple[int, ...]) -> Array:
        return np.broadcast_to(x, shape)

    def samples(self) -> Iterable[Sample]:
        return Sample(floats(3, 1), (2, 3, 19)), Sample(floats(), (5,)), Sample(ints(17), (0, 17))


class Slice(Op):
    """On each axis, `sizes` elements from `starts`, `steps` apart. A step may be negative."""

    def __call__(
        self, x: Value, starts: Iterable[Any], sizes: Iterable[Any], steps: Iterable[int] | None = None
    ) -> Value:
        attrs = {"starts": as_shape(starts), "sizes": as_shape(sizes), "steps": as_shape(steps or [1] * x.rank)}
        if attrs == {"starts": (0,) * x.rank, "sizes": x.shape, "steps": (1,) * x.rank}:
            return x
        return current().emit(self, [x], **attrs)[0]

    def infer(self, x: TensorType, *, starts: Shape, sizes: Shape, steps: tuple[int, ...]) -> TensorType:
        if not len(starts) == len(sizes) == len(steps) == x.rank or 0 in steps:
            raise GraphError(f"a slice of {x} needs a start, a size and a step other than 0 for each axis")
        return TensorType(sizes, x.dtype)

    def conditions(self, x: TensorType, *, starts: Shape, sizes: Shape, steps: tuple[int, ...]) -> Iterable[Dim]:
        for extent, start, size, step in zip(x.shape, starts, sizes, steps):
            first, last = (start, start + (size - 1) * step)[:: 1 if step > 0 else -1]
            yield size
            # An empty slice may start anywhere.
            for margin in (first, extent - 1 - last):
                if not dims.proves(margin) and not dims.proves(size * margin):
                    yield dims.maximum(margin, -size)

    def evaluate(self, x: Array, *, starts: Sequence[int], sizes: Sequence[int], steps: Sequence[int]) -> Array:
        tail = x[(*(builtins.slice(start, None, step) for start, step in zip(starts, steps)), ...)]
        return tail[(*(builtins.slice(size) for size in sizes), ...)]

    def samples(self) -> Iterable[Sample]:
        yield Sample(floats(5, 40), (1, 3), (3, 33))
        yield Sample(floats(7, 41), (6, 1), (3, 20), (-2, 2))
        yield Sample(ints(35), (34,), (35,), (-1,))


class Concat(Op):
    _starts: WeakKeyDictionary[Node, list[Dim]] = WeakKeyDictionary()

    def __call__(self, xs: Sequence[Value], axis: int) -> Value:
        if not xs or any(x.rank != xs[0].rank for x in xs):
            raise GraphError(f"concat needs operands of one rank, not {[x.type for x in xs]}")
        axis = axis_of(axis, xs[0].rank)
        problem = f"cannot join {xs[0].type} with {xs[-1].type if len(xs) == 2 else 'the others'} along axis {axis}"
        shape = xs[0].shape
        for x in xs[1:]:
            shape = tuple(
                a if at == axis else same_size(a, b, problem) for at, (a, b) in enumerate(zip(shape, x.shape))
            )
        xs = [relabel(x, (*shape[:axis], x.shape[axis], *shape[axis + 1 :])) for x in xs]
        return xs[0] if len(xs) == 1 else current().emit(self, xs, axis=axis)[0]

    def infer(self, *xs: TensorType, axis: int) -> TensorType:
        if len({(x.shape[:axis], x.shape[axis + 1 :]) for x in xs}) != 1:
            raise GraphError(f"cannot join {list(xs)} along axis {axis}")
        shape = list(xs[0].shape)
        shape[axis] = sum((x.shape[axis] for x in xs), start=0)
        return TensorType(shape, common_dtype(self, xs, DTYPES))

    def evaluate(self, *xs: Array, axis: int) -> Array:
        return np.concatenate(xs, axis)

    def starts(self, node: Node) -> Sequence[Dim]:
        """Where each piece begins along the axis. It is remembered, since a node may be asked once for each piece."""
        if node not in self._starts:
            self._starts[node] = [0, *itertools.accumulate(x.shape[node.attrs["axis"]] for x in node.inputs[:-1])]
        return self._starts[node]

    def samples(self) -> Iterable[Sample]:
        yield Sample([floats(3, 5), floats(3, 0), floats(3, 18)], 1)
        yield Sample([ints(n, 4) for n in range(1, 7)], 0)


class Pad(Op):
    """Adds `(before, after)` copies of a scalar on each axis. In a call, a negative amount crops."""

    def __call__(self, x: Value, pads: Iterable[Iterable[Any]], fill: Any = 0) -> Value:
        pairs = tuple(as_shape(pair) for pair in pads)
        if len(pairs) != x.rank:
            raise GraphError(f"padding {x.type} needs {x.rank} pairs, not {len(pairs)}")
        cuts = [[dims.maximum(-amount, 0) for amount in pair] for pair in pairs]
        x = slice(x, [cut[0] for cut in cuts], [size - cut[0] - cut[1] for size, cut in zip(x.shape, cuts)])
        pairs = tuple(tuple(dims.maximum(amount, 0) for amount in pair) for pair in pairs)
        if all(pair == (0, 0) for pair in pairs):
            return x
        fill = reshape(fill, ()) if isinstance(fill, Value) else constant(fill, x.dtype)
        return current().emit(self, [x, fill], pads=pairs)[0]

    def infer(self, x: TensorType, fill: TensorType, *, pads: tuple[tuple[Dim, Dim], ...]) -> TensorType:
        shape = [before + size + after for size, (before, after) in zip(x.shape, pads, strict=True)]
        return TensorType(shape, common_dtype(self, (x, fill), DTYPES))

    def evaluate(self, x: Array, fill: Array, *, pads: Sequence[tuple[int, int]]) -> Array:
        result = np.full([before + size + after for size, (before, after) in zip(x.shape, pads)], fill, x.dtype)
        result[tuple(builtins.slice(before, before + size) for size, (before, _) in zip(x.shape, pads))] = x
        return result

    def samples(self) -> Iterable[Sample]:
        return Sample(floats(3, 17), ((1, 0), (2, 19)), 1.5), Sample(ints(4, 5), ((-1, 2), (3, -2)))


reshape = Reshape("reshape")
transpose = Transpose("transpose")
broadcast = Broadcast("broadcast")
slice = Slice("slice")
concat = Concat("concat")
pad = Pad("pad")


def relabel(x: Value, shape: Sequence[Dim]) -> Value:
    """`x` with its sizes written as in `shape`, to which they must be equal."""
    for have, want in zip(x.shape, shape, strict=True):
        if have != want:
            same_size(have, want, f"{x.type} does not match the shape {list(shape)}")
    return slice(x, [0] * x.rank, shape)


def broadcast_shape(*shapes: Sequence[Dim]) -> Shape:
    """NumPy's broadcasting. A variable size never stretches: it must equal the size it meets."""
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for at, size in enumerate(shape, len(result) - len(shape)):
            if result[at] == 1:
                result[at] = size
            elif size not in (1, result[at]):
                problem = f"the shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast"
                result[at] = same_size(result[at], size, problem)
    return tuple(result)


def narrow(x: Value, axis: int, start: Dim, size: Dim, step: int = 1) -> Value:
    """A slice of one axis."""
    axis = axis_of(axis, x.rank)

    def on_axis(value: Any, others: Sequence[Any]) -> list[Any]:
        return [*others[:axis], value, *others[axis + 1 :]]

    return slice(x, on_axis(start, [0] * x.rank), on_axis(size, x.shape), on_axis(step, [1] * x.rank))


# Sources write "to the end" as the largest int32, or as a number that no axis reaches.
_INT32_ENDS, _ENDLESS = (2**31 - 1, 1 - 2**31, -(2**31)), 2**56


def slice_range(x: Value, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> Value:
    """Python's `start:stop:step` on one axis: negative bounds count from the end, and bounds are clamped."""
    if step == 0:
        raise GraphError("a slice's step is 0")
    extent = x.shape[axis_of(axis, x.rank)]
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def resolve(bound: Dim | None, default: Dim) -> Dim:
        if bound is None:
            return default
        if isinstance(bound, int) and (abs(bound) >= _ENDLESS or bound in _INT32_ENDS) and not isinstance(extent, int):
            if bound in _INT32_ENDS:
                current().require(2**31 - 2 - extent, f"a slice bound of {bound} is ambiguous on so long an axis")
            return high if bound > 0 else low
        if dims.proves(bound):
            return dims.minimum(bound, high)
        if dims.proves(-bound - 1):
            return dims.maximum(bound + extent, low)
        is_negative = dims.minimum(dims.maximum(-bound, 0), 1)
        return dims.minimum(dims.maximum(bound + extent * is_negative, low), high)

    first, end = resolve(start, low if step > 0 else high), resolve(stop, high if step > 0 else low)
    span = end - first if step > 0 else first - end
    if abs(step) >= _ENDLESS:  # it takes one element at most, and would overflow an index
        span, step = dims.minimum(span, 1), 1
    size = dims.maximum(dims.ceil_div(span, abs(step)), 0)
    return narrow(x, axis, first if size != 0 else 0, size, step)


def split(x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    starts: list[Dim] = [0]
    for size in sizes:
        starts.append(starts[-1] + size)
    same_size(starts[-1], x.shape[axis_of(axis, x.rank)], f"cannot split axis {axis} of {x.type} into {list(sizes)}")
    return [narrow(x, axis, start, size) for start, size in zip(starts, sizes)]


def flip(x: Value, axes: int | Iterable[int]) -> Value:
    for axis in axes_of(axes, x.rank):
        x = narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


def unsqueeze(x: Value, axes: int | Iterable[int]) -> Value:
    """Inserts sizes of 1, so that they stand at `axes` of the result."""
    listed = list(axes) if isinstance(axes, Iterable) else [axes]
    shape = list(x.shape)
    for axis in axes_of(listed, x.rank + len(listed)):
        shape.insert(axis, 1)
    return reshape(x, shape)


def squeeze(x: Value, axes: int | Iterable[int]) -> Value:
    gone = axes_of(axes, x.rank)
    x = relabel(x, [1 if axis in gone else size for axis, size in enumerate(x.shape)])
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


def merge_axes(x: Value, axis: int) -> Value:
    """Joins `axis` and the next."""
    return reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


def stack(xs: Sequence[Value], axis: int) -> Value:
    return concat([unsqueeze(x, axis) for x in xs], axis)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != axis_of(source, x.rank)]
    order.insert(axis_of(destination, x.rank), source)
    return transpose(x, order)


def swap_axes(x: Value, a: int = -2, b: int = -1) -> Value:
    order = list(range(x.rank))
    a, b = axis_of(a, x.rank), axis_of(b, x.rank)
    order[a], order[b] = b, a
    return transpose(x, order)


def tile(x: Value, repeats: Sequence[Dim]) -> Value:
    """NumPy's `tile`."""
    rank = max(x.rank, len(repeats))
    pairs = list(zip([1] * (rank - len(repeats)) + list(repeats), [1] * (rank - x.rank) + list(x.shape)))
    spread = reshape(x, [n for _, size in pairs for n in (1, size)])
    return reshape(broadcast(spread, [n for pair in pairs for n in pair]), [count * size for count, size in pairs])
