"""From a graph to its stored form: JSON, and the bytes of its constants."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from graphweld import ops
from graphweld.errors import Origin, UnsupportedError
from graphweld.formats.gwm.operations import OPERATIONS, WIDENING, Attribute, Choice, Kind, Nullable
from graphweld.formats.gwm.recipes import ALIGNMENT
from graphweld.ir import Array, Builder, Dim, Graph, Node, Region, Value, dims
from graphweld.ir.copying import inline
from graphweld.ir.graph import without_repeats
from graphweld.ops.precision import widened


class Encoding:
    """A graph's `text`. Its `constants` take `nbytes`, each aligned, and are not copied."""

    def __init__(self, graph: Graph, precision: str = "default") -> None:
        self.nbytes = 0
        self._is_strict = precision == "strict"
        self._arrays: dict[Any, tuple[int, Array]] = {}
        self._origins: dict[Origin, int] = {}
        self._symbols: dict[str, dims.Symbol] = {}
        for type in graph.inputs.values():
            self._sizes(type.shape)
        bounds = {name: [atom.low, atom.high] for name, atom in self._symbols.items()}
        document = {
            "inputs": graph.input_names,
            "outputs": graph.output_names,
            "written": graph.written,
            "notes": graph.notes,
            "sizes": {name: [low, None if high is None else self._size(high)] for name, (low, high) in bounds.items()},
            "body": self._region(graph.body),
            "origins": list(map(Origin.without_folder, self._origins)),
        }
        if graph.state:
            initial = graph.initial_state
            document["state"] = {name: self._array(initial[name]) for name in graph.state}
        self.text = json.dumps(document, separators=(",", ":")).encode()

    @property
    def constants(self) -> list[Array]:
        return [array for _, array in self._arrays.values()]

    def _region(self, region: Region) -> dict[str, Any]:
        numbers = itertools.count()
        nodes: list[dict[str, Any]] = []
        results = self._add_nodes(region, [next(numbers) for _ in region.params], numbers, nodes)
        params = [{"dtype": value.dtype.name, "shape": self._sizes(value.shape)} for value in region.params]
        return {"params": params, "nodes": nodes, "results": results}

    def _add_nodes(
        self,
        region: Region,
        arguments: Sequence[int],
        numbers: Iterator[int],
        nodes: list[dict[str, Any]],
        origin: Origin | None = None,
    ) -> list[int]:
        known: dict[Value, int] = dict(zip(region.params, arguments))
        for node in region.nodes:
            operands = [known[value] for value in node.inputs]
            if node.op.name in OPERATIONS:
                nodes.append(self._node(node, operands, origin or node.origin))
                known.update(zip(node.outputs, numbers))
            else:
                results = self._add_nodes(self._decomposition(node), operands, numbers, nodes, origin or node.origin)
                known.update(zip(node.outputs, results))
        return [known[value] for value in region.results]

    def _decomposition(self, node: Node) -> Region:
        """What stands for an operation that the format lacks."""
        if not isinstance(node.op, ops.Composite):
            raise UnsupportedError(f"{node.op} cannot be stored", where=node.origin, remedy="Ship the source.")
        types = [value.type for value in node.inputs]
        if not self._is_strict:
            return node.op.decomposition(*types, **node.attrs)
        with Builder() as builder:  # "strict" would round after each 16-bit part
            operands = [widened(builder.parameter(type)) for type in types]
            results = inline(node.op.working_decomposition(*types, **node.attrs), operands)
            return builder.finish([ops.cast(result, value.dtype) for result, value in zip(results, node.outputs)])

    def _node(self, node: Node, operands: Sequence[int], origin: Origin) -> dict[str, Any]:
        inputs: list[int | None] = list(operands)
        for at in node.attrs.get("absent") or ():
            inputs.insert(at, None)
        row = WIDENING + node.op.name if "accumulator" in node.attrs else node.op.name
        kinds = OPERATIONS[row].attributes
        if extra := node.attrs.keys() - {"absent", *kinds}:
            problem = f"the attributes {sorted(extra)} of {node.op} cannot be stored"
            raise UnsupportedError(problem, where=origin, remedy="Ship the source.")
        attrs = {name: self._attribute(kind, node.attrs[name]) for name, kind in kinds.items()}
        place = self._origins.setdefault(origin, len(self._origins))
        return {"op": row, "inputs": inputs, "attrs": attrs, "origin": place}

    def _attribute(self, kind: Attribute, value: Any) -> Any:
        match kind:
            case Nullable():
                return None if value is None else self._attribute(kind.kind, value)
            case Choice() | Kind.TEXT:
                return str(value)
            case Kind.AXIS | Kind.COUNT | Kind.INTEGER:
                return int(value)
            case Kind.AXES | Kind.INTEGERS:
                return list(map(int, value if isinstance(value, Iterable) else [value]))
            case Kind.FLAG:
                return bool(value)
            case Kind.FLOAT:
                return float(value).hex()
            case Kind.ACTIVATIONS:
                return [[name, *(float(number).hex() for number in numbers)] for name, *numbers in value]
            case Kind.DTYPE:
                return value.name
            case Kind.SIZE | Kind.NEW_SIZE:
                return self._size(value)
            case Kind.SIZES:
                return self._sizes(value)
            case Kind.PADS:
                return list(map(self._sizes, value))
            case Kind.REGION:
                return self._region(value)
            case Kind.ARRAY:
                return self._array(value)

    def _array(self, array: Array) -> dict[str, Any]:
        """Repeats along an axis are stored once, and so is memory that several constants share."""
        once = without_repeats(array)
        key = once.ctypes.data, once.shape, once.strides, once.dtype
        if key not in self._arrays:
            self._arrays[key] = self.nbytes, once
            self.nbytes += once.nbytes + -once.nbytes % ALIGNMENT
        record = {"dtype": array.dtype.name, "shape": array.shape, "offset": self._arrays[key][0]}
        return record if once.shape == array.shape else record | {"stored": once.shape}

    def _sizes(self, sizes: Iterable[Dim]) -> list[Any]:
        return list(map(self._size, sizes))

    def _size(self, size: Dim) -> Any:
        if not isinstance(size, dims.Expr):
            return int(size)
        if atom := dims.as_symbol(size):
            return self._atom(atom)
        return ["+", *(["*", factor, *map(self._atom, atoms)] for atoms, factor in sorted(size.terms.items()))]

    def _atom(self, atom: dims.Atom) -> Any:
        if isinstance(atom, dims.Call):
            return [atom.function, self._size(atom.a), self._size(atom.b)]
        assert isinstance(atom, dims.Symbol)
        self._symbols[atom.name] = atom
        return atom.name
