"""Reading an exported program: its inputs, its weights, its outputs and what it writes."""

from __future__ import annotations

from typing import Any

from graphweld.contents import Buffer
from graphweld.errors import Origin, ReadError, UnsupportedError
from graphweld.formats.aten import Number, Program, call, read_program
from graphweld.formats.aten.dumped import advise
from graphweld.formats.fx import guards
from graphweld.formats.pt2.archive import REMEDY, Archive, dtype_of, is_complex
from graphweld.formats.pt2.execution import Execution, Json, name_of, unknown_nodes, variant
from graphweld.formats.pt2.shapes import input_shapes
from graphweld.formats.reading import Request, unknown_operations
from graphweld.ir import Graph, TensorType
from graphweld.ir.types import BOOL, F64, I64

_SCHEMA = 8  # the major version, which changes when old readers would go wrong
_WITHOUT_THEM = (
    "Export again with run_decompositions() and a table that has them, or use "
    'torch.compile(backend="graphweld"), which leaves them to PyTorch.'
)
_NUMBERS = {"as_sym_int": I64, "as_sym_float": F64, "as_sym_bool": BOOL}


def read(data: Buffer, request: Request) -> Graph:
    archive = Archive(data)
    if not archive.models:
        raise ReadError("the archive holds no exported program", remedy="Save one with torch.export.save.")
    try:
        return read_program(request, lambda program: _read(archive, program.choose_function(archive.models), program))
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise ReadError(f"the program is malformed: {type(error).__name__}: {error}", remedy=REMEDY) from error


def _read(archive: Archive, model: str, program: Program) -> Graph:
    document = archive.document(f"models/{model}.json")
    if (version := document["schema_version"]["major"]) != _SCHEMA:
        problem = f"the program's schema is version {version}, and only {_SCHEMA} is read"
        raise UnsupportedError(problem, remedy="Export it again with a PyTorch from 2.9 to 2.13.")
    graph, signature = (document["graph_module"][key] for key in ("graph", "signature"))
    specs = [variant(spec) for spec in signature["input_specs"]]
    names = [name_of(spec["arg"]) for kind, spec in specs if kind == "user_input" and "as_tensor" in spec["arg"]]
    metas = {name: graph["tensor_values"][name] for name in names if name}
    shapes, payloads = input_shapes(metas, document["range_constraints"], program.request), archive.payloads(model)

    def declare(kind: str, spec: Json) -> Any:
        if kind in ("parameter", "buffer", "tensor_constant"):
            name = spec[f"{kind}_name"]
            array = archive.tensor(name, payloads[name])
            if is_complex(payloads[name]["tensor_meta"]):
                return call("view_as_complex", [program.weight(name, array=array)])
            if name in program.request.shapes and (state := program.type_of(name, array.shape, array.dtype)):
                return program.argument(name, state)
            return program.weight(name, array=array)
        if kind == "constant_input":
            program.note(f"{spec['name']} was fixed at {variant(spec['value'])[1]!r} when the model was exported")
            return None
        if kind != "user_input":
            raise UnsupportedError(f"an input of the kind {kind} is not supported", remedy="Export plain tensors only.")
        if (name := name_of(spec["arg"])) is None:
            return None
        if name not in metas:
            return Number(program.input(name, TensorType((), _NUMBERS[variant(spec["arg"])[0]])))
        type = program.type_of(name, shapes[name], dtype_of(metas[name]))
        assert type is not None
        return program.argument(name, type)

    arguments = [declare(*spec) for spec in specs]
    guards.enforce(document.get("guards_code", ()), program)
    held = {spec.get(f"{kind}_name") or name_of(spec["arg"]): x for (kind, spec), x in zip(specs, arguments) if x}
    try:
        results, outputs = Execution(program, graph).run(arguments, is_outermost=True), []
    except UnsupportedError as error:
        if not error.problem.startswith("unsupported operation:") or not error.where or not error.where.operation:
            raise
        first_uses = {error.where.operation: error.where}
        for operation, name in unknown_nodes(graph):
            first_uses.setdefault(operation, Origin(name=name))
        raise advise(unknown_operations(first_uses, _WITHOUT_THEM)) from error
    for (kind, spec), result in zip(map(variant, signature["output_specs"]), results, strict=True):
        if kind.endswith("_mutation"):  # a functional program returns what it would have written
            held[spec[kind.replace("_mutation", "_name")]].write(result.value)
        elif kind != "token":
            outputs.append((None, result))
    return program.returning(outputs)
