"""Running a serialised graph against the builder."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from graphweld.errors import UnsupportedError
from graphweld.formats.aten import Complex, Program, Tensor, autocast, call, supports
from graphweld.formats.aten.dumped import call_or_decompose, may_be_read
from graphweld.formats.aten.scalars import PART_TYPES, element_type
from graphweld.formats.fx import higher_order, targets
from graphweld.formats.printed_types import Printed, contradiction
from graphweld.formats.pt2.archive import dtype_name, dtype_of
from graphweld.formats.reading import undefined_value
from graphweld.ir import DType, current
from graphweld.ir.types import FLOATS

Json = Mapping[str, Any]

_KEYWORD = 2  # the kind of an argument that is passed by name
_LITERALS = {f"as_{kind}{s}" for kind in ("int", "bool", "string") for s in ("", "s")} | {"as_int_lists"}
_UNIONS = ("as_sym_int", "as_sym_float", "as_sym_bool", "as_optional_tensor")
_MEMORY_FORMATS = {1: "contiguous_format", 2: "channels_last", 3: "channels_last_3d", 4: "preserve_format"}


def variant(union: Json) -> tuple[str, Any]:
    ((kind, content),) = union.items()
    return kind, content


def name_of(argument: Json) -> str | None:
    """The name of the value that an argument stands for, unless it is a literal."""
    kind, content = variant(argument)
    if kind in _UNIONS:
        return name_of(content)
    return content["name"] if kind == "as_tensor" else content if kind == "as_name" else None


def _items(argument: Json) -> list[Json] | None:
    """A list of values as separate arguments."""
    kind, content = variant(argument)
    if kind == "as_nested_tensors":
        return [{"as_tensors": item} for item in content]
    is_list = kind.endswith("s") and kind[:-1] in ("as_tensor", "as_float", *_UNIONS)
    return [{kind[:-1]: item} for item in content] if is_list else None


def unknown_nodes(graph: Json) -> Iterator[tuple[str, str | None]]:
    """The operation and name of each node that cannot be read, in subgraphs too."""
    for node in graph["nodes"]:
        if not _is_known(operation := node["target"].removeprefix("torch.ops.")):
            yield operation, node.get("name")
        for given in node["inputs"]:
            if subgraph := given["arg"].get("as_graph"):
                yield from unknown_nodes(subgraph["graph"])


def _is_known(operation: str) -> bool:
    match operation.split("."):
        case ["aten", name, overload]:
            return may_be_read(name, overload)
        case ["higher_order", name]:
            return name in higher_order.WITH_AUTOCAST
        case [namespace, name, _] if supports(f"{namespace}.{name}"):
            return True
    return targets.resolve("call_function", operation) is not None


def _part_type(meta: Json) -> DType:
    name = dtype_name(meta["dtype"])
    return element_type(PART_TYPES[name]) if name in PART_TYPES else dtype_of(dict(meta))


class Execution:
    """The values of one graph or subgraph, by name."""

    def __init__(self, program: Program, graph: Json) -> None:
        self.program, self.graph = program, graph
        self.values: dict[str, Any] = {}

    def run(self, arguments: Sequence[Any], *, is_outermost: bool = False) -> list[Any]:
        self._define(self.graph["inputs"], arguments)
        for node in self.graph["nodes"]:
            operation = node["target"].removeprefix("torch.ops.")
            with current().at(self.program.request.origin(None, operation, node.get("name"))):
                result, outputs = self._apply(operation, node["inputs"], node["outputs"]), node["outputs"]
                is_whole = len(outputs) == 1 and (
                    _items(outputs[0]) is not None or not isinstance(result, list | tuple)
                )
                self._define(outputs, [result] if is_whole else result if outputs else [])
        for name, value in self.values.items() if is_outermost else ():
            self.program.name(name, value)
        return [self._argument(output) for output in self.graph["outputs"]]

    def _apply(self, operation: str, inputs: Sequence[Json], outputs: Sequence[Json]) -> Any:
        args = [self._argument(given["arg"]) for given in inputs if given.get("kind") != _KEYWORD]
        kwargs = {given["name"]: self._argument(given["arg"]) for given in inputs if given.get("kind") == _KEYWORD}
        match operation.split("."):
            case ["aten", "prod", "dim_int"]:  # by position, a lone number would be a dtype
                return call("prod", [self._cast("prod", args[0], outputs), [args[1]], *args[2:]], kwargs)
            case [namespace, name, _] if namespace != "aten" and supports(f"{namespace}.{name}"):
                return call(f"{namespace}.{name}", args, kwargs)
            case ["aten", name, overload]:
                options = dict(zip(kwargs, self._cast(name, [*kwargs.values()], outputs)))
                return call_or_decompose(name, overload, self._cast(name, args, outputs), options)
            case ["higher_order", name] if name in higher_order.WITH_AUTOCAST:
                return higher_order.WITH_AUTOCAST[name](*args, **kwargs)
        if function := targets.resolve("call_function", operation):
            return function(args, kwargs)
        raise UnsupportedError(f"unsupported operation: {operation}", remedy="See docs/operations.md.")

    def _cast(self, name: str, arguments: Any, outputs: Sequence[Json]) -> Any:
        metas = (self.graph["tensor_values"].get(name_of(output)) for output in outputs)
        return autocast.converted(arguments, autocast.casts(name, {_part_type(x) for x in metas if x} & FLOATS))

    def _define(self, outputs: Sequence[Json], results: Sequence[Any]) -> None:
        for output, result in zip(outputs, results, strict=True):
            if (items := _items(output)) is not None:
                self._define(items, result)
            elif (name := name_of(output)) is not None:
                self.values[name] = result
                if result is not None and (meta := self.graph["tensor_values"].get(name)):
                    recorded = Printed(tuple(size.get("as_int") for size in meta["sizes"]), _part_type(meta))
                    if not isinstance(result, Complex if dtype_name(meta["dtype"]) in PART_TYPES else Tensor):
                        raise contradiction(recorded, result)
                    recorded.check((result.real if isinstance(result, Complex) else result).type)

    def _argument(self, argument: Json) -> Any:
        if (name := name_of(argument)) is not None:
            if name not in self.values:
                raise undefined_value(name)
            return self.values[name]
        if (items := _items(argument)) is not None:
            return [self._argument(item) for item in items]
        match variant(argument):
            case kind, content if kind in _LITERALS:
                return content
            case kind, content if kind in _UNIONS:
                return self._argument(content)
            case "as_float", number:
                return float(number)  # those that JSON lacks are strings
            case "as_complex", number:
                return complex(float(number["real"]), float(number["imag"]))
            case "as_none", _:
                return None
            case "as_scalar_type", code:
                return dtype_name(code)
            case "as_memory_format", code:
                return f"torch.{_MEMORY_FORMATS[code]}"
            case "as_layout", _:  # the types of results are checked, and hold the layout
                return "torch.strided"
            case "as_device", _:
                return "cpu"
            case "as_graph", subgraph:
                return lambda *operands: Execution(self.program, subgraph["graph"]).run(operands)
        problem = f"an argument of the kind {variant(argument)[0].removeprefix('as_')} is not supported"
        raise UnsupportedError(problem, remedy="Express this step with tensors and real numbers.")
