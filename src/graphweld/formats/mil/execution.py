"""Runs a MIL function against the builder, whether it was parsed from text or from a package's protobuf."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from graphweld import ops
from graphweld.errors import Origin, ReadError
from graphweld.formats.known import known
from graphweld.formats.mil.blobs import Blobs
from graphweld.formats.mil.constants import Constants, printed_type
from graphweld.formats.mil.operations import OPERATIONS
from graphweld.formats.mil.sizes import restated
from graphweld.formats.mil.syntax import Block, Declaration, Literal, Statement, Type, Variable
from graphweld.formats.printed_types import contradiction
from graphweld.formats.reading import Assembly, undefined_value, unknown_operations
from graphweld.formats.tables import as_tensors
from graphweld.ir import Array, Graph, TensorType, Value, current
from graphweld.ir.types import I64

# These are run here, not from the table, since they work on blocks or on what is not a tensor.
STRUCTURAL = ("classify", "cond", "while_loop")


def run_function(function: Block, assembly: Assembly, blobs: Blobs) -> Graph:
    unknown: dict[str, Origin] = {}
    for statement in function.walk():
        if statement.operation not in OPERATIONS and statement.operation not in STRUCTURAL:
            unknown.setdefault(statement.operation, assembly.request.origin(statement.line))
    if unknown:
        raise unknown_operations(unknown)
    return _Program(assembly, blobs).run(function)


def _holds_labels(statement: Statement) -> bool:
    """Only `classify` takes a constant list, and its classes are not needed."""
    return statement.operation == "const" and any(type.container == "list" for type, _ in statement.results)


def _printed_split(statement: Statement, arguments: Mapping[str, Any]) -> dict[str, Array]:
    """Ten sizes or more are kept with the weights. Where those are missing, the results' types still show them."""
    match arguments:
        case {"split_sizes": Value() as given, "axis": np.ndarray(shape=()) as axis} if given.made_by(ops.missing):
            with suppress(IndexError, TypeError):  # a size is not printed, or the axis is none of theirs
                return {"split_sizes": np.array([type.shape[axis.item()] for type, _ in statement.results], I64)}
    return {}


class _Program:
    def __init__(self, assembly: Assembly, blobs: Blobs) -> None:
        self.assembly, self.request = assembly, assembly.request
        self.constants = Constants(assembly, blobs)
        self.values: ChainMap[str, Any] = ChainMap()  # a tensor, an array or a string; a map for each open block
        self.states: dict[Value, Value] = {}  # each state input, and what it holds now
        self.sizes: set[Value] = set()  # the tensors that are computed from variable shapes alone
        self.labels: set[str] = set()  # the results of classifiers that are not tensors

    def run(self, function: Block) -> Graph:
        assembly = self.assembly
        for parameter in function.parameters:
            with assembly.at(self.request.origin(function.line, name=parameter.name)):
                self.declare_input(parameter)
        for name, shape in function.limited:
            default = "x".join(map(str, shape))
            assembly.note(f"the model allows {name} only some shapes, by default {default}, but others are not refused")
        self.execute_all(function)
        line = function.statements[-1].line if function.statements else function.line
        with assembly.at(self.request.origin(line and line + 1)):
            for name in self.request.outputs or ():
                if isinstance(self.values.get(name), np.ndarray):
                    assembly.named[name] = ops.constant(self.values[name])
            tensors = zip(function.results, map(self.result, function.results))
            outputs = [(result.name, value) for result, value in tensors if result.name not in self.labels]
        written = {name: self.states[x] for name, x in assembly.inputs.items() if self.states.get(x, x) is not x}
        return assembly.graph(outputs, written)

    def declare_input(self, parameter: Declaration) -> None:
        declared, name = parameter
        is_state = declared.container == "state"
        printed = printed_type(declared._replace(container=None) if is_state else declared)
        type = self.assembly.type_of(name, printed.with_symbols(name), printed.dtype)
        assert type is not None
        value = self.values[name] = self.assembly.input(name, type)
        if is_state:
            self.states[value] = value

    def result(self, result: Any) -> Value:
        if isinstance(result, Variable) and isinstance(value := as_tensors(self.evaluate(result, "")), Value):
            return value
        raise ReadError("the results of a function or a block must be the names of tensors")

    def execute_all(self, block: Block) -> None:
        for statement in block.statements:
            name = statement.results[0].name if statement.results else None
            with current().at(self.request.origin(statement.line, statement.operation, name)):
                if statement.operation == "classify":
                    self.classify(statement)
                elif not _holds_labels(statement):
                    self.define(statement.results, self.execute(statement, name or statement.operation))

    def execute(self, statement: Statement, name: str) -> Sequence[Any]:
        operation = statement.operation
        arguments = {
            key: self.evaluate(argument, name if operation == "const" else f"{name}.{key}", operation)
            for key, argument in statement.arguments.items()
        }
        match operation, statement.blocks, as_tensors(tuple(arguments.values())) if statement.blocks else None:
            case "cond", [then, otherwise], (Value() as flag,) if "pred" in arguments:
                return self.cond(flag, then, otherwise)
            case "while_loop", [condition, body], (initial,) if "loop_vars" in arguments:
                return self.while_loop(initial if isinstance(initial, tuple) else [initial], condition, body)
        if statement.blocks or operation in STRUCTURAL:
            raise ReadError(f"{operation} does not take {len(statement.blocks)} blocks and {list(arguments)}")
        if operation.startswith("constexpr_"):
            names = [result.name for result in statement.results] or [name]
            if weights := self.constants.compressed(operation, arguments, names):
                return weights
        if operation == "split":
            arguments |= _printed_split(statement, arguments)
        found = OPERATIONS.apply(operation, (), arguments, states=self.states)
        is_size = operation == "shape" or self.are_sizes(tuple(arguments.values()))
        if is_size and isinstance(found, Value) and (sizes := restated(found)):
            self.sizes.add(sizes)
            return [sizes]
        return found if isinstance(found, list | tuple) else [found]

    def are_sizes(self, operands: tuple[Any, ...]) -> bool:
        """Whether the tensors among these all come from shapes."""
        return all(
            self.are_sizes(x) if isinstance(x, tuple) else not isinstance(x, Value) or x in self.sizes for x in operands
        )

    def define(self, declarations: Sequence[Declaration], values: Sequence[Any]) -> None:
        if len(values) != len(declarations):
            raise ReadError(f"there are {len(values)} results or operands, but {len(declarations)} are named")
        for (declared, name), value in zip(declarations, values):
            if name in self.values.maps[0]:
                raise ReadError(f"{name} is defined twice", remedy="Check for a line that was copied twice.")
            if declared.container == "list":  # held as a tensor with a row for each item
                declared = Type(declared.element, (None, *declared.shape))
            if isinstance(value, str) != (declared.element == "string"):
                raise contradiction(declared.element, repr(value))
            if not isinstance(value, str):
                printed_type(declared).check(TensorType(value.shape, value.dtype))
            if isinstance(value, Value):
                # The converter may know a size that was computed here from data, as that of x[i : i + 1].
                shape = [found if size is None else size for size, found in zip(declared.shape, value.shape)]
                value = value if tuple(shape) == value.shape else ops.relabel(value, shape)
                if current() is self.assembly:
                    self.assembly.named[name] = value
            self.values[name] = value

    def evaluate(self, argument: Any, name: str, operation: str = "const") -> Any:
        """An argument's value. If it is a weight, it is called `name`."""
        match argument:
            case Variable(variable):
                if variable not in self.values:
                    raise undefined_value(variable)
                return self.values[variable]
            case Literal():
                return self.constants.evaluate(argument, name, is_operand=not operation.startswith("const"))
        return tuple(self.evaluate(item, f"{name}.{at}", operation) for at, item in enumerate(argument))

    def call(self, block: Block, operands: Sequence[Value] = ()) -> list[Value]:
        self.values = self.values.new_child()
        self.define(block.parameters, operands)
        self.execute_all(block)
        results = [self.result(result) for result in block.results]
        self.values = self.values.parents
        return results

    def states_written_in(self, *blocks: Block) -> list[Value]:
        """These pass through a branch or a loop as further results."""
        writes = (s for block in blocks for s in block.walk() if s.operation in ("write_state", "coreml_update_state"))
        names = {argument.name for s in writes for argument in s.arguments.values() if isinstance(argument, Variable)}
        return [x for name, x in self.assembly.inputs.items() if name in names and x in self.states]

    def take_states(self, states: Sequence[Value], values: Sequence[Value]) -> list[Value]:
        """Sets the states to the first of `values`, and returns the rest."""
        self.states.update(zip(states, values))
        return list(values[len(states) :])

    def cond(self, flag: Value, then: Block, otherwise: Block) -> list[Value]:
        if (decided := known(flag)) is not None and decided.size == 1 and decided.dtype == bool:
            return self.call(then if decided.item() else otherwise)
        states = self.states_written_in(then, otherwise)
        before = [self.states[x] for x in states]

        def arm(block: Block) -> list[Value]:
            self.take_states(states, before)
            results = self.call(block)
            return [*(self.states[x] for x in states), *results]

        return self.take_states(states, ops.branch(flag, lambda: arm(then), lambda: arm(otherwise)))

    def while_loop(self, initial: Sequence[Value], condition: Block, body: Block) -> list[Value]:
        if len(condition.results) != 1 or not all(isinstance(value, Value) for value in initial):
            raise ReadError("a loop carries tensors, and its condition gives one result")
        states = self.states_written_in(condition, body)

        def tested(variables: Sequence[Value]) -> tuple[Value, list[Value]]:
            (flag,) = self.call(condition, variables)
            return flag, [*(self.states[x] for x in states), *variables]

        def step(_: Value, carried: list[Value]) -> tuple[Value, list[Value], list[Value]]:
            return *tested(self.call(body, self.take_states(states, carried))), []

        return self.take_states(states, ops.while_loop(step, *tested(initial))[0])

    def classify(self, statement: Statement) -> None:
        """A classifier's label and its dictionary of probabilities are not tensors, so a tensor stands for both."""
        if len(statement.results) != 2 or "probabilities" not in statement.arguments:
            raise ReadError("classify takes probabilities, and gives a label and a dictionary")
        label, table = (result.name for result in statement.results)
        self.values[label] = self.values[table] = self.result(statement.arguments["probabilities"])
        self.labels.add(label)
        self.assembly.note(f"the class label {label} is left out, and {table} is a tensor in the order of the classes")
