"""Operation tables, in which a Python function's signature says what a source's operation takes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from graphweld import ops
from graphweld.errors import ReadError, UnsupportedError
from graphweld.formats.known import known
from graphweld.ir import Value

Rule = Callable[..., Any]
Raw = Any  # annotates a parameter that takes its argument as the reader holds it
_R = TypeVar("_R", bound=Rule)
_T = TypeVar("_T")

# What Python raises when a rule meets, say, a string where it takes a list of axes.
_MISFITS = (TypeError, ValueError, IndexError, KeyError, AttributeError, ArithmeticError)


@functools.cache
def _parameters(rule: Rule) -> tuple[inspect.Signature, dict[str, str], bool]:
    """The signature, each parameter's annotation, and whether it takes any keyword."""
    signature = inspect.signature(rule)
    annotations = {key: str(parameter.annotation) for key, parameter in signature.parameters.items()}
    return signature, annotations, any(x.kind is x.VAR_KEYWORD for x in signature.parameters.values())


class NotKnownError(UnsupportedError):
    """`value` is needed while reading. A reader may list in `inputs` the graph's inputs that it comes from."""

    def __init__(self, what: str, value: Value) -> None:
        remedy = "Fix the inputs and constants that it comes from, with weights= or --weights."
        super().__init__(f"{what} must be known while reading, but depends on data", remedy=remedy)
        self.value = value
        self.inputs: tuple[str, ...] = ()


class Table:
    """A dialect's operations by name; iterating gives the names.

    A rule's parameters are named as the dialect names them. One annotated with `Value` gets tensors; any other gets
    Python numbers, sizes, strings or lists, which must be known while reading. An argument that the rule does not
    name is refused.
    """

    def __init__(self) -> None:
        self._rules: dict[str, Rule] = {}

    def rule(self, *names: str) -> Callable[[_R], _R]:
        """Registers the decorated rule."""

        def register(rule: _R) -> _R:
            self._rules.update(dict.fromkeys(names, rule))
            return rule

        return register

    def rule_each(self, shared: Rule, variants: Mapping[str, Any]) -> None:
        """Registers one rule under several names, each with its own first argument."""
        self._rules.update({name: functools.partial(shared, variant) for name, variant in variants.items()})

    def __contains__(self, name: str) -> bool:
        return name in self._rules

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._rules))

    def apply(self, name: str, positional: Sequence[Any], named: Mapping[str, Any], **context: Any) -> Any:
        """Builds one operation. The rule also gets each item of `context` that it names."""
        rule = self._rules[name]
        signature, annotations, passes_on = _parameters(rule)
        accepted = [key for key in annotations if key not in context]
        if not passes_on and (unknown := [key for key in named if key not in accepted]):
            remedy = f"It takes {', '.join(accepted)}."
            raise UnsupportedError(f"{name} with {', '.join(unknown)} is not supported", remedy=remedy)
        wanted = {key: item for key, item in context.items() if key in annotations}
        try:
            bound = signature.bind(*positional, **named, **wanted)
            for key in bound.arguments.keys() - wanted.keys():
                annotation, given = annotations[key], bound.arguments[key]
                if annotation != "Raw":
                    bound.arguments[key] = as_tensors(given) if "Value" in annotation else as_python(key, given)
            return rule(*bound.args, **bound.kwargs)
        except _MISFITS as error:
            remedy = f"Check them against {name}({', '.join(accepted)})."
            raise ReadError(f"the arguments of {name} do not fit: {error}", remedy=remedy) from error


def as_tensors(given: Any) -> Any:
    """`given`, with the arrays in it added to the graph."""
    if isinstance(given, tuple):
        return tuple(map(as_tensors, given))
    return ops.constant(given) if isinstance(given, np.ndarray) else given


def as_python(key: str, given: Any) -> Any:
    """The argument `key` as Python numbers, sizes or lists of those."""
    if isinstance(value := given, Value) and (given := known(value)) is None:
        raise NotKnownError(key, value)
    return given.tolist() if isinstance(given, np.ndarray) else given


def choose(attribute: str, given: Any, options: Mapping[Any, _T]) -> _T:
    """What `options` holds for an attribute's value. Any other value is refused by name."""
    if given not in options:
        remedy = f"The supported values are {', '.join(map(repr, options))}."
        raise UnsupportedError(f"{attribute}={given!r} is not supported", remedy=remedy)
    return options[given]


def only(attribute: str, given: Any, *supported: Any) -> None:
    """Refuses an attribute unless it has one of the supported values."""
    choose(attribute, given, dict.fromkeys(supported))
