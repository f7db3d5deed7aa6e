"""The arrays that a model carries from one call to the next."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any

from graphweld import system
from graphweld.errors import InputError
from graphweld.ir.arguments import match_arguments
from graphweld.ir.types import Array, TensorType
from graphweld.runtime.memory import Memory


class State:
    """Generated code updates the arrays in place, and only once nothing can fail any more."""

    @system.needing_memory("the model's state")
    def __init__(self, initial: Mapping[str, Array], memory: Memory) -> None:
        self._initial, self._lock = initial, threading.Lock()
        self._arrays = dict(zip(initial, memory.zeros([TensorType(x.shape, x.dtype) for x in initial.values()])))
        self.reset({})

    def passed_to(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` with the state as its last arguments, for one caller at a time."""
        arrays, lock = tuple(self._arrays.values()), self._lock

        def call(*arguments: Any) -> Any:
            with lock:
                return function(*arguments, *arrays)

        return call

    def copy(self) -> dict[str, Array]:
        with self._lock:
            return {name: array.copy() for name, array in self._arrays.items()}

    def reset(self, values: Mapping[str, Any]) -> None:
        """Takes these values, and the initial ones for the rest."""
        if not isinstance(values, Mapping) or not values.keys() <= self._arrays.keys():
            given = list(values) if isinstance(values, Mapping) else f"a {type(values).__name__}"
            problem = f"the model's state is {list(self._arrays)}, but {given} was given"
            raise InputError(problem, remedy="Pass a mapping such as model.state gives.")
        types = {name: TensorType(array.shape, array.dtype) for name, array in self._arrays.items()}
        arrays, _ = match_arguments(types, (), [{**self._initial, **values}])
        with self._lock:
            for own, array in zip(self._arrays.values(), arrays):
                own[...] = array
