"""One frame of a stream: outputs that feed inputs become writes to those inputs.

State that grows lives in a buffer of its greatest size, growing axis first, beside a count of the rows in use. The
graph sees a view of those rows, and a concat or a `write_cache` onto the state becomes an append to the buffer.
"""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from graphweld import ops
from graphweld.errors import GraphError, InputError, UnsupportedError
from graphweld.ir import Builder, Dim, Graph, Node, TensorType, Value, dims
from graphweld.ir.arguments import bound_margins
from graphweld.ir.copying import inline, sized
from graphweld.ir.nodes import with_sizes
from graphweld.ir.types import F32, I64, NARROW_FLOATS
from graphweld.ops.caches import write_cache
from graphweld.ops.operands import same_size
from graphweld.ops.state import from_zeros
from graphweld.passes.pipeline import optimize


def with_state(graph: Graph, state: Mapping[str, str], maximum: int | None = None) -> Graph:
    """The graph with each output in `state` written to its input, and no longer returned.

    The other inputs come first, in their order. All that follow are state, the graph's own too, and start as zeros.
    """
    check_state(graph.inputs, graph.outputs, graph.written, state, maximum)
    growing, graph = growing_axes(graph.inputs, graph.outputs, state), from_zeros(graph).exposed()
    graph = with_fixed_sizes(graph, _tied_sizes(graph, state, growing))
    if growing:
        graph = optimize(graph)  # which clears away what stands between the state and its concat
    inputs, count = graph.inputs, len(graph.output_names)
    others = [name for name in inputs if name not in state]
    with Builder() as builder:
        builder.reserve_symbols(graph.body)
        params = {name: builder.parameter(inputs[name]) for name in (*others, *state) if name not in growing}
        growth = _Growth(builder, graph, state, growing, maximum or 0)
        arguments = [
            growth.view(name) if name in growing else ops.relabel(params[name], with_sizes(type.shape, growth.sizes))
            for name, type in inputs.items()
        ]
        results = inline(graph.body, arguments, growth.visit)
        outputs = dict(zip(graph.output_names, results))
        updates = dict(zip(graph.written, results[count:]))
        updates |= {name: outputs[output] for name, output in state.items() if name not in growing}
        writes = {name: _fitted(name, value, inputs[name]) for name, value in updates.items()} | growth.writes(outputs)
        kept = {name: value for name, value in outputs.items() if name not in state.values()}
        body = builder.finish([*kept.values(), *writes.values()]).pruned()
    names = (*params, *growth.params)
    return replace(graph, body=body, input_names=names, output_names=tuple(kept), written=tuple(writes))


def check_state(
    inputs: Mapping[str, TensorType],
    outputs: Mapping[str, TensorType],
    written: Collection[str],
    state: Any,
    limit: Any,
) -> None:
    """Refuses a `state` or a `maximum` that does not suit a graph with this signature."""
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for pair in state.items() for name in pair):
        raise InputError(f"state cannot be {state!r}", remedy="Pass a mapping of names: {input: output}.")
    for name, output in state.items():
        for side, known, given in (("input", inputs, name), ("output", outputs, output)):
            if given not in known:
                close = difflib.get_close_matches(given, known) or list(known)
                raise InputError(f"the model has no {side} {given!r}", remedy=f"Its {side}s include {close}.")
        if name in written:
            raise InputError(f"the model already writes to input {name!r}", remedy="Leave it out of `state`.")
        shapes = inputs[name].shape, outputs[output].shape
        if len(shapes[0]) != len(shapes[1]) or any(_clash(a, b) for a, b in zip(*shapes)):
            raise _misfit(name, outputs[output], inputs[name])
    if limit is not None and (isinstance(limit, bool) or not isinstance(limit, Integral) or int(limit) < 1):
        raise InputError(f"maximum cannot be {limit!r}", remedy="Pass a whole number of at least 1.")
    if limit is None and (growing := growing_axes(inputs, outputs, state)):
        name, axis = next(iter(growing.items()))
        raise InputError(
            f"state {name!r} grows along axis {axis}, from {inputs[name]} to {outputs[state[name]]}",
            remedy="Declare the most that axis may hold: model.stream(state, maximum=N).",
        )


def growing_axes(
    inputs: Mapping[str, TensorType], outputs: Mapping[str, TensorType], state: Mapping[str, str]
) -> dict[str, int]:
    """The states that have an axis whose new size is a function of its old one."""
    found: dict[str, int] = {}
    for name, output in state.items():
        pairs = enumerate(zip(inputs[name].shape, outputs[output].shape))
        axes = [
            at for at, (old, new) in pairs if old != new and dims.symbols(old) & dims.symbols(_unbroadcast(old, new))
        ]
        if len(axes) > 1 or (axes and not dims.as_symbol(inputs[name].shape[axes[0]])):
            raise UnsupportedError(
                f"state {name!r} goes from {inputs[name]} to {outputs[output]}",
                remedy="Let it grow along one axis whose size is a plain name, and fix the others with shapes=.",
            )
        if axes:
            found[name] = axes[0]
    return found


def with_fixed_sizes(graph: Graph, sizes: Mapping[str, Dim]) -> Graph:
    """The graph with the named symbols replaced."""
    if not sizes:
        return graph
    with Builder() as builder:
        params = [builder.parameter(with_sizes(type, sizes)) for type in graph.parameters.values()]
        return replace(graph, body=builder.finish(inline(graph.body, params, sized(sizes))))


def _unbroadcast(old: Dim, new: Dim) -> Dim:
    """The size that a state's own is broadcast with, as a batch under another name is. Otherwise `new`."""
    other = dims.substitute(new, dict.fromkeys(dims.symbols(old), 1))
    return other if dims.as_symbol(other) and new == dims.minimum(dims.maximum(old, other), old * other) else new


def _clash(old: Dim, new: Dim) -> bool:
    return old != new and isinstance(old, int) and isinstance(new, int)


def _tied_sizes(graph: Graph, state: Mapping[str, str], growing: Mapping[str, int]) -> dict[str, Dim]:
    """The sizes that only the state names, such as an export's own name for its batch, in terms of the others."""
    inputs, outputs = graph.inputs, graph.outputs
    given = {s for name, type in inputs.items() if name not in state for size in type.shape for s in dims.symbols(size)}
    axes = [
        (old, new)
        for name, output in state.items()
        for axis, (old, new) in enumerate(zip(inputs[name].shape, outputs[output].shape))
        if axis != growing.get(name)
    ]
    own = {name for old, _ in axes for name in dims.symbols(old)} - given
    required = dict.fromkeys(node.attrs["condition"] for node in graph.body.nodes if node.op is ops.require)
    tied: dict[str, Dim] = {}
    for zero in [
        *(old - _unbroadcast(old, new) for old, new in axes),
        *(margin for margin in required if -margin in required),
    ]:
        match list(dims.symbols(zero := dims.substitute(zero, tied)) - given):
            case [name] if name in own and (slope := dims.coefficient(zero, name)) in (1, -1):
                tied[name] = dims.substitute(zero, {name: 0}) * (-1 if slope == 1 else 1)
    return tied


def _fitted(name: str, value: Value, type: TensorType) -> Value:
    try:
        return ops.cast(ops.relabel(value, type.shape), type.dtype)
    except GraphError:
        raise _misfit(name, value.type, type) from None


def _misfit(name: str, new: TensorType, old: TensorType) -> InputError:
    remedy = "Pair each input with the output that is its next value. For state that grows, leave that size variable."
    return InputError(f"state {name!r} is {old}, but its next value is {new}", remedy=remedy)


class _Growth:
    """The buffers and counts of the states that grow, as parameters of the graph being built."""

    def __init__(
        self, builder: Builder, graph: Graph, state: Mapping[str, str], axes: Mapping[str, int], maximum: int
    ) -> None:
        self._types, self._state, self._axes, self._maximum = graph.inputs, state, axes, int(maximum)
        self.params: dict[str, Value] = {}
        self.sizes: dict[str, Dim] = {}  # for the name of each growing size, the rows now in use
        self._counts: dict[str, str] = {}  # the same, but the state whose count holds them
        self._buffers: dict[str, Value] = {}  # those appended to
        self._joins: dict[Node, str] = {}
        olds, news = dict(zip(graph.input_names, graph.body.params)), dict(zip(graph.output_names, graph.body.results))
        for name, axis in axes.items():
            type, (size,) = self._types[name], dims.symbols(self._types[name].shape[axis])
            dtype = F32 if type.dtype in NARROW_FLOATS else type.dtype  # which kernels read in place
            shape = (self._maximum, *type.shape[:axis], *type.shape[axis + 1 :])
            self.params[name] = builder.parameter(TensorType(shape, dtype))
            if self._counts.setdefault(size, name) == name:
                self.params[_count_of(name)] = builder.parameter(TensorType((), I64))
            join = news[state[name]].made_by(ops.concat, write_cache)
            if join and _is_all_of(join.inputs[0], olds[name]) and join.attrs.get("axis", 2) == axis:
                self._joins[join] = name
        for size, name in self._counts.items():
            self.sizes[size] = ops.define_size(self.params[_count_of(name)], self._maximum)
            for margin in bound_margins(self._types[name].shape[axes[name]]):
                problem = f"state {name!r} starts empty and grows, but the model was exported for fewer sizes than that"
                ops.require(dims.substitute(margin, self.sizes), problem)
        self._copy = sized(self.sizes)

    def view(self, name: str) -> Value:
        """The state as the graph expects it."""
        return self._rows(name, self.params[name], self._used(name))

    def visit(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if (name := self._joins.get(node)) is None:
            return self._copy(node, inputs)
        if node.op is write_cache:
            length = dims.substitute(node.attrs["length"], self.sizes)
            self._buffers[name] = self._stored(name, inputs[1], inputs[2], length, "append")
        else:
            new = ops.concat(inputs[1:], self._axes[name])
            length = self._used(name) + new.shape[self._axes[name]]
            self._buffers[name] = self._stored(name, new, self._used(name), length, "append")
        return [self._rows(name, self._buffers[name], length)]

    def writes(self, outputs: Mapping[str, Value]) -> dict[str, Value]:
        """The new value of each parameter. State that is not appended to, such as a sliding window, is rewritten."""
        writes, lengths = {}, {name: outputs[self._state[name]].shape[axis] for name, axis in self._axes.items()}
        for name, axis in self._axes.items():
            (size,) = dims.symbols(self._types[name].shape[axis])
            first, new = self._counts[size], outputs[self._state[name]]
            same_size(lengths[name], lengths[first], f"states {first!r} and {name!r} grow differently")
            writes[name] = self._buffers.get(name) or self._stored(name, new, 0, lengths[name], "set")
            if first == name:
                writes[_count_of(name)] = ops.scalar(lengths[name], I64)
        return writes

    def _used(self, name: str) -> Dim:
        return dims.substitute(self._types[name].shape[self._axes[name]], self.sizes)

    def _rows(self, name: str, buffer: Value, count: Dim) -> Value:
        rows = ops.move_axis(ops.narrow(buffer, 0, 0, count), 0, self._axes[name])
        return ops.cast(rows, self._types[name].dtype)

    def _stored(self, name: str, value: Value, start: Dim | Value, end: Dim, kind: str) -> Value:
        """The buffer with new rows from `start`, which may differ between the items of a batch."""
        buffer, rows = self.params[name], ops.move_axis(value, self._axes[name], 0)
        count = rows.shape[0]
        problem = f"state {name!r} would outgrow its maximum of {self._maximum}: reset the stream, or declare more"
        ops.check(ops.scalar(end, I64) <= self._maximum, problem)
        rows = _fitted(name, rows, TensorType((count, *buffer.shape[1:]), self._types[name].dtype))
        if isinstance(start, Value):
            places = [ops.unsqueeze(ops.iota(count), 1) + start, ops.iota(start.shape[0])]
        else:
            places = [ops.iota(count) + start]
        return ops.scatter(buffer, places, ops.cast(rows, buffer.dtype), kind)


def _is_all_of(value: Value, whole: Value) -> bool:
    """A slice that only renamed a size is still there once that size is fixed."""
    view = value.made_by(ops.slice)
    if view and view.inputs[0].type == value.type and set(view.attrs["steps"]) == {1}:
        return _is_all_of(view.inputs[0], whole)
    return value is whole


def _count_of(name: str) -> str:
    return f"{name}.length"
