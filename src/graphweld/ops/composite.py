"""Operations that are defined only by their decomposition into others."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from graphweld.ir import Builder, Node, Op, Region, TensorType, Value, current
from graphweld.ops.precision import working_type
from graphweld.ops.samples import Sample


class Composite(Op):
    """One node in a graph, whose type and value are those of the function that it wraps.

    The function's positional parameters are tensors, of which any may be None. Its keyword-only parameters are
    attributes, which must be hashable. It may not define a size or draw random bits.
    """

    def __init__(self, function: Callable[..., Any], samples: Sequence[Sample]) -> None:
        super().__init__(function.__name__)
        self.function, self._samples = function, samples
        self.__doc__ = function.__doc__
        self.signature = inspect.signature(function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        attrs = {key: _frozen(attr) for key, attr in bound.kwargs.items()}
        absent = tuple(at for at, operand in enumerate(bound.args) if operand is None)
        operands = [operand for operand in bound.args if operand is not None]
        results = current().emit(self, operands, **attrs, absent=absent or None)
        return results[0] if len(results) == 1 else results

    def decomposition(self, *types: TensorType, **attrs: Any) -> Region:
        """The function, traced for these operand types."""
        return _trace(self, types, tuple(attrs.items()), repr(attrs))

    def working_decomposition(self, *types: TensorType, **attrs: Any) -> Region:
        """The same for operands that are held in float32, where no constant or step is rounded to 16 bits."""
        return self.decomposition(*(TensorType(type.shape, working_type(type.dtype)) for type in types), **attrs)

    def infer(self, *types: TensorType, **attrs: Any) -> Sequence[TensorType]:
        return [value.type for value in self.decomposition(*types, **attrs).results]

    def samples(self) -> Iterable[Sample]:
        return self._samples


def with_gaps(node: Node) -> list[Value | None]:
    """A composite's operands, with None for those that it was not given."""
    operands: list[Value | None] = list(node.inputs)
    for at in node.attrs["absent"] or ():
        operands.insert(at, None)
    return operands


def _trace(op: Composite, types: tuple[TensorType, ...], attrs: tuple[tuple[str, Any], ...], attrs_text: str) -> Region:
    # Symbols of one name may have other bounds in another graph, so only static traces are shared.
    return (_shared_trace if all(type.is_static for type in types) else _new_trace)(op, types, attrs, attrs_text)


def _new_trace(op: Composite, types: Sequence[TensorType], attrs: Sequence[tuple[str, Any]], attrs_text: str) -> Region:
    """`attrs_text` keeps attributes apart in the cache that compare equal, as 0.0 and -0.0 do."""
    options = dict(attrs)
    with Builder() as builder:
        operands: list[Value | None] = [builder.parameter(type) for type in types]
        for at in options.pop("absent") or ():
            operands.insert(at, None)
        results = op.function(*operands, **options)
        return builder.finish([results] if isinstance(results, Value) else results)


_shared_trace = functools.lru_cache(maxsize=512)(_new_trace)


def _frozen(attr: Any) -> Any:
    return tuple(map(_frozen, attr)) if isinstance(attr, list | tuple | range) else attr


def composite(*samples: Sample) -> Callable[[Callable[..., Any]], Composite]:
    """Turns a function of tensors into an operation, tested on `samples`."""
    return lambda function: Composite(function, samples)
