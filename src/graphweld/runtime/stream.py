"""A model whose state passes from each frame to the next."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphweld.errors import InputError
from graphweld.ir import dims
from graphweld.ir.arguments import in_order, match_arguments
from graphweld.ir.nodes import with_sizes
from graphweld.ir.types import Array, TensorType
from graphweld.runtime.memory import Memory

_FRAMES = "number of frames"

Pairs = tuple[tuple[str, Any], ...]  # a mapping that can be hashed
Call = Callable[..., tuple[Array, ...]]


@dataclass
class StreamPrograms:
    """The code behind a stream. All streams of one model with the same state share it."""

    inputs: Mapping[str, TensorType]  # those that are not state
    state: Mapping[str, TensorType]
    written: Sequence[str]
    switches: set[str]  # the inputs that choose a branch
    state_sizes: Sequence[str]  # the symbols in the state's shapes
    grows: bool
    step: Callable[[Pairs], Call]  # compiles for these sizes
    scan: Callable[[Pairs, Pairs, tuple[str, ...]], Call]  # for these sizes, switches' values and inputs with time
    memory: Memory
    first_sizes: Pairs | None = None

    def sizes_of_state(self, sizes: Mapping[str, int]) -> Pairs:
        return tuple((name, sizes[name]) for name in self.state_sizes)

    def step_for(self, sizes: Mapping[str, int]) -> Call:
        """Most frames are like the first, so its sizes get code of their own. Not so a decoder's first, its prompt."""
        given = tuple(sorted(sizes.items()))
        if not self.grows and self.first_sizes in (None, given):
            with contextlib.suppress(InputError):  # they may not suit a branch that is not taken
                model, self.first_sizes = self.step(given), given
                return model
        return self.step(self.sizes_of_state(sizes))


class Stream:
    """Made by `model.stream`. It serves one caller at a time, and a call that fails leaves its state as it was."""

    def __init__(self, programs: StreamPrograms) -> None:
        self._programs = programs
        self.reset()

    def reset(self) -> None:
        """Starts again from zeros. Sizes that the model leaves variable, such as the batch, may then change."""
        self._sizes: Pairs | None = None
        self._state: Sequence[Array] = ()
        self._step: Call | None = None

    def step(self, *inputs: Any) -> tuple[Array, ...]:
        """Runs one frame. It takes the inputs that are not state, as a model does, and returns such outputs."""
        programs = self._programs
        if len(inputs) == 1 and type(inputs[0]) is dict:
            inputs = tuple(in_order(programs.inputs, inputs))
        if self._step is not None:
            try:
                return self._step(*inputs, *self._state)
            except InputError:
                pass  # other sizes than it was compiled for, or a mistake that is better named below
        arrays, found = match_arguments(programs.inputs, programs.written, inputs, programs.memory.adopt)
        sizes, state = self._state_for(found)
        step = programs.step_for(found).__call__  # type: ignore[operator]  # a model's built-in function
        outputs = step(*arrays, *state)
        self._sizes, self._state, self._step = sizes, state, step
        return outputs

    def scan(self, *inputs: Any) -> tuple[Array, ...]:
        """Runs a sequence. Inputs and outputs have time first; an input without that axis holds for every frame."""
        programs = self._programs
        given = dict(zip(programs.inputs, in_order(programs.inputs, inputs)))
        sequences = tuple(
            name
            for name, type in programs.inputs.items()
            if name not in programs.written and programs.memory.adopt(given[name], name).ndim != type.rank
        )
        if not sequences:
            problem = (
                f"scan needs an input with time as an extra first axis, but got single frames of {programs.inputs}"
            )
            raise InputError(problem, remedy="Stack the frames, or use `step`.")
        types = {
            name: TensorType((dims.symbol(_FRAMES), *type.shape), type.dtype) if name in sequences else type
            for name, type in programs.inputs.items()
        }
        arrays, found = match_arguments(types, programs.written, [given], programs.memory.adopt)
        del found[_FRAMES]
        sizes, state = self._state_for(found)
        named = dict(zip(types, arrays))
        held = [name for name in named if name in programs.switches and name not in sequences]
        switches = tuple((name, _hashable(named.pop(name).copy())) for name in held)
        outputs = programs.scan(tuple(sorted(found.items())), switches, sequences)(*named.values(), *state)
        self._sizes, self._state = sizes, state
        return outputs

    def _state_for(self, found: Mapping[str, int]) -> tuple[Pairs, Sequence[Array]]:
        """The sizes that the state depends on, and the state: zeros, if no frame has run."""
        sizes = self._programs.sizes_of_state(found)
        if self._sizes is None:
            return sizes, self._programs.memory.zeros([with_sizes(x, found) for x in self._programs.state.values()])
        if sizes != self._sizes:
            problem = f"these frames have the sizes {dict(sizes)}, but the state was made for {dict(self._sizes)}"
            raise InputError(problem, remedy="Call `reset` first, or use another stream.")
        return sizes, self._state

    def __repr__(self) -> str:
        return f"<Stream {self._programs.inputs}, state {self._programs.state}>"


def _hashable(single: Array) -> Any:
    return single.item() if single.ndim == 0 else (_hashable(single[0, ...]),)
