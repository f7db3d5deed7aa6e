"""Finds all that the entry function uses before it runs, so that one refusal can list everything that is missing."""

from __future__ import annotations

from graphweld.errors import Origin
from graphweld.formats.printed_types import Printed
from graphweld.formats.reading import Request, unknown_operations
from graphweld.formats.relay.operations import OPERATIONS
from graphweld.formats.relay.syntax import Call, Global, Meta, Module, Operator, Typed, walk


class Reachability:
    """What `entry` and the functions that it reaches refer to. Unknown operations are refused."""

    def __init__(self, module: Module, entry: str, request: Request) -> None:
        self.constants: dict[str, Printed | None] = {}  # by id, with the type if it is printed anywhere
        self.records: dict[Meta, str] = {}  # with the operation of each
        unknown: dict[str, Origin] = {}
        reached, seen = [entry], {entry}
        for node in (node for name in reached for node in walk(module.function(name))):
            match node:
                case Operator(name, line) if name not in OPERATIONS:
                    unknown.setdefault(name, request.origin(line))
                case Global(name) if name in module.spans and name not in seen:
                    reached.append(name)
                    seen.add(name)
                case Typed(Meta("Constant", id), Printed() as printed):
                    self.constants[id] = printed
                case Meta("Constant", id):
                    self.constants.setdefault(id, None)
                case Call(Operator(name), operands):
                    self.records |= {x: name for x in operands if isinstance(x, Meta) and x.kind.endswith("Attrs")}
        if unknown:
            raise unknown_operations(unknown)
