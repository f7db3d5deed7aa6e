"""A whole model: a region with named inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from graphweld.errors import InputError
from graphweld.ir import dims
from graphweld.ir.arguments import as_array
from graphweld.ir.builder import Builder, constant, missing
from graphweld.ir.copying import inline, sized
from graphweld.ir.nodes import Node, Region, Value, with_sizes
from graphweld.ir.printer import format_graph
from graphweld.ir.types import BOOL, FLOATS, I64, Array, Shape, TensorType

STAND_INS = "its weights are random stand-ins, so its answers mean nothing"  # a note, which every writer records


class StandIn(np.ndarray[Any, Any]):
    """An array of made-up values, which `bind` tells from real weights."""


class SourceChanged(Exception):
    """A graph's source cannot be read again, because its files are no longer what they were."""


class Outline(NamedTuple):
    """What is known of a complete graph before its body has been read."""

    parameters: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]
    weight_types: Mapping[str, TensorType]
    read: Callable[[], Region]


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A model as a pure function.

    The body's results are the outputs, followed by the new value of each input in `written`. Those of the written
    inputs that are `state` belong to the model and not to its caller, and have an initial value unless it is missing.
    """

    body: Region
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    written: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    stand_ins: frozenset[str] = frozenset()  # the weights that must be replaced for the note `STAND_INS` to go
    provenance: Literal["files", "memory", "code"] = "code"  # where its constants came from
    state: Mapping[str, Array | None] = field(default_factory=dict)
    labelled: tuple[str, ...] = ()  # the inputs whose variable sizes are only labels to the source
    # Reads the source again with other shapes for those inputs. A graph that is made from this one does not get it.
    reread: Callable[[Mapping[str, Shape]], Graph] | None = field(default=None, init=False)
    _outline: Outline | None = field(default=None, init=False)

    @classmethod
    def deferred(cls, outline: Outline, **fields: Any) -> Graph:
        """A graph from files, whose body is read when it is first used."""
        graph = cls(Region((), (), ()), provenance="files", **fields)
        del vars(graph)["body"]
        vars(graph)["_outline"] = outline
        return graph

    if not TYPE_CHECKING:  # or any attribute would pass for one of a graph

        def __getattr__(self, name: str) -> Any:
            if name == "body" and (outline := self._outline):
                vars(self).setdefault("body", outline.read())
                vars(self)["_outline"] = None
            return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        return {"body": self.body, **vars(self), "reread": None}

    def remember_source(self, reread: Callable[[Mapping[str, Shape]], Graph]) -> None:
        """For the loader, which has only just made this graph."""
        if self.labelled:
            vars(self)["reread"] = reread

    @property
    def is_deferred(self) -> bool:
        return self._outline is not None

    @property
    def parameters(self) -> dict[str, TensorType]:
        """The inputs and the state."""
        if outline := self._outline:
            return dict(outline.parameters)
        return {name: value.type for name, value in zip(self.input_names, self.body.params, strict=True)}

    @property
    def inputs(self) -> dict[str, TensorType]:
        return {name: type for name, type in self.parameters.items() if name not in self.state}

    @property
    def outputs(self) -> dict[str, TensorType]:
        if outline := self._outline:
            return dict(outline.outputs)
        return {name: value.type for name, value in zip(self.output_names, self.body.results)}

    @property
    def missing(self) -> dict[str, TensorType]:
        """The constants that the source names but does not contain, in its order."""
        if self._outline:
            return {}
        absent = {node.attrs["name"]: node.attrs["type"] for node in self.body.nodes if node.op is missing}
        return absent | {name: type for name, type in self.parameters.items() if self.state.get(name, ...) is None}

    @property
    def weights(self) -> dict[str, Array]:
        """The named constants that the graph contains, and the initial values of its state. They are read-only.

        A compressed weight is expanded for the caller. The graph itself holds only its parts.
        """
        arrays = {name: _elements(value, {}) for name, value in self._named.items()}
        return {name: _lent(array, name in self.stand_ins) for name, array in arrays.items()} | self.initial_state

    @property
    def initial_state(self) -> dict[str, Array]:
        return {name: _lent(array, name in self.stand_ins) for name, array in self.state.items() if array is not None}

    @property
    def weight_types(self) -> dict[str, TensorType]:
        """The types of `weights`, without the cost of expanding any."""
        if outline := self._outline:
            return dict(outline.weight_types)
        return {name: TensorType(x.shape, x.dtype) for name, x in (self._named | self.initial_state).items()}

    @property
    def _named(self) -> dict[str, Value]:
        nodes = (node for node in self.body.nodes if node.op is not missing and node.attrs.get("name") is not None)
        return {node.attrs["name"]: node.output for node in nodes}

    @property
    def is_from_files(self) -> bool:
        return self.provenance == "files"

    @property
    def may_be_stored(self) -> bool:
        """Whether it may go to the disk unasked. Weights that arrived in memory may be a secret."""
        if self.is_from_files:
            return True
        constants = (node.attrs["value"] for node in self.body.walk() if node.op is constant)
        return not (self.weight_types or any(self.provenance == "memory" or not _is_literal(x) for x in constants))

    def with_body(self, body: Region) -> Graph:
        return replace(self, body=body)

    def exposed(self) -> Graph:
        """The graph with its state as its last inputs, which the caller then keeps."""
        if not self.state:
            return self
        params, names = dict(zip(self.input_names, self.body.params)), (*self.inputs, *self.state)
        body = replace(self.body, params=tuple(params[name] for name in names))
        return replace(self, body=body, input_names=names, state={})

    def unused_name(self, name: str) -> str:
        taken = {*self.input_names, *self.output_names, *self.weight_types, *self.missing}
        return next(candidate for n in range(len(taken) + 1) if (candidate := name + "_" * n) not in taken)

    def bind(self, values: Mapping[str, Any]) -> Graph:
        """A new graph in which the named constants or inputs have copies of these values.

        An input that the graph writes becomes state, which starts from its value.
        """
        return self.adopt({name: owned(value, name) for name, value in values.items()})

    def adopt(self, values: Mapping[str, Array]) -> Graph:
        """`bind` without the copies, for arrays that nothing will change."""
        known = self.weight_types | self.missing | self.inputs
        arrays = {name: conform(name, value, known) for name, value in values.items()}
        sizes = dims.solve(
            [size for name in arrays for size in known[name].shape], [n for a in arrays.values() for n in a.shape]
        )
        for name, array in arrays.items():
            if with_sizes(known[name].shape, sizes) != array.shape:
                raise _misfit(name, known[name], array)
        copy = sized(sizes)
        state = {**self.state, **{name: arrays.pop(name) for name in self.written if name in arrays}}

        def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
            if (name := node.attrs.get("name")) in arrays:
                return [constant(arrays[name], name=name)]
            return copy(node, inputs)

        with Builder() as builder:
            arguments = [
                constant(arrays[name], name=name) if name in arrays else builder.parameter(with_sizes(type, sizes))
                for name, type in self.parameters.items()
            ]
            body = builder.finish(inline(self.body, arguments, visit))
        inputs = tuple(name for name in self.input_names if name not in arrays)
        bound = replace(self, body=body, input_names=inputs, state=state)
        return bound._given(values) if values else bound

    def _given(self, values: Mapping[str, Array]) -> Graph:
        """Records where these new weights came from."""
        made_up = self.stand_ins.difference(values) | {name for name in values if isinstance(values[name], StandIn)}
        notes = self.notes
        if made_up or self.stand_ins:
            notes = (*(note for note in notes if note != STAND_INS), *([STAND_INS] if made_up else []))
        provenance = self.provenance if all(map(is_setting, values.values())) else "memory"
        return replace(self, notes=notes, stand_ins=made_up, provenance=provenance)

    def require_complete(self) -> None:
        """Refuses a graph that cannot run because constants are missing."""
        if absent := list(self.missing.items()):
            shown = ", ".join(f"{name}: {type}" for name, type in absent[:_LISTED])
            more = f" and {len(absent) - _LISTED} more (see graph.missing)" if len(absent) > _LISTED else ""
            raise InputError(
                f"the source does not contain the values of {shown}{more}",
                where=next((node.origin for node in self.body.nodes if node.op is missing), None),
                remedy="Give them with --weights FILE or graph.bind(values), "
                "or use stand-ins: --random, or graph.bind(gw.stand_ins(graph)).",
            )

    def __str__(self) -> str:
        return format_graph(self.body, self.input_names, (*self.output_names, *(f"&{n}" for n in self.written)))

    def __repr__(self) -> str:
        return f"<Graph {self.inputs} -> {self.outputs}, {len(self.body.nodes)} nodes>"


_LISTED = 12
_MOST_AXES = 8


def owned(value: Any, name: str) -> Array:
    """A copy that nobody else can change. What a broadcast repeats is copied once."""
    array = as_array(value, name)
    copy = np.broadcast_to(without_repeats(array).astype(array.dtype.newbyteorder("=")), array.shape)
    return copy.view(StandIn) if isinstance(value, StandIn) else copy


def without_repeats(array: Array) -> Array:
    """A broadcast array may be vast."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def is_setting(value: Any) -> bool:
    """A flag or one whole number, such as a sample rate, is no weight."""
    array = as_array(value, "a value")
    return array.size == 1 and array.dtype not in FLOATS


def _is_literal(array: Array) -> bool:
    """A weight need have no name, so only one number, or a shape's worth of whole ones, counts as program text."""
    return without_repeats(array).size <= (_MOST_AXES if array.dtype == I64 else 1)


def _elements(value: Value, arguments: Mapping[Value, Array]) -> Array:
    """The array of a constant, or of a compressed weight."""
    if (node := value.node) is None:
        return arguments[value]
    operands = [_elements(operand, arguments) for operand in node.inputs]
    if body := node.op.decomposition(*(operand.type for operand in node.inputs), **node.attrs):
        return _elements(body.results[0], dict(zip(body.params, operands)))
    return np.asarray(node.op.evaluate(*operands, **node.attrs))


def _lent(array: Array, is_stand_in: bool) -> Array:
    view = array.view(StandIn if is_stand_in else np.ndarray)
    view.flags.writeable = False
    return view


def conform(name: str, value: Any, known: Mapping[str, TensorType]) -> Array:
    """`value` in the dtype that `name` has. Floats may round but not overflow, and integers must survive."""
    if name not in known:
        import difflib

        close = difflib.get_close_matches(str(name), known, n=3) or list(known)[:_LISTED]
        raise InputError(f"the graph has no constant or input {name!r}", remedy=f"Its names include {close}.")
    array, type = as_array(value, name), known[name]
    if array.ndim != type.rank:
        raise _misfit(name, type, array)
    if array.dtype == type.dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(type.dtype)
        may_round = type.dtype in FLOATS and array.dtype != BOOL
        is_lost = np.isfinite(converted) != np.isfinite(array) if may_round else converted != array
    if is_lost.any():
        problem = f"{name!r} is {type}, which cannot hold the value {array[is_lost][0]}"
        raise InputError(problem, remedy="Give values that fit, or use a model with a wider type.")
    return converted


def _misfit(name: str, type: TensorType, array: Array) -> InputError:
    problem = f"{name!r} is {type}, but the value given is {array.dtype}{list(array.shape)}"
    return InputError(problem, remedy="Give a value of that shape and dtype.")
