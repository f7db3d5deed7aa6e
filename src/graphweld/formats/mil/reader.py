"""Runs a parsed MIL function against the builder. Small constants stay arrays until an operation wants a tensor."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphweld import ops
from graphweld.errors import Origin, ReadError, UnsupportedError
from graphweld.formats.mil import syntax
from graphweld.formats.mil.blobs import Blobs
from graphweld.formats.mil.dtypes import dtype_named
from graphweld.formats.mil.operations import OPERATIONS
from graphweld.formats.mil.syntax import Blob, Declaration, Function, Literal, Statement, Type, Variable
from graphweld.formats.printed import Printed, contradiction
from graphweld.formats.reading import Assembly, Request, undefined_value, unknown_operations
from graphweld.formats.tables import as_tensors
from graphweld.ir import Array, DType, Graph, TensorType, Value
from graphweld.ir.types import BOOL, FLOATS


def read(text: str, request: Request) -> Graph:
    with Assembly(request) as assembly:
        spans = syntax.find_functions(text)
        function = syntax.parse_function(text, spans[assembly.choose_function(list(spans))], request.origin())
        unknown: dict[str, Origin] = {}
        for statement in function.statements:
            if statement.operation not in OPERATIONS:
                unknown.setdefault(statement.operation, request.origin(statement.line))
        if unknown:
            raise unknown_operations(unknown)
        return _Program(assembly).run(function)


class _Program:
    def __init__(self, assembly: Assembly) -> None:
        self.assembly, self.request = assembly, assembly.request
        self.blobs = Blobs(self.request.path)
        self.values: dict[str, Any] = {}  # a tensor, an array or a string
        self.states: dict[Value, Value] = {}  # each state input, and what it holds now

    def run(self, function: Function) -> Graph:
        assembly, line = self.assembly, function.line
        for parameter in function.parameters:
            with assembly.at(self.request.origin(line, name=parameter.name)):
                self.declare_input(parameter)
        for statement in function.statements:
            line, name = statement.line, statement.results[0].name if statement.results else None
            with assembly.at(self.request.origin(line, statement.operation, name)):
                self.execute(statement, name or statement.operation)
        with assembly.at(self.request.origin(line + 1)):
            for name in self.request.outputs or ():
                if isinstance(self.values.get(name), np.ndarray):
                    assembly.named[name] = ops.constant(self.values[name])
            outputs = [self.output(result) for result in function.results]
        written = {name: self.states[x] for name, x in assembly.inputs.items() if self.states.get(x, x) is not x}
        return assembly.graph(outputs, written)

    def declare_input(self, parameter: Declaration) -> None:
        declared, name = parameter
        is_state = declared.container == "state"
        printed = _printed(declared._replace(container=None) if is_state else declared)
        type = self.assembly.type_of(name, printed.with_symbols(name), printed.dtype)
        assert type is not None
        value = self.values[name] = self.assembly.input(name, type)
        if is_state:
            self.states[value] = value

    def output(self, result: Any) -> tuple[str, Value]:
        if isinstance(result, Variable) and isinstance(value := as_tensors(self.evaluate(result, "")), Value):
            return result.name, value
        raise ReadError("a function's results must be the names of tensors")

    def execute(self, statement: Statement, name: str) -> None:
        arguments = {
            key: self.evaluate(argument, name if statement.operation == "const" else f"{name}.{key}")
            for key, argument in statement.arguments.items()
        }
        found = OPERATIONS.apply(statement.operation, (), arguments, states=self.states)
        results = found if isinstance(found, list | tuple) else [found]
        if len(results) != len(statement.results):
            raise ReadError(f"the operation gives {len(results)} results, but {len(statement.results)} are named")
        for (declared, result_name), value in zip(statement.results, results):
            if result_name in self.values:
                raise ReadError(f"{result_name} is defined twice", remedy="Check for a line that was copied twice.")
            if isinstance(value, str) != (declared.element == "string"):
                raise contradiction(declared.element, repr(value))
            if not isinstance(value, str):
                _printed(declared).check(TensorType(value.shape, value.dtype))
            self.values[result_name] = value
            if isinstance(value, Value):
                self.assembly.named[result_name] = value

    def evaluate(self, argument: Any, name: str) -> Any:
        """An argument's value. If it is a weight, it is called `name`."""
        match argument:
            case Variable(variable):
                if variable not in self.values:
                    raise undefined_value(variable)
                return self.values[variable]
            case Literal(Type("string", (), None), str(token)):
                return token.strip('"')
            case Literal(declared, data):
                printed = _printed(declared)
                shape: Any = printed.shape
                if None in shape:
                    raise ReadError(f"a constant cannot have the type {printed}")
                if isinstance(data, Blob):
                    return self.weight(name, data, shape, printed.dtype)
                array = _array(data, shape, printed.dtype)
                return ops.constant(array, name=name) if array.ndim and array.dtype in FLOATS else array
        return tuple(self.evaluate(item, f"{name}.{at}") for at, item in enumerate(argument))

    def weight(self, name: str, blob: Blob, shape: tuple[int, ...], dtype: DType) -> Value:
        place = {key: self.evaluate(argument, name) for key, argument in blob.arguments.items()}
        match place:
            case {"path": str(path), "offset": np.ndarray(shape=()) as offset} if offset.dtype.kind in "iu":
                array = self.blobs.read(path, int(offset), shape, dtype)
            case _:
                raise ReadError("a BLOBFILE needs a path and an offset")
        if array is not None:
            return ops.constant(array, name=name)
        if name not in self.request.weights:
            self.assembly.note(f"{path} was not found, so the weights in it are missing")
        return self.assembly.absent_constant(name, shape, dtype)


def _printed(type: Type) -> Printed:
    if type.container is not None:
        raise UnsupportedError(f"a {type.container} is not supported here", remedy="Use tensors instead.")
    return Printed(type.shape, dtype_named(type.element))


def _array(data: Any, shape: tuple[int, ...], dtype: DType) -> Array:
    def number(token: Any) -> Any:
        if isinstance(token, list):
            return [number(item) for item in token]
        if dtype == BOOL:
            return ("false", "true").index(token)
        return int(token) if dtype not in FLOATS else float.fromhex(token) if "x" in token else float(token)

    try:
        with np.errstate(over="ignore"):
            return np.array(number(data), dtype).reshape(shape)
    except (ValueError, OverflowError, TypeError) as error:
        raise ReadError(f"the constant's elements do not make a {dtype}{list(shape)}: {error}") from None
