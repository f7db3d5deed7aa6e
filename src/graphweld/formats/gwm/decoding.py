"""From the stored form back to a graph. Nothing is taken on trust: every type and every bound is worked out afresh."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphweld import ops
from graphweld.errors import Error, GraphError, Origin, ReadError, UnsupportedError
from graphweld.formats.gwm.operations import OPERATIONS, WIDENING, Attribute, Choice, Kind, Nullable
from graphweld.ir import Array, Builder, Dim, DType, Graph, Op, Region, TensorType, Value, current, dims, verify
from graphweld.ir.types import BOOL, DTYPES, I64
from graphweld.ops.windows import Window

_DTYPES = {dtype.name: dtype for dtype in DTYPES}
_MOST_TERMS = 1024  # of one size. A short product of sums could otherwise fill the memory
_MOST_ELEMENTS = 2**56  # so that its bytes can be counted in 64 bits
_MOST_AXES = 64  # as in NumPy

Scope = dict[str, Dim]  # the sizes that have been defined


def decode(text: bytes, constants: Array) -> Graph:
    """The graph, whose constants are views of `constants`."""
    try:
        return _Decoder(json.loads(text), constants).graph()
    except UnsupportedError:
        raise
    except Error as error:
        problem = error.problem
    except KeyError as error:
        problem = f"{error} is missing or unknown"
    except Exception as error:  # the operations' type rules expect well-formed operands, and fail in any way
        problem = str(error) or type(error).__name__
    raise ReadError(f"the stored graph is malformed: {problem:.300}", remedy="Build the file again from its source.")


class _Decoder:
    def __init__(self, document: Any, constants: Array) -> None:
        self._document, self._constants = document, constants
        self._origins = [_origin(*fields) for fields in document["origins"]]
        self._arrays: dict[Any, Array] = {}

    def graph(self) -> Graph:
        document = self._document
        scope: Scope = {}
        for name, (low, high) in document["sizes"].items():
            bounds = None if low is None else _integer(low), None if high is None else _size(high, scope)
            scope[name] = dims.symbol(name, *bounds)
        inputs, outputs, written, notes = (_texts(document[key]) for key in ("inputs", "outputs", "written", "notes"))
        state = {name: self._array(record) for name, record in document.get("state", {}).items()}
        graph = Graph(self._region(document["body"], scope), inputs, outputs, written, notes, state=state)
        if len(set(graph.written)) != len(graph.written):
            raise GraphError("an input is written twice")
        verify(graph)
        return graph

    def _region(self, record: Any, outer: Scope) -> Region:
        scope = dict(outer)
        with Builder() as builder:
            types = [TensorType(_sizes(param["shape"], scope), _dtype(param["dtype"])) for param in record["params"]]
            values = list(map(builder.parameter, types))
            for node in record["nodes"]:
                with builder.at(_item(self._origins, node["origin"])):
                    values += self._node(node, values, scope)
            if any(_is_vast(value.type) for value in values):
                raise GraphError("a tensor is larger than any memory")
            return builder.finish([_item(values, number) for number in record["results"]])

    def _node(self, record: Any, values: Sequence[Value], scope: Scope) -> Sequence[Value]:
        name = _typed(record["op"], str)
        if name not in OPERATIONS:
            raise UnsupportedError(f"this release has no stored operation {name!r:.60}", remedy="Upgrade graphweld.")
        op, (roles, kinds) = Op.by_name[name.removeprefix(WIDENING)], OPERATIONS[name]
        numbers = _typed(record["inputs"], list)
        absent = tuple(at for at, number in enumerate(numbers) if number is None)
        is_open = bool(roles) and roles[-1].endswith("...")
        fits = len(numbers) >= len(roles) - 1 if is_open else len(numbers) == len(roles)
        if not fits or not all(roles[at].endswith("?") for at in absent) or record["attrs"].keys() != kinds.keys():
            raise GraphError(f"{name} takes the operands {list(roles)} and the attributes {list(kinds)}")
        operands = [_item(values, number) for number in numbers if number is not None]
        attrs: dict[str, Any] = {}
        for key, kind in kinds.items():
            if kind is Kind.NEW_SIZE:
                attrs[key] = _define(record["attrs"][key], attrs.get("bound", attrs.get("limit")), scope)
            else:
                attrs[key] = self._attribute(kind, record["attrs"][key], operands, scope)
        if op is ops.require:
            return _require(**attrs)
        if isinstance(op, ops.Composite):
            attrs["absent"] = absent or None
        _check(op, operands, attrs)
        return current().emit(op, operands, **attrs)

    def _attribute(self, kind: Attribute, data: Any, operands: Sequence[Value], scope: Scope) -> Any:
        match kind:
            case Nullable():
                return None if data is None else self._attribute(kind.kind, data, operands, scope)
            case Choice():
                if data not in kind.words:
                    raise GraphError(f"{data!r} is not one of {kind.words}")
                return data
            case Kind.TEXT:
                return _typed(data, str)
            case Kind.FLAG:
                return _typed(data, bool)
            case Kind.FLOAT:
                return float.fromhex(data)
            case Kind.ACTIVATIONS:
                return tuple((_typed(name, str), *map(float.fromhex, numbers)) for name, *numbers in _typed(data, list))
            case Kind.INTEGER:
                return _integer(data)
            case Kind.INTEGERS:
                return tuple(map(_integer, _typed(data, list)))
            case Kind.COUNT:
                return _integer(data, 0)
            case Kind.AXIS:
                return _integer(data, 0, operands[0].rank)
            case Kind.AXES:
                axes = tuple(_integer(axis, 0, operands[0].rank) for axis in _typed(data, list))
                if len(set(axes)) != len(axes):
                    raise GraphError(f"the axes {data} repeat")
                return axes
            case Kind.DTYPE:
                return _dtype(data)
            case Kind.SIZE:
                return _size(data, scope)
            case Kind.SIZES:
                return _sizes(data, scope)
            case Kind.PADS:
                return tuple((_size(before, scope), _size(after, scope)) for before, after in _typed(data, list))
            case Kind.REGION:
                return self._region(data, scope)
            case Kind.ARRAY:
                return self._array(data)

    def _array(self, record: Any) -> Array:
        shape, stored = (
            tuple(_integer(size, 0) for size in _typed(sizes, list))
            for sizes in (record["shape"], record.get("stored", record["shape"]))
        )
        key = dtype, start, _, _ = _dtype(record["dtype"]), _integer(record["offset"], 0), shape, stored
        if key not in self._arrays:
            end = start + math.prod(stored) * dtype.itemsize
            if end > self._constants.size or start % dtype.itemsize:
                raise GraphError("a constant lies outside the constants section, or is not aligned")
            data = self._constants[start:end]
            if dtype == BOOL and data.max(initial=0) > 1:
                raise GraphError("a bool constant holds something other than 0 and 1")
            array = data.view(dtype).reshape(stored)
            self._arrays[key] = array if stored == shape else np.broadcast_to(array, shape)
        return self._arrays[key]


def _check(op: Op, operands: Sequence[Value], attrs: dict[str, Any]) -> None:
    """What an operation's call ensures, and its type rule therefore takes for granted."""
    if op in (ops.conv, ops.pool):
        window = attrs.get("sizes", operands[-1].shape[2:]), attrs["strides"], attrs["pads"], attrs["dilations"]
        if Window.of(*window) != window or not window[0]:
            raise GraphError(f"{op} needs a stride, a dilation and two pads for each axis of its window")
    for pair in attrs.get("pads", ()):
        for amount in pair:
            _require(amount, f"{op} has a negative pad")
    if op is ops.pad and operands[1].rank:
        raise GraphError("a pad's fill must be a scalar")
    if op is ops.iota:
        _require(attrs["size"], "iota has a negative size")
    if op in (ops.scan, ops.while_loop):
        params = attrs["body"].params
        if params[0].type != TensorType((), I64) or attrs["carried"] + attrs.get("scanned", 0) >= len(params):
            raise GraphError("a loop's body must take the step's number and then its operands")


def _is_vast(type: TensorType) -> bool:
    return math.prod(size for size in type.shape if isinstance(size, int) and size) > _MOST_ELEMENTS


def _require(condition: Dim, problem: str) -> Sequence[Value]:
    current().require(condition, problem)
    return ()


def _define(name: Any, bound: Dim | None, scope: Scope) -> Dim:
    if _typed(name, str) in scope:
        raise GraphError(f"the size {name!r} is defined twice")
    scope[name] = dims.symbol(name, 0, bound)
    return scope[name]


def _sizes(data: Any, scope: Scope) -> tuple[Dim, ...]:
    if len(_typed(data, list)) > _MOST_AXES:
        raise GraphError(f"a shape has {len(data)} axes")
    return tuple(_size(size, scope) for size in data)


def _size(data: Any, scope: Scope) -> Dim:
    match data:
        case str():
            return scope[data]
        case ["+" | "*" as function, *parts]:
            total: Dim = int(function == "*")
            for part in parts:
                total = total + _size(part, scope) if function == "+" else total * _size(part, scope)
                terms = dims.terms(total)
                if len(terms) > _MOST_TERMS or any(abs(factor) >= 2**64 for factor in terms.values()):
                    raise GraphError("a size is too large")
            return total
        case ["//", a, b]:
            return _size(a, scope) // _size(b, scope)
        case ["min" | "max" as function, a, b]:
            return (dims.minimum if function == "min" else dims.maximum)(_size(a, scope), _size(b, scope))
    return _integer(data)


def _origin(file: Any, line: Any, operation: Any, name: Any) -> Origin:
    fields = zip((file, line, operation, name), (str, int, str, str))
    return Origin(*(None if field is None else _typed(field, kind) for field, kind in fields))


def _dtype(name: Any) -> DType:
    return _DTYPES[name]


def _texts(data: Any) -> tuple[str, ...]:
    return tuple(_typed(text, str) for text in _typed(data, list))


def _item(items: Sequence[Any], number: Any) -> Any:
    return items[_integer(number, 0, len(items))]


def _integer(data: Any, low: int = -(2**64), end: int = 2**64) -> int:
    if not low <= _typed(data, int) < end:
        raise GraphError(f"{data} is out of range")
    return data


def _typed(data: Any, kind: type) -> Any:
    if type(data) is not kind:
        raise GraphError(f"{data!r} is not of type {kind.__name__}")
    return data
