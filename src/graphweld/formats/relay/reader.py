"""Runs a parsed Relay program against the builder. Functions are inlined, and tuples exist only here."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Sequence
from math import inf
from typing import Any, NamedTuple

from graphweld import ops
from graphweld.errors import Error, InputError, ReadError, UnsupportedError
from graphweld.formats.known import known
from graphweld.formats.printed_types import Printed, contradiction, note_if_rounded
from graphweld.formats.reading import Assembly, Request, needs_shapes, undefined_value
from graphweld.formats.relay import preprocessing, syntax
from graphweld.formats.relay.constants import Constants
from graphweld.formats.relay.metadata import Metadata
from graphweld.formats.relay.omitted_attributes import Records
from graphweld.formats.relay.operations import OPERATIONS
from graphweld.formats.relay.operations.arithmetic import OF_ONE_DTYPE
from graphweld.formats.relay.reachability import Reachability
from graphweld.formats.relay.syntax import Block, Call, Conditional, Expression, Function, Meta, Module, Type, Variable
from graphweld.formats.relay.weight_shapes import layer_weights, weight_shape
from graphweld.ir import Graph, Shape, Value, current
from graphweld.ir.types import F32, FLOATS, I32, INTEGERS

# In mid-2020 these took an attribute as further operands too. Each has its name, and how many operands come first.
_REPEATED = {
    **{"reshape": ("newshape", 1), "strided_slice": ("begin", 1), "topk": ("k", 1)},
    **{"broadcast_to": ("shape", 1), "full": ("shape", 1), "zeros": ("shape", 0), "ones": ("shape", 0)},
}
_MOST_UNROLLED = 256  # steps; deciding each one evaluates all before it

Scope = ChainMap[str, Any]  # a name stands for a tensor, a closure or a tuple of those


class Closure(NamedTuple):
    function: Function
    scope: Scope


def read(text: str, request: Request) -> Graph:
    is_marked = preprocessing.DEVICE_MARK.search(text)
    text = preprocessing.as_function(preprocessing.without_objects(text))
    module = Module(text, request.origin())
    with Assembly(request) as assembly:
        entry = assembly.choose_function(list(module.spans))
        if is_marked:
            assembly.note("the dump assigns values to devices; that is ignored")
        metadata = Metadata(text, *module.extent(entry), request.origin())
        is_late = bool(preprocessing.LATE_MARK.search(text))
        return _Program(module, metadata, Reachability(module, entry, request), assembly, is_late).run(
            module.function(entry)
        )


class _Program:
    def __init__(
        self, module: Module, metadata: Metadata, reachable: Reachability, assembly: Assembly, is_late: bool
    ) -> None:
        self.module, self.assembly, self.origin = module, assembly, assembly.request.origin
        self.metadata, self.is_late = metadata, is_late
        self.records = Records(assembly, metadata, reachable.records)
        self.constants = Constants(assembly, metadata, reachable.constants)
        self.untyped: dict[str, Value | None] = {}  # weights, each known once a layer has used it
        self.running: list[Function] = []
        self.in_branches: dict[str, Expression] = {}  # TVM prints a shared value in the first branch that needs it

    def run(self, main: Function) -> Graph:
        count, names = (main.attributes.get(key) for key in ("num_input", "output_tensor_names"))
        self.constants.are_weights = not isinstance(count, syntax.Number)
        with self.assembly.at(self.origin(main.line)):
            try:
                result = self.body(main, self.inputs(main, count.value if isinstance(count, syntax.Number) else inf))
            except Error as error:
                self.constants.explain(error, self.records.lacking())
                raise
            values = _flatten(result)
        labels = [name for name in names.items if isinstance(name, str)] if isinstance(names, syntax.Group) else []
        outputs = [(labels[at] if len(labels) == len(values) else None, value) for at, value in enumerate(values)]
        self.records.check_all_used()
        return self.assembly.graph(outputs)

    def inputs(self, main: Function, count: float) -> Scope:
        """The parameters after the first `count` are weights."""
        scope, shapeless = Scope(), []
        for at, (name, printed, _) in enumerate(main.parameters):
            if at >= count and isinstance(printed, Printed) and None not in printed.shape:
                scope[name] = self.assembly.absent_constant(name, printed.with_symbols(name), printed.dtype)
            elif printed is not None:
                scope[name] = self.input(name, printed)
            elif type := self.assembly.type_of(name):
                scope[name] = self.assembly.input(name, type)
            elif any(isinstance(node, Variable) and node.name == name for node in syntax.walk(main.body)):
                shapeless.append(name)
            else:
                self.assembly.note(f"input {name} has no type and nothing uses it, so it is dropped")
        if shapeless and not layer_weights(main.body).issuperset(shapeless):
            raise needs_shapes(shapeless, self.origin(main.line))
        self.untyped = dict.fromkeys(shapeless)
        return scope

    def input(self, name: str, printed: Type) -> Any:
        if isinstance(printed, tuple):
            return tuple(self.input(f"{name}.{at}", field) for at, field in enumerate(printed))
        type = printed and self.assembly.type_of(name, printed.with_symbols(name), printed.dtype)
        if type is None:
            raise UnsupportedError(f"input {name} is not a tensor", remedy="Choose a function of tensors.")
        return self.assembly.input(name, type)

    def evaluate(self, node: Expression, scope: Scope, printed: Type = None, name: str | None = None) -> Any:
        """The value of `node`, given the type printed for it and the name that it is bound to."""
        match node:
            case Variable():
                return self.look_up(node, scope)
            case syntax.Typed(inner, type, line):
                with current().at(self.origin(line, name=name)):
                    return _checked(self.evaluate(inner, scope, type, name), type)
            case Call(syntax.Operator(operation)):
                with current().at(self.origin(node.line, operation, name)):
                    return self.operate(operation, node, scope, printed)
            case Call():
                with current().at(self.origin(node.line, name=name)):
                    return self.call(node, scope)
            case syntax.Number(value, dtype):
                note_if_rounded(value)
                return _literal(value, printed.dtype if isinstance(printed, Printed) else dtype)
            case Meta("Constant"):
                with current().at(self.origin(node.line)):
                    return self.constants.value(node, printed)
            case syntax.Group(items):
                return tuple(self.evaluate(item, scope) for item in items)
            case syntax.Projection(inner, field):
                return _field(self.evaluate(inner, scope), field)
            case Function():
                return Closure(node, scope)
            case syntax.Global(called, line):
                if called not in self.module.spans:
                    raise undefined_value(f"@{called}", self.origin(line))
                return Closure(self.module.function(called), Scope())
            case Block():
                return self.evaluate(node.result, self.bind(node, scope), printed, name)
            case Conditional():
                with current().at(self.origin(node.line, "if", name)):
                    return self.branch(node, scope)
        raise ReadError(f"{node!r} is not a value", remedy="Check this line for text that was lost in copying.")

    def look_up(self, variable: Variable, scope: Scope) -> Any:
        """Names may hold dots, so `%a.0` is a field of `%a` only if there is no such name."""
        name, fields = variable.name, list[int]()
        if name in self.untyped and name not in scope:
            if (weight := self.untyped[name]) is None:
                raise needs_shapes([name], self.origin(variable.line))
            return weight
        while name not in scope:
            if name in self.in_branches:
                scope[name] = self.evaluate(self.in_branches[name], scope, name=name)
                break
            name, _, field = name.rpartition(".")
            if not field.isdecimal() or not name:
                raise undefined_value(f"%{variable.name}", self.origin(variable.line))
            fields.insert(0, int(field))
        value = scope[name]
        for at in fields:
            value = _field(value, at)
        return value

    def bind(self, block: Block, outer: Scope) -> Scope:
        scope = outer.new_child()
        for name, node, line in block.bindings:
            with current().at(self.origin(line, name=name)):
                scope[name] = self.evaluate(node, scope, name=name)
            if current() is self.assembly:
                self.offer(name, scope[name])
        return scope

    def offer(self, name: str, value: Any) -> None:
        """Makes a value available to `outputs=`. A function that is called twice offers those of its first call."""
        if isinstance(value, Value):
            self.assembly.named.setdefault(name, value)
        elif type(value) is tuple:
            for at, field in enumerate(value):
                self.offer(f"{name}.{at}", field)

    def operate(self, operation: str, call: Call, scope: Scope, printed: Type) -> Any:
        records = [node for node in call.operands if isinstance(node, Meta) and node.kind.endswith("Attrs")]
        attributes = {key: _attribute(node, self.metadata) for key, node in call.attributes.items()}
        attributes.pop("attrs_type_key", None)  # which only tells TVM's parser what record to make
        repeated, count = _REPEATED.get(operation, (None, None))
        nodes = call.operands if attributes.get(repeated or "") is None else call.operands[:count]
        operands: list[Any] = []
        for node in (node for node in nodes if node not in records):
            if operands and isinstance(node, Variable) and node.name not in scope:
                self.infer_weight(node.name, weight_shape(operation, operands[0], attributes), operands[0])
            operands.append(self.evaluate(node, scope))
        if operation in OF_ONE_DTYPE and len(operands) == len(nodes) >= 2:
            operands[-2:] = _matched(nodes[-2], *operands[-2:]), _matched(nodes[-1], *operands[:-3:-1])
        for record in records:
            attributes |= self.records.attributes(record, operation, operands, printed)
        return OPERATIONS.apply(operation, operands, attributes, printed=printed, is_late=self.is_late)

    def infer_weight(self, name: str, shape: Shape | None, data: Value) -> None:
        if shape is not None and name in self.untyped and self.untyped[name] is None:
            self.untyped[name] = weight = self.assembly.absent_constant(name, shape, data.dtype)
            self.assembly.note(
                f"{name} has no printed type, so it is a weight of the {weight.type} that its layer needs"
            )

    def call(self, call: Call, scope: Scope) -> Any:
        closure = self.evaluate(call.callee, scope)
        if not isinstance(closure, Closure):
            raise ReadError("the value called here is not a function")
        function = closure.function
        if len(call.operands) != len(function.parameters):
            raise ReadError(f"the function takes {len(function.parameters)} arguments, not {len(call.operands)}")
        # A constant that is printed without its type takes the parameter's.
        arguments = [
            _checked(self.evaluate(node, scope, parameter.type if isinstance(node, Meta) else None), parameter.type)
            for node, parameter in zip(call.operands, function.parameters)
        ]
        if again := self.tail_call(closure):
            return self.loop(closure, again, arguments)
        return self.body(function, _enter(closure, arguments))

    def body(self, function: Function, scope: Scope) -> Any:
        if any(function is outer for outer in self.running):
            remedy = "Write it as a loop: if (condition) { ...; %loop(next) } else { result }."
            raise UnsupportedError("this form of recursion is not supported", remedy=remedy)
        self.running.append(function)
        result = _checked(self.evaluate(function.body, scope, function.result), function.result)
        self.running.pop()
        return result

    def branch(self, node: Conditional, scope: Scope) -> Any:
        (condition,) = _flatten(self.evaluate(node.condition, scope))
        self.in_branches |= {name: value for name, value, _ in (*node.then.bindings, *node.otherwise.bindings)}
        decided = known(condition)
        if decided is not None and decided.dtype == bool and decided.size == 1:
            return self.evaluate(node.then if decided.item() else node.otherwise, scope)
        results = []

        def arm(block: Block) -> list[Value]:
            results.append(self.evaluate(block, scope))
            return _flatten(results[-1])

        values = ops.branch(condition, lambda: arm(node.then), lambda: arm(node.otherwise))
        return _nest(iter(values), results[0])

    def tail_call(self, closure: Closure) -> Call | None:
        """The inner call, if the function is Relay's loop: `if (...) { ...; itself(...) } else { ... }`."""
        last = _untyped(closure.function.body.result)
        match isinstance(last, Conditional) and _untyped(last.then.result):
            case Call(Variable(name)) as call if closure.scope.get(name) is closure:
                return call
            case Call(syntax.Global(name)) as call if name in self.module.spans:
                return call if self.module.function(name) is closure.function else None
        return None

    def loop(self, closure: Closure, again: Call, initial: Sequence[Any]) -> Any:
        body = closure.function.body
        choice = _untyped(body.result)

        def test(state: Sequence[Value]) -> tuple[Value, Scope]:
            scope = self.bind(body, _enter(closure, _nest(iter(state), tuple(initial))))
            return _flatten(self.evaluate(choice.condition, scope))[0], scope

        def step(_: Value, state: list[Value]) -> tuple[Value, list[Value], list[Value]]:
            following = _flatten(self.evaluate(syntax.Group(again.operands), self.bind(choice.then, test(state)[1])))
            if len(following) != len(state):
                raise ReadError(f"the loop carries {len(state)} tensors, but passes on {len(following)}")
            return test(following)[0], following, []

        if any(isinstance(type, Printed) and None in type.shape for _, type, _ in closure.function.parameters):
            # A value may grow at each step, which only a loop that is unrolled can express.
            for _ in range(_MOST_UNROLLED):
                flag, scope = test(_flatten(tuple(initial)))
                if (decided := known(flag)) is None or decided.dtype != bool or decided.size != 1:
                    break
                if not decided.item():
                    return self.evaluate(choice.otherwise, scope)
                initial = self.evaluate(syntax.Group(again.operands), self.bind(choice.then, scope))
                if len(initial) != len(closure.function.parameters):
                    raise ReadError(f"the loop takes {len(closure.function.parameters)} arguments, not {len(initial)}")
        first = _flatten(tuple(initial))
        final, _ = ops.while_loop(step, test(first)[0], first)
        return self.evaluate(choice.otherwise, test(final)[1])


def _enter(closure: Closure, arguments: Sequence[Any]) -> Scope:
    return closure.scope.new_child({p.name: value for p, value in zip(closure.function.parameters, arguments)})


def _untyped(node: Expression) -> Expression:
    while isinstance(node, syntax.Typed):
        node = node.value
    return node


def _literal(value: float, dtype: Any) -> Value:
    try:
        return ops.constant(value, dtype)
    except (OverflowError, ValueError):
        raise ReadError(f"{value} is not a value of {dtype}") from None


def _matched(node: Expression, value: Any, other: Any) -> Any:
    """Printers before 2021 give no literal its width, which must be that of the operand beside it."""
    is_bare = isinstance(node, syntax.Number) and node.dtype in (I32, F32) and isinstance(other, Value)
    if is_bare and other.dtype != node.dtype and other.dtype in (INTEGERS if node.dtype == I32 else FLOATS):
        return _literal(node.value, other.dtype)
    return value


def _attribute(node: Expression, metadata: Metadata) -> Any:
    match node:
        case syntax.Number(value):
            return value
        case syntax.Group(items):
            return [_attribute(item, metadata) for item in items]
        case syntax.Operator(name):
            return None if name in ("None", "nullptr") else name
        case syntax.Typed(inner) | Block((), inner):
            return _attribute(inner, metadata)
        case Meta(kind) if metadata and kind.endswith(("Imm", "String")):
            return metadata.value(node)
        case str() | Meta():
            return node
    raise ReadError("an attribute must be a number, a string or a list of those")


def _checked(value: Any, printed: Type) -> Any:
    if isinstance(printed, Printed) and isinstance(value, Value):
        printed.check(value.type)
    elif isinstance(printed, tuple) and type(value) is tuple and len(value) == len(printed):
        for field, field_type in zip(value, printed):
            _checked(field, field_type)
    elif printed is not None:
        raise contradiction(_describe(printed), _describe(value))
    return value


def _describe(value: Any) -> str:
    if isinstance(value, tuple):
        return "a function" if isinstance(value, Closure) else f"a tuple of {len(value)}"
    return str(value.type if isinstance(value, Value) else value)


def _field(value: Any, at: int) -> Any:
    if type(value) is not tuple or at >= len(value):
        raise ReadError(f"{_describe(value)} has no field {at}")
    return value[at]


def _flatten(value: Any) -> list[Value]:
    if isinstance(value, Closure):
        raise InputError("a function stands where tensors are needed", remedy="Choose another with function=.")
    return [value] if isinstance(value, Value) else [tensor for field in value for tensor in _flatten(field)]


def _nest(values: Iterator[Value], like: Any) -> Any:
    return next(values) if isinstance(like, Value) else tuple(_nest(values, field) for field in like)
