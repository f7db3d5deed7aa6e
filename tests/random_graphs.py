"""Seeded random graphs that mix all the primitives, on awkward shapes.

Values stay near 1 in size, and what is discontinuous (comparing, rounding, ranking) sees only values that no
arithmetic has touched. So any correct evaluation agrees with any other within `assert_close(..., 1e-4)`.
"""

import itertools
import math
import random

import numpy as np

from graphweld import ops
from graphweld.interpreter import interpret
from graphweld.ir import Builder, TensorType, dims, symbol
from graphweld.ir.types import BF16, F16, F32, F64, I8, I32, I64
from tests.graphs import finish

SMALL = (1, 1, 2, 3, 4, 5, 7)
WIDE = (8, 9, 13, 15, 16, 17, 31, 32, 33, 63, 64, 65, 67)
MOST_ELEMENTS = 30_000


def random_graph(seed, *, symbolic=None, control=None, dtype=None):
    """A graph, and arrays for its inputs. The seed decides whatever the options leave open."""
    for attempt in itertools.count():
        with Builder() as builder:
            maker = _Maker(builder, seed, attempt, symbolic, control, dtype)
            graph = finish(builder, maker.outputs())
        if all(map(_is_well_scaled, interpret(graph, *maker.arrays))):
            return graph, maker.arrays


def _is_well_scaled(array):
    """An output that is small throughout may be what cancellation left, with few correct digits."""
    return not array.size or array.dtype.kind in "biu" or 0.1 < np.abs(array.astype(F64)).max() < 100


class _Maker:
    def __init__(self, builder, seed, attempt, symbolic, control, dtype):
        self.builder, self.arrays, self.sizes = builder, [], {}
        options = random.Random(seed)
        drawn = options.random() < 0.25, options.random() < 0.25, options.choice([F32] * 8 + [F16, F64])
        self.symbolic, self.control, self.dtype = (
            chosen if given is None else given for chosen, given in zip(drawn, (symbolic, control, dtype))
        )
        self.random, self.numbers = random.Random(f"{seed} {attempt}"), np.random.default_rng([seed, attempt])
        self.pick, self.between = self.random.choice, self.random.randint
        self.exact = []  # inputs, and views of them
        self.extras = []  # outputs that no step takes further
        self.nesting = 0
        self.pool = [self.input(self.shape(first=True))]

    def outputs(self):
        self.grow(self.between(2, 12))
        if self.control:
            self.pool.append(self.pick([self.branch, self.scan, self.while_loop])(self.pool[-1]))
            self.grow(self.between(0, 3))
        return [self.pool[-1], *self.random.sample(self.pool, self.between(0, 2)), *self.extras]

    def grow(self, count):
        """Adds steps, mostly in a chain. A step that does not suit its operand returns None."""
        steps = [self.unary] * 3 + [self.binary] * 4 + [self.view] * 4 + [self.matmul] * 3 + [self.conv] * 4
        steps += [self.concat, self.pad, self.gather, self.scatter, self.reduce, self.reduce, self.normalise]
        steps += [self.window, self.gates, self.discontinuous, self.integers, self.affine, self.attention]
        steps += [self.branch, self.scan, self.data_dependent_size] if self.control and self.nesting < 2 else []
        goal = len(self.pool) + count
        while len(self.pool) < goal:
            x = self.pool[-1] if self.chance(0.7) else self.pick(self.pool)
            y = self.pick(steps)(x)
            if y is not None and y.rank <= 5 and self.actual(y.type.size) <= MOST_ELEMENTS:
                self.pool.append(y)

    # Shapes and operands

    def chance(self, probability):
        return self.random.random() < probability

    def actual(self, size):
        return dims.substitute(size, self.sizes)

    def shape(self, first=False):
        rank = self.pick([1, 2, 2, 3, 3, 4, 4, 4])
        shape = [self.pick(SMALL) for _ in range(rank)]
        for axis in self.random.sample(range(rank), min(rank, self.between(1, 2))):
            shape[axis] = self.pick(WIDE if math.prod(shape) < 150 else SMALL)
        if self.chance(0.04):
            shape[self.between(0, rank - 1)] = 0
        if first and self.symbolic:
            for name, axis in {"n": 0, "m": rank - 1}.items():
                if isinstance(shape[axis], int) and (name == "n" or self.chance(0.3)):
                    self.sizes[name], shape[axis] = shape[axis], symbol(name)
        return shape

    def parameter(self, array, shape):
        self.arrays.append(array)
        return self.builder.parameter(TensorType(shape, array.dtype))

    def draw(self, shape, scale=1.0):
        return np.asarray(self.numbers.standard_normal([self.actual(size) for size in shape]) * scale)

    def input(self, shape, scale=1.0):
        value = self.parameter(self.draw(shape, scale).astype(self.dtype), shape)
        self.exact.append(value)
        return value

    def weight(self, shape, scale=1.0):
        """A constant, sometimes stored in 16 bits, or an input."""
        if not TensorType(shape).is_static or self.chance(0.3):
            return self.input(shape, scale)
        stored = self.pick([F16, BF16]) if self.dtype == F32 and self.chance(0.2) else self.dtype
        return ops.cast(ops.constant(self.draw(shape, scale).astype(stored)), self.dtype)

    def partner(self, x):
        """Something that broadcasts to `x`."""
        alike = [value for value in self.pool if value.shape == x.shape and value is not x]
        if alike and self.chance(0.6):
            return self.pick(alike)
        return self.weight([size if self.chance(0.6) else 1 for size in x.shape[self.between(0, x.rank) :]])

    def axis(self, x, least=0):
        """An axis of a fixed size that is at least `least`, or None."""
        axes = [at for at, size in enumerate(x.shape) if isinstance(size, int) and size >= least]
        return self.pick(axes) if axes else None

    def indices(self, shape, size):
        array = np.asarray(self.numbers.integers(0, size, shape), self.pick([I32, I64]))
        return self.parameter(array, shape) if self.chance(0.6) else ops.constant(array)

    # Steps

    def unary(self, x):
        smooth = [ops.tanh, ops.sigmoid, ops.erf, ops.erfc, ops.sin, ops.cos, ops.neg, ops.abs, ops.gelu]
        guarded = [
            lambda x: ops.exp(ops.minimum(x, 1)),
            lambda x: ops.expm1(-ops.abs(x)),
            lambda x: ops.log(x * x + 0.5),
            lambda x: ops.log1p(ops.abs(x)),
            lambda x: ops.sqrt(ops.abs(x) + 0.25),
            lambda x: ops.pow(ops.tanh(x), self.pick([2, 3])),
            lambda x: ops.pow(ops.abs(x) + 0.5, self.pick([-1, 0.7])),
            lambda x: x * ops.sigmoid(x),
            lambda x: x * self.pick([1, 0.5, -1]) + self.pick([0, 0.25]),
            lambda x: x / self.pick([1, 2, 3]),
        ]
        return self.pick([ops.relu] * 5 + smooth + guarded)(x)

    def binary(self, x):
        functions = [ops.add, ops.add, ops.sub, ops.maximum, ops.minimum, lambda a, b: a * ops.tanh(b)]
        functions += [lambda a, b: a / (ops.abs(b) + 1), lambda a, b: ops.atan2(a, ops.abs(b) + 1)]
        return self.pick(functions)(*self.random.sample([x, self.partner(x)], 2))

    def affine(self, x, axis=None):
        axis = self.axis(x) if axis is None else axis
        if axis is None:
            return None
        for _ in range(self.between(1, 3)):
            shape = [self.pick([x.shape[axis]] * 3 + [1])] + [1] * (x.rank - 1 - axis)
            c = ops.constant(self.numbers.uniform(0.6, 1.4, shape) * self.pick([1, -1]), self.dtype)
            x = self.pick([ops.add, ops.sub, ops.mul, ops.div, lambda x, c: c - x])(x, c)
        return x

    def view(self, x):
        y = self.pick([self.transpose, self.reshape, self.slice, self.slice, self.broadcast])(x)
        if y is not None and x in self.exact and not self.nesting and self.actual(y.type.size) <= MOST_ELEMENTS:
            self.exact.append(y)
        return y

    def transpose(self, x):
        return ops.transpose(x, self.random.sample(range(x.rank), x.rank))

    def reshape(self, x):
        shape, at = list(x.shape), self.between(0, x.rank)
        if at + 1 < x.rank:
            shape[at : at + 2] = [shape[at] * shape[at + 1]]
        at = self.between(0, len(shape))
        if at < len(shape) and isinstance(shape[at], int) and self.chance(0.7):
            factor = self.pick([n for n in range(1, 20) if shape[at] % n == 0])
            shape[at : at + 1] = self.random.sample([factor, shape[at] // factor], 2)
        return ops.reshape(x, shape)

    def slice(self, x):
        if not x.rank:
            return None
        axis = self.between(0, x.rank - 1)
        if self.chance(0.15):
            return ops.flip(x, axis)
        size = self.actual(x.shape[axis])
        start, stop = self.between(0, size // 2), self.pick([None, -1, self.between(size // 2 + 1, size + 1)])
        return ops.slice_range(x, axis, start, stop if size > 2 else None, self.pick([1, 1, 1, 2, 3]))

    def broadcast(self, x):
        x = ops.unsqueeze(x, self.between(0, x.rank))
        return ops.broadcast(x, [self.pick(SMALL) if size == 1 else size for size in x.shape])

    def concat(self, x):
        if not x.rank:
            return None
        axis = self.between(0, x.rank - 1)
        other = self.weight([self.pick((0, *SMALL)) if at == axis else size for at, size in enumerate(x.shape)])
        pieces = [x, other, self.unary(x), ops.broadcast(self.partner(x), x.shape)]
        return ops.concat(self.random.sample(pieces, self.between(2, 4)), axis)

    def pad(self, x):
        pads = [(self.between(0, 2), self.between(0, 2)) if self.chance(0.5) else (0, 0) for _ in x.shape]
        return ops.pad(x, pads, self.pick([0, 0, -1.5]))

    def gather(self, x):
        axis = self.axis(x, least=1)
        if axis is None:
            return None
        size = x.shape[axis]
        if self.chance(0.2):
            return ops.take(x, ops.constant(np.arange(size)[:: self.pick([2, -1, 3])]), axis)
        if x.type.is_static and self.chance(0.3):
            return ops.take_along(x, self.indices(x.shape, size), axis)
        return ops.take(x, self.indices([self.pick(SMALL) for _ in range(self.between(0, 2))], size), axis)

    def scatter(self, x):
        if not x.rank or not isinstance(x.shape[0], int) or not x.shape[0]:
            return None
        count = self.pick(SMALL)
        updates = self.weight([count, *x.shape[1:]])
        return ops.scatter(x, [self.indices([count], x.shape[0])], updates, self.pick(["set", "sum", "max", "min"]))

    def reduce(self, x):
        if not x.rank:
            return None
        axes = self.random.sample(range(x.rank), self.pick([1, 1, self.between(1, x.rank)]))
        count = math.prod(self.actual(x.shape[axis]) for axis in axes)
        kind = self.pick(["sum", "mean", "max", "min", "prod", "running"]) if count else "sum"
        if kind == "running":
            y = ops.cumulate(ops.tanh(x), self.pick(["sum", "max", "min"]), axes[0])
            return y * self.actual(x.shape[axes[0]]) ** -0.5
        keep = self.chance(0.6)
        if kind == "mean":
            y = ops.mean(x, axes=axes, keepdims=keep)
        elif kind == "prod":
            y = ops.reduce(ops.tanh(x), kind, axes, keep) if count < 8 else None
        else:
            y = ops.reduce(x, kind, axes, keep)
            y = y * (1 / max(count, 1)) if kind == "sum" else y
        return x - y if y is not None and keep and self.chance(0.5) else y

    def normalise(self, x):
        if not x.rank:
            return None
        axis = self.pick([x.rank - 1, self.between(0, x.rank - 1)])
        shape = x.shape[axis:]
        choices = [
            lambda: ops.softmax(x, axis=axis),
            lambda: ops.log_softmax(x, axis=axis) * 0.25,
            lambda: ops.layer_norm(x, self.weight(shape), self.weight(shape), axes=range(axis, x.rank), epsilon=0.1),
            lambda: self.batch_norm(x, axis),
        ]
        return self.pick(choices)()

    def batch_norm(self, x, axis):
        if not isinstance(x.shape[axis], int):
            return None
        vectors = [ops.constant(self.numbers.uniform(0.5, 1.5, x.shape[axis]), self.dtype) for _ in range(4)]
        return ops.batch_norm(x, *vectors, axis=axis)

    def epilogue(self, y, axis):
        y = self.pick([y, y, self.affine(y, axis), self.batch_norm(y, axis)])
        return self.pick([y, ops.relu(y), ops.tanh(y)])

    def siblings(self, make, axis):
        """One product, or two that share their input."""
        parts = [self.epilogue(make(), axis) for _ in range(self.pick([1, 1, 2]))]
        return ops.concat(parts, axis) if len(parts) == 1 or self.chance(0.5) else self.keep(*parts)

    def keep(self, result, other):
        self.extras += [] if self.nesting else [other]
        return result

    def matmul(self, x):
        if x.rank < 2 or self.actual(x.shape[-1]) > 600 or self.actual(dims.product(x.shape[:-1])) > 450:
            return None
        depth, scale = x.shape[-1], max(self.actual(x.shape[-1]), 1) ** -0.5

        def make():
            width = self.pick(SMALL + WIDE)
            if self.chance(0.4):
                return ops.linear(x, self.weight([width, depth], scale), self.pick([None, self.weight([width])]))
            return x @ self.weight([*(x.shape[:-2] if self.chance(0.2) else ()), depth, width], scale)

        return self.siblings(make, x.rank - 1)

    def attention(self, x):
        if x.rank < 2 or self.actual(dims.product(x.shape[:-1]) * x.shape[-2]) > MOST_ELEMENTS:
            return None
        scores = ops.tanh(x) @ ops.swap_axes(ops.sin(x)) * max(self.actual(x.shape[-1]), 1) ** -0.5
        return ops.softmax(scores) @ x

    def geometry(self, x):
        """Sizes, strides, pads and dilations of a window that fits, and never lies wholly in the padding."""
        fields = []
        for extent in map(self.actual, x.shape[2:]):
            size = self.pick([1, 3, 3, 2, 5 if x.rank < 5 else 1])
            dilation = 2 if extent > 2 * size and self.chance(0.2) else 1
            pads = self.pick([(size // 2, size // 2), (0, 0), (0, size - 1)]) if extent >= size else (size // 2,) * 2
            fields.append((size, self.pick([1, 1, 2]), pads, dilation))
        return zip(*fields)

    def is_image(self, x):
        return x.rank > 2 and isinstance(x.shape[1], int) and all(self.actual(size) for size in x.shape[1:])

    def conv(self, x):
        if not self.is_image(x) or x.shape[1] > 140 or self.actual(x.type.size) // x.shape[1] > 1200:
            return None
        sizes, strides, pads, dilations = self.geometry(x)
        channels = x.shape[1]
        groups = self.pick([1, 1, 1, channels, self.pick([n for n in (1, 2, 3, 4) if channels % n == 0])])
        if self.chance(0.2):
            x, pads = ops.pad(x, [(0, 0), (0, 0), *pads]), None

        def make():
            shape = [groups * self.pick(SMALL + WIDE if groups == 1 else (1, 1, 2, 3)), channels // groups, *sizes]
            return ops.conv(x, self.weight(shape, math.prod(shape[1:]) ** -0.5), strides, pads, dilations, groups)

        return self.siblings(make, 1)

    def window(self, x):
        if not self.is_image(x):
            return None
        sizes, *geometry = self.geometry(x)
        if self.chance(0.5):
            return ops.pool(x, "max", sizes, *geometry)
        return ops.pool(x, "sum", sizes, *geometry) / math.prod(sizes)

    def gates(self, x):
        axis = self.axis(x, least=3)
        if axis is None:
            return None
        third = x.shape[axis] // 3
        a, b, c = (ops.narrow(x, axis, at * third, third) for at in range(3))
        return self.keep(ops.sigmoid(a) * ops.tanh(b) + c, ops.cos(b))

    def discontinuous(self, _):
        x = self.pick(self.exact)
        if not x.rank or not self.actual(x.type.size):
            return None
        axis = self.between(0, x.rank - 1)
        compare = self.pick([ops.less, ops.less_equal, ops.equal, ops.not_equal])
        choices = [
            lambda: self.pick([ops.floor, ops.ceil, ops.trunc, ops.round])(x),
            lambda: ops.rem(x, 0.75),
            lambda: ops.cast(ops.cast(x, self.pick([F16, BF16, I32])), self.dtype),
            lambda: ops.select(compare(x, ops.flip(x, axis)) | (x > 1), self.partner(x), x),
            lambda: self.keep(*ops.top_k(x, self.between(1, self.actual(x.shape[axis])), axis, self.chance(0.5))),
            lambda: self.keep(x, ops.arg_reduce(x, self.pick(["max", "min"]), axis)),
            lambda: self.keep(x, ops.reduce(~(x > 0.5) & (x > -2), self.pick(["max", "min"]), axis)),
        ]
        return self.pick(choices)()

    def integers(self, x):
        if not x.rank:
            return None
        dtype = self.pick([I8, I32, I64])
        a = ops.cast(ops.positions(x.shape, self.between(0, x.rank - 1)), dtype)
        b = ops.cast(self.indices([], 3), dtype) + 1
        functions = [ops.add, ops.mul, ops.div, ops.rem, ops.bit_and, ops.bit_xor, ops.shift_left, ops.shift_right]
        return x + ops.cast(ops.rem(self.pick(functions)(a, b), 5), self.dtype) * 0.25

    def data_dependent_size(self, x):
        """Averages a number of rows that an input gives."""
        axis = self.axis(x, least=1)
        if axis is None:
            return None
        count = ops.define_size(self.indices([], x.shape[axis] + 1), x.shape[axis])
        return ops.reduce(ops.tanh(ops.narrow(x, axis, 0, count)), "sum", axis) / x.shape[axis]

    def body(self, x, *others):
        """A few steps in a nested region, which end in a value like `x`."""
        outer, self.pool = self.pool, [*self.pool[-3:], *others, x]
        self.nesting += 1
        self.grow(self.between(1, 4))
        y = self.pool[-1]
        if y.shape != x.shape:
            y = x + ops.reduce(y, "sum") * (1 / max(self.actual(y.type.size), 1))
        self.pool = outer
        self.nesting -= 1
        return ops.tanh(y) * 0.5 + x * 0.5

    def branch(self, x):
        return ops.branch(self.indices([], 2) > 0, lambda: [self.body(x)], lambda: [self.body(x)])[0]

    def scan(self, x):
        if not x.rank or self.actual(x.shape[0]) > 9:
            x = ops.broadcast(x, (self.between(0, 3), *x.shape))

        def step(number, carried, rows):
            state = self.body(carried[0] + rows[0] * 0.5, rows[0])
            return [state, carried[1] * 0.5], [state + ops.cast(number, self.dtype) * 0.1]

        initial = [self.weight(x.shape[1:]), self.weight([])]
        (final, _), (stack,) = ops.scan(step, x.shape[0], initial, [x], reverse=self.chance(0.3))
        return self.pick([final, stack, stack + final])

    def while_loop(self, x):
        count = ops.cast(self.indices([], 4), I64)

        def step(number, carried):
            state = self.body(carried[0])
            return number + 1 < count, [state], [state]

        (final,), (stack,) = ops.while_loop(step, count > 0, [x], limit=self.pick([None, 2, 5]))
        return self.keep(final, stack) if self.chance(0.5) else final
