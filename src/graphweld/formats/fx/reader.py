"""Reading an FX graph, printed as a list of nodes or as code."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from graphweld.errors import InputError, Origin, ReadError
from graphweld.formats.aten import Number, Program, Tensor, dumped, read_program
from graphweld.formats.fx import calls, code_form, layers, node_form, signature, table_form, targets, types
from graphweld.formats.fx.nodes import Listing, Node, Use, map_uses
from graphweld.formats.reading import Request, needs_shapes, undefined_value, unknown_operations
from graphweld.ir import Dim, Graph, TensorType, current
from graphweld.ir.types import I64

_GUARDS = "_guards_fn"  # the module in which torch.export checks its inputs' sizes


class Parsed(NamedTuple):
    """The last node is the output."""

    nodes: list[Node]
    subgraphs: dict[str, Parsed]

    def walk(self) -> Iterator[Node]:
        """Its nodes and those of its subgraphs, but for those that name a subgraph."""
        yield from (node for node in self.nodes if node.target not in self.subgraphs)
        for subgraph in self.subgraphs.values():
            yield from subgraph.walk()


def read(text: str, request: Request) -> Graph:
    return read_program(request, lambda program: _read(text, program))


def _read(text: str, program: Program) -> Graph:
    graph = _choose(text, program)
    execution = _Execution(program, _functions(graph, text, program))
    values = _inputs(graph, program)
    with program.assuming_scalars(_untyped_weights(graph)):
        execution.run(graph, values)
    program.ignore_devices(text)
    with program.at(program.request.origin(graph.nodes[-1].line, "return")):
        (result,) = graph.nodes[-1].args
        items = result if isinstance(result, list | tuple) else [result]
        results = [(_output_name(x), _looked_up(x, values)) for x in items]
        below = text.split("\n", graph.nodes[-1].line or 0)[-1]
        return program.returning(_written_back(results, signature.mutations(below), values))


def _written_back(
    results: list[tuple[str | None, Any]], mutations: Sequence[tuple[str, str]], values: dict[str, Any]
) -> list[tuple[str | None, Any]]:
    """Writes the first results to their placeholders, and returns the others."""
    if not mutations:
        return results
    copies = [(name, Tensor(x.value) if isinstance(x, Tensor) else x) for name, x in results]  # before any is written
    for (source, target), (name, new) in zip_longest(mutations, copies[: len(mutations)], fillvalue=(None, None)):
        if name != source or not isinstance(new, Tensor) or not isinstance(held := values.get(target or ""), Tensor):
            problem = f"the signature says that {source} is written to {target}, which does not fit the graph"
            raise ReadError(problem, remedy="Give the whole of print(exported_program), unedited.")
        held.write(new.value)
    return copies[len(mutations) :]


def _output_name(item: Any) -> str | None:
    return item.name if isinstance(item, Use) and item.name.isidentifier() else None


def _choose(text: str, program: Program) -> Parsed:
    for form in (node_form, table_form, code_form):
        if listings := form.listings(text):
            at = program.choose_graph([each.title for each in listings], [each.statements[0][0] for each in listings])
            graph = _parse(listings[at], form.parse, program.request)
            if not (declared := code_form.repro_types(text)):
                return graph
            return graph._replace(nodes=[x._replace(type=x.type or declared.get(x.name)) for x in graph.nodes])
    raise ReadError("found no FX graph", remedy="Give the text of print(module.graph) or module.print_readable().")


def _parse(listing: Listing, parse: Callable[[Listing, Origin], list[Node]], request: Request) -> Parsed:
    subgraphs = {name: _parse(subgraph, parse, request) for name, subgraph in listing.subgraphs.items()}
    if not listing.is_whole:
        where = request.origin(listing.statements[-1][0] if listing.statements else None)
        raise ReadError(
            "the dump is cut off", where=where, remedy="Copy all of it, down to the end of its `return` line."
        )
    return Parsed(_with_constants_typed(parse(listing, request.origin())), subgraphs)


def _with_constants_typed(nodes: list[Node]) -> list[Node]:
    """A literal tensor is often printed without a type, but the copy that is made of it has one."""
    copies = {
        x.args[0].name: x.type for x in nodes if "lift_fresh" in x.target and x.args and isinstance(x.args[0], Use)
    }
    return [x._replace(type=copies.get(x.name)) if x.opcode == "get_attr" and not x.type else x for x in nodes]


def _untyped_weights(graph: Parsed) -> list[str]:
    names = [node.target for node in graph.walk() if node.opcode == "get_attr" and not types.annotation(node.type)]
    for node in graph.nodes:
        if node.target.endswith("call_delegate") and node.args and isinstance(module := node.args[0], Use):
            placeholders = _placeholders(graph.subgraphs.get(module.name, Parsed([], {})))
            names += [weight.name for weight in placeholders[: len(placeholders) - len(node.args) + 1]]
    return names


def _placeholders(graph: Parsed) -> list[Node]:
    return [node for node in graph.nodes if node.opcode == "placeholder"]


def _looked_up(item: Any, values: dict[str, Any]) -> Any:
    def look_up(use: Use) -> Any:
        if use.name not in values:
            raise undefined_value(f"%{use.name}")
        return values[use.name]

    return map_uses(item, look_up)


class _Execution(NamedTuple):
    """`prefix` is the path of the running subgraph, which is empty for the outermost graph."""

    program: Program
    functions: dict[tuple[str, str], targets.Target]
    prefix: str = ""

    def run(self, graph: Parsed, values: dict[str, Any], *, is_mapped: bool = False) -> None:
        """Adds the graph's values to those of its placeholders."""
        for node in graph.nodes[:-1]:
            with current().at(self.program.request.origin(node.line, _operation(node), node.name)):
                if node.opcode != "placeholder":
                    values[node.name] = self._evaluate(node, graph, *_looked_up((node.args, node.kwargs), values))
                if node.opcode != "placeholder" or isinstance(values.get(node.name), Tensor):
                    types.check(node.type, values[node.name], is_mapped=is_mapped)
                if not self.prefix and node.name.isidentifier():
                    self.program.name(node.name, values.get(node.name))

    def _evaluate(self, node: Node, graph: Parsed, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if node.target in graph.subgraphs:
            inner = self._replace(prefix=f"{self.prefix}{node.target}.")._function(graph.subgraphs[node.target])
            return inner if node.opcode == "get_attr" else inner(*args, *kwargs.values())
        if node.opcode != "get_attr":
            return self.functions[node.opcode, node.target](args, kwargs)
        found = types.annotation(node.type)
        return self.program.weight(self.prefix + node.target, *((found.printed.shape, found.dtype) if found else ()))

    def _function(self, graph: Parsed) -> Callable[..., Any]:
        def call(*operands: Any, is_mapped: bool = False) -> Any:
            names = [node.name for node in _placeholders(graph)]
            held = len(names) - len(operands)  # a delegate holds the weights that its graph takes first
            if held < 0 or (held and "lowered_module" not in self.prefix):
                raise ReadError(f"{self.prefix[:-1]} takes {len(names)} values, but is given {len(operands)}")
            values = dict(zip(names, [*map(self.program.weight, names[:held]), *operands]))
            self.run(graph, values, is_mapped=is_mapped)
            return _looked_up(graph.nodes[-1].args[0], values)

        return call


def _operation(node: Node) -> str:
    return f"call_module {node.target}" if node.opcode == "call_module" else node.target.removeprefix("torch.ops.")


def _functions(graph: Parsed, text: str, program: Program) -> dict[tuple[str, str], targets.Target]:
    """What each node calls. One error lists all that are unknown."""
    nodes = [node for node in graph.walk() if node.opcode not in ("placeholder", "get_attr", "output")]
    root = layers.printed_module(text if any(node.opcode == "call_module" for node in nodes) else "")
    modules = {node.target for node in nodes if node.opcode == "call_module"}
    if strangers := [path for path in program.request.attributes if path not in modules]:
        raise InputError(f"the graph calls no module {strangers}", remedy="Name it as the notes do.")
    functions: dict[tuple[str, str], targets.Target] = {}
    unknown: dict[str, Origin] = {}
    for node in nodes:
        if (key := (node.opcode, node.target)) in functions:
            continue
        operation = _operation(node)
        if node.opcode != "call_module":
            function = calls.resolve(*key)
        elif node.target == _GUARDS:
            program.note(f"the dump does not hold {_GUARDS}, so only the printed sizes of the inputs are checked")
            function = calls.nothing
        else:
            function, module = layers.resolve(root, node.target, program), root.find(node.target)
            operation = f"call_module of {module.kind if module else 'a module that is not printed'}"
        if function:
            functions[key] = function
        else:
            unknown.setdefault(operation, program.request.origin(node.line))
    if unknown:
        error = dumped.advise(unknown_operations(unknown))
        if any(name.startswith("call_module") for name in unknown):
            error.remedy = "Put the text of print(module) above the graph, or print the result of torch.export instead."
        raise error
    return functions


def _inputs(graph: Parsed, program: Program) -> dict[str, Any]:
    """A placeholder for a size is no input if a tensor has that size."""
    used: set[str] = set()
    map_uses([(node.args, node.kwargs) for node in graph.nodes], lambda use: used.add(use.name))
    placeholders = _placeholders(graph)
    sizes = _sizes(placeholders, program.request)
    values: dict[str, Any] = {}
    shapeless = []
    for node in placeholders:
        with program.at(program.request.origin(node.line, name=node.name)):
            given = program.request.weights.get(node.name)
            size = node.name if node.type == "torch.SymInt" else types.size_name(node.type)
            is_size = node.name.startswith("sym_size") or node.type == "torch.SymInt"
            if size and size.isdecimal() and len(size) < 19:
                values[node.name] = int(size)
            elif is_size and given is not None and not given.ndim:
                program.input(node.name, TensorType((), I64))
                values[node.name] = int(given)
            elif size:
                is_input = size not in sizes
                values[node.name] = Number(program.input(node.name, TensorType((), I64))) if is_input else sizes[size]
            elif tensor := _tensor(node, sizes, program):
                values[node.name] = tensor
            elif node.name in used:
                shapeless.append(node)
            else:
                program.drop_input(node.name)
    if shapeless:
        raise needs_shapes((node.name for node in shapeless), program.request.origin(shapeless[0].line))
    return values


def _sizes(placeholders: Sequence[Node], request: Request) -> dict[str, Dim]:
    """The printed sizes of the inputs. A shape given for one input fixes its symbols in all of them."""
    printed: dict[str, Dim] = {}
    given: dict[str, Dim] = {}
    for node in placeholders:
        if found := types.annotation(node.type):
            printed |= zip(found.sizes, found.shape(node.name, {}))
            if node.name in request.shapes:
                given |= zip(found.sizes, request.shapes[node.name][0])
            elif node.name in request.weights:
                given |= zip(found.sizes, request.weights[node.name].shape)
    return printed | given


def _tensor(node: Node, sizes: dict[str, Dim], program: Program) -> Tensor | None:
    found = types.annotation(node.type)
    type = program.type_of(node.name, *((found.shape(node.name, sizes), found.dtype) if found else ()))
    return None if type is None else program.argument(node.name, type)
