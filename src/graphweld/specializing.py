"""Running a model that cannot be compiled once for all inputs, by compiling it for those that arrive."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from graphweld.errors import GraphError, UnknownOperations, UnsupportedError
from graphweld.ir import Array, DType
from graphweld.runtime.model import Model

_KEPT = 16  # compiled forms of one model
_LARGEST_FIXED = 4096  # elements. A larger input is data, and would have every call compile

Shapes = Mapping[str, tuple[int, ...]]
Compile = Callable[[Mapping[str, Array], Shapes], Model]  # given the inputs' values and shapes that are to be fixed


class Specializer:
    """It fixes as little as it can: first the inputs whose values decide a shape or an attribute, then all shapes."""

    def __init__(self, compile: Compile, shaped: Iterable[str] = (), fixed: Iterable[str] = ()) -> None:
        self.fixed, self.shaped = frozenset(fixed), frozenset(shaped)
        self._compiled = functools.lru_cache(_KEPT)(functools.partial(_compile, compile))

    def model_for(self, arrays: Mapping[str, Array]) -> Model:
        """It takes those of the arrays that are among its inputs."""
        fixed, shaped = self.fixed, self.shaped
        while True:
            values = tuple((name, x.dtype, x.shape, x.tobytes()) for name, x in arrays.items() if name in fixed)
            try:
                model = self._compiled(values, tuple((name, x.shape) for name, x in arrays.items() if name in shaped))
            except UnknownOperations:
                raise
            except (GraphError, UnsupportedError) as error:
                deciding = {name for name in getattr(error, "inputs", ()) if arrays[name].size <= _LARGEST_FIXED}
                if not deciding <= fixed:
                    fixed |= deciding
                elif not arrays.keys() <= shaped | fixed:
                    shaped = frozenset(arrays.keys() - fixed)
                else:
                    raise
            else:
                self.fixed, self.shaped = fixed, shaped
                return model


def gathered(name: str, results: Mapping[str, Array]) -> Any:
    """One of an ONNX model's outputs. A graph has a sequence's items as outputs of their own."""
    if name in results:
        return results[name]
    keys = itertools.takewhile(results.__contains__, (f"{name}.{at}" for at in itertools.count()))
    return [results[key] for key in keys]


def _compile(
    compile: Compile,
    values: Iterable[tuple[str, DType, tuple[int, ...], bytes]],
    shapes: Iterable[tuple[str, tuple[int, ...]]],
) -> Model:
    arrays = {name: np.frombuffer(data, dtype).reshape(shape) for name, dtype, shape, data in values}
    return compile(arrays, dict(shapes))
