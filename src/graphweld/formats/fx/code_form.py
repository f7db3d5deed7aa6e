"""The form that `print_readable()` and `torch.export` write: a `forward` method with one node to a statement."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from typing import Any

from graphweld.errors import Origin
from graphweld.formats.fx.nodes import STRING, Listing, Node, Use, argument, dotted, parsing
from graphweld.formats.pasted import searching

_HEADER = searching(r"\bdef forward\(")
_CLASS = re.compile(r"\bclass (\w+)\(")
_MEMBER = searching(r"\bself\.(\w+)")
_REPRO_SIZE = searching(r"\breader\.symint\((\d+)\) *# (\w+)")
_REPRO_TENSOR = searching(r"\breader\.tensor\(\w+, \(([^()]*)\)([^#\n]{0,300})# (\w+)")
_COMMENT = re.compile(rf"({STRING})|#.*")
_BARE_TYPE = re.compile(rf"{STRING}|(?<=: )(\w+\[[^\]]*\])")  # until 2023 types had no quotes, and `f32[]` is no Python
# PyTorch 2.0 annotates the names in this assignment, as Python allows only for parameters.
_TYPED_LEAVES = re.compile(r"^(?=[^;=]*:)([^;=]*), = fx_pytree\.tree_flatten_spec\(.*")
_FREEING = re.compile(r";  (?:\w+ = )++None$")
_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift"},
    **{ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor"},
    **{ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert", ast.Not: "not_"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
    **{ast.Is: "is_", ast.IsNot: "is_not", ast.In: "in", ast.NotIn: "not_in"},
}


def listings(text: str) -> list[Listing]:
    """Each graph runs from `def forward` to its `return`, or else to the next such line or the end of the text."""
    lines = [line.strip() for line in text.split("\n")]
    found: list[Listing] = []
    for number, line in enumerate(lines, 1):
        if (header := _HEADER.search(line)) and "code: " not in line[: header.start()]:  # a comment quotes the source
            found.append(Listing(" ".join(lines[max(number - 3, 0) : number - 1]), [], {}))
            found[-1].add(number, line[header.start() :])
        elif found and not found[-1].is_whole and (code := _uncommented(line)):
            found[-1].add(number, code, may_continue=";" not in found[-1].statements[-1][1])
    found = _nested(found)
    # The module's own source often comes first. Only generated code has semicolons.
    return [listing for listing in found if any(";" in code for _, code in listing.statements)] or found


def _uncommented(line: str) -> str:
    return _COMMENT.sub(r"\1", line).rstrip() if "#" in line else line


def _nested(listings: Sequence[Listing]) -> list[Listing]:
    """The outermost graphs. A subgraph is a class that an earlier graph mentions, and they are printed depth first."""
    outermost = []
    path: list[tuple[Listing, set[str]]] = []  # each enclosing graph, with the names that it has yet to be given
    for listing in listings:
        name = "".join(_CLASS.findall(listing.title)[-1:])
        while path and name not in path[-1][1]:
            path.pop()
        if path:
            path[-1][0].subgraphs[name] = listing
            path[-1][1].remove(name)
        else:
            outermost.append(listing)
        path.append((listing, {word for _, code in listing.statements for word in _MEMBER.findall(code)}))
    return outermost


def repro_types(text: str) -> dict[str, str]:
    """The inputs' types in a script of PyTorch's minifier, such as fx_graph_runnable.py."""
    found = {name: f"Sym({size})" for size, name in _REPRO_SIZE.findall(text)}
    for sizes, options, name in _REPRO_TENSOR.findall(text):
        dtype = re.search(r"dtype=(torch\.\w+)", options)
        found[name] = f"{dtype[1] if dtype else 'f32'}[{sizes.rstrip(',')}]"
    return found


def parse(listing: Listing, where: Origin) -> list[Node]:
    """The nodes, of which the last is the output."""
    method = _Method()
    for at, (number, code) in enumerate(listing.statements):
        with parsing(code, where._replace(line=number)):
            method.line = number
            quoted = _BARE_TYPE.sub(lambda match: repr(match[1]) if match[1] else match[0], _FREEING.sub("", code))
            quoted = _TYPED_LEAVES.sub(r"def leaves(self, \1): pass", quoted)
            for statement in ast.parse(quoted if at else f"{quoted} pass").body:
                method.read(statement)
    return method.nodes


class _Method:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.defined: set[str] = set()
        self.declared: dict[str, str | None] = {}
        self.line = 0

    def read(self, statement: ast.stmt) -> None:
        match statement:
            case ast.FunctionDef(args=ast.arguments(args=[_, *parameters])):
                self.nodes.clear()
                for parameter in parameters:
                    self._add(parameter.arg, "placeholder", parameter.arg, type=_type(parameter.annotation))
            case ast.AnnAssign(ast.Name(name), annotation, None):
                self.declared[name] = _type(annotation)
            case ast.Assign([ast.Tuple(names)], ast.Call(function)) if "tree_" in ast.unparse(function):
                self.nodes.clear()  # the real inputs are the leaves of the method's parameters
                for name in map(ast.unparse, names):
                    self._add(name, "placeholder", name, type=self.declared.get(name))
            case ast.Assign(_, ast.Constant(None)):
                pass  # frees memory
            case ast.Assign([ast.Name(name)], value):
                self._assign(name, value, None)
            case ast.AnnAssign(ast.Name(name), annotation, ast.expr() as value):
                self._assign(name, value, _type(annotation))
            case ast.Assign([ast.Subscript(tensor, key)], value):
                self._add("", "call_function", "operator.setitem", [tensor, key, value])
            case ast.AugAssign(ast.Name(name) as left, operator, right):
                self._add(name, "call_function", f"operator.i{_OPERATORS[type(operator)].rstrip('_')}", [left, right])
            case ast.Expr(ast.Call() as call):
                self._assign("", call, None)
            case ast.Return(ast.Call(function, [result, *_])) if ast.unparse(function).endswith("tree_unflatten"):
                self._add("output", "output", "output", [result])
            case ast.Return(result):
                self._add("output", "output", "output", [result or ast.Constant(None)])
            case _:
                raise ValueError("it is not a node")

    def _assign(self, name: str, value: ast.expr, printed: str | None) -> None:
        opcode, target, args = self._operation(value)
        keywords = value.keywords if isinstance(value, ast.Call) else []
        self._add(name, opcode, target, args, {str(word.arg): self._argument(word.value) for word in keywords}, printed)

    def _argument(self, tree: ast.expr) -> Any:
        """An operation among the arguments, as TorchScript's `code` and people write them, becomes a node."""
        if isinstance(tree, ast.Tuple | ast.List):
            return (tuple if isinstance(tree, ast.Tuple) else list)(map(self._argument, tree.elts))
        if not self._computes(tree):
            return argument(tree)
        self._assign(name := f"{self.line}:{tree.col_offset}:{tree.end_col_offset}", tree, None)
        return Use(name)

    def _computes(self, tree: ast.expr) -> bool:
        """Whether `tree` is more than a literal, such as `-inf`, `torch.int64` or `device(type='cpu')`."""
        match tree:
            case ast.Call(function):
                return dotted(function) not in ("slice", "device", "torch.device")
            case ast.Attribute(ast.Name(name)) | ast.UnaryOp(operand=ast.Name(name)):
                return name == "self" or name in self.defined
            case ast.Attribute(inner) | ast.UnaryOp(operand=inner):
                return self._computes(inner)
        return isinstance(tree, ast.BinOp | ast.Subscript) or (isinstance(tree, ast.Compare) and len(tree.ops) == 1)

    def _operation(self, value: ast.expr) -> tuple[str, str, Sequence[ast.expr]]:
        match value:
            case _ if path := _path(value):
                return "get_attr", path, []
            case ast.Call(function, args) if path := _path(function):
                return "call_module", path, args
            case ast.Call(ast.Attribute(ast.Name(name) as receiver, method), args) if name in self.defined:
                return "call_method", method, [receiver, *args]
            case ast.Call(ast.Name(function), args):
                return "call_function", f"builtins.{function}", args
            case ast.Call(function, args):
                return "call_function", dotted(function), args
            case ast.Attribute(owner, name):
                return "call_function", "builtins.getattr", [owner, ast.Constant(name)]
            case ast.Subscript(owner, key):
                return "call_function", "operator.getitem", [owner, key]
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return "call_function", f"operator.{_OPERATORS[type(operator)]}", [left, right]
            case ast.UnaryOp(sign, operand):
                return "call_function", f"operator.{_OPERATORS[type(sign)]}", [operand]
        return "call_function", "operator.pos", [value]

    def _add(
        self,
        name: str,
        opcode: str,
        target: str,
        args: Sequence[ast.expr] = (),
        kwargs: dict[str, Any] | None = None,
        type: str | None = None,
    ) -> None:
        self.nodes.append(Node(name, opcode, target, tuple(map(self._argument, args)), kwargs or {}, self.line, type))
        self.defined.add(name)


def _type(annotation: ast.expr | None) -> str | None:
    if isinstance(annotation, ast.Constant):
        return str(annotation.value)
    return None if annotation is None else ast.unparse(annotation)


def _path(tree: ast.expr) -> str | None:
    """The dotted name in `self.a.b` or `getattr(self.a, "0")`."""
    match tree:
        case ast.Attribute(owner, name) | ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name))]):
            if isinstance(owner, ast.Name):
                return name if owner.id == "self" else None
            return (path := _path(owner)) and f"{path}.{name}"
    return None
