"""A compiled training step that owns its weights and its optimizer's state."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from graphweld import atomic, ops
from graphweld.autodiff.gradients import with_weights_as_inputs
from graphweld.compiler.driver import compile
from graphweld.errors import InputError, Origin
from graphweld.formats import stand_ins
from graphweld.formats.weights import read_arrays
from graphweld.ir import Array, Builder, Graph, TensorType
from graphweld.ir.arguments import match_arguments
from graphweld.ir.copying import inline
from graphweld.ir.graph import StandIn
from graphweld.ir.types import FLOATS
from graphweld.ops.precision import working_type
from graphweld.training.building import RANDOM_KEY, Group, step_graph, with_gradients
from graphweld.training.choosing import choose_weights
from graphweld.training.losses import LOSSES, objective
from graphweld.training.optimizers import Adam, Optimizer, check_setting


def train_step(
    graph: Graph,
    loss: str | None = "cross_entropy",
    optimizer: Optimizer | None = None,
    train: str | Iterable[str] | None = None,
    *,
    output: int | str = 0,
    axis: int = -1,
    clip_norm: float | None = None,
    seed: int = 0,
    threads: int | None = None,
    target: str | None = None,
) -> Step:
    """Compiles the loss, its gradients and the optimizer's update into one call: `loss = step(*inputs, target)`.

    `loss` is "cross_entropy" over `axis` of `output`, "mse", or the name of an output that is a loss already. `train`
    holds weights' names or shell patterns, and is by default every parameter.
    """
    optimizer = Adam() if optimizer is None else optimizer
    if not isinstance(optimizer, Optimizer):
        raise InputError(
            f"{optimizer!r} is not an optimizer", remedy="Pass gw.SGD(...), gw.Adam(...) or gw.AdamW(...)."
        )
    if clip_norm is not None:
        check_setting("clip_norm", clip_norm)
    if not isinstance(seed, Integral):
        raise InputError(f"seed cannot be {seed!r}", remedy="Pass a whole number.")
    graph.require_complete()
    goal, names = objective(graph, loss, output, axis), choose_weights(graph, train)
    if clashes := graph.state.keys() & names:
        problem = f"the model itself writes to {', '.join(sorted(clashes))}, so an optimizer cannot train it"
        raise InputError(problem, remedy="Leave it out of `train`.")
    used = goal.weights
    names = [name for name in names if name in used]
    names = with_gradients(with_weights_as_inputs(goal, names), names)
    if not names:
        remedy = "Name others in `train`. An input becomes a weight with graph.bind({name: array})."
        raise InputError("the loss varies with none of the weights to train", remedy=remedy)
    return Step(graph, goal, Group(optimizer, names), loss in LOSSES, clip_norm, int(seed), threads, target)


class Step:
    """Each call takes one step and returns the loss before it. A call that fails changes nothing."""

    def __init__(
        self,
        graph: Graph,
        goal: Graph,
        group: Group,
        has_target: bool,
        clip_norm: float | None,
        seed: int,
        threads: int | None,
        target: str | None,
    ) -> None:
        self._graph, self._goal, self._group, self._has_target = graph, goal, group, has_target
        whole = step_graph(_with_wide_weights(goal.exposed(), group.weights), [group], clip_norm)
        self._model = compile(replace(whole, provenance=graph.provenance), threads, target=target)
        self._dtypes = [type.dtype for type in goal.inputs.values()]
        self._memory, kept = self._model._artifact.memory, dict(list(whole.inputs.items())[len(self._dtypes) :])
        self._state = dict(zip(kept, self._memory.zeros(list(kept.values()))))
        self._held = tuple(self._state.values())
        self._settings = self._state.pop(group.settings)
        self._settings[...], self._lr = list(group.optimizer.settings.values()), group.optimizer.lr
        initial = graph.weights
        for name in (*group.weights, *graph.state):
            self._state[name][...] = initial[name]
        if RANDOM_KEY in self._state:
            self._state[RANDOM_KEY][...] = np.random.SeedSequence(seed % 2**64).generate_state(1, np.uint64)[0]

    def __call__(self, *arguments: Any, lr: float | None = None) -> np.floating[Any]:
        if lr is not None:
            check_setting("lr", lr)
        if (lr := self._group.optimizer.lr if lr is None else lr) != self._lr:  # a write would wait for a GPU
            self._settings[0] = self._lr = lr
        if len(arguments) != len(self._dtypes) or not all(map(_is_dense, arguments, self._dtypes)):
            arguments = self._converted(arguments)
        return self._model(*arguments, *self._held)[0][()]

    @property
    def inputs(self) -> Mapping[str, TensorType]:
        """The graph's inputs, and then the target if the loss takes one."""
        return self._goal.inputs

    @property
    def trained(self) -> tuple[str, ...]:
        """The names of the weights that it trains."""
        return tuple(self._group.weights)

    @property
    def steps(self) -> int:
        return int(self._state[self._group.counts][0])

    def graph(self, *, whole_step: bool = False) -> Graph:
        """The model with a copy of its present weights and state, or else the step, which takes them as inputs."""
        if whole_step:
            return self._model._artifact.graph()
        made_up = () if self.steps else self._graph.stand_ins  # stand-ins that were trained are a random start
        arrays = {name: np.asarray(self._state[name]) for name in (*self.trained, *self._graph.state)}
        return self._graph.bind({name: x.view(StandIn) if name in made_up else x for name, x in arrays.items()})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file of the trained weights and the model's state, by name, and of the optimizer's."""
        from safetensors.numpy import save

        arrays = {name: np.asarray(array) for name, array in self._state.items()}
        with atomic.replacing(Path(path)) as file:
            file.write(save(arrays, stand_ins.metadata(self.graph()) if self._graph.stand_ins else None))

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Goes on from a checkpoint of the same weights and the same kind of optimizer."""
        initial = self._graph.weights  # for a checkpoint that holds no state of the model
        stored = read_arrays(Path(path))
        arrays = {name: initial[name] for name in self._graph.state} | stored
        found, wanted = ({name: f"{x.dtype}{list(x.shape)}" for name, x in xs.items()} for xs in (arrays, self._state))
        for name in wanted | found:
            if found.get(name) != wanted.get(name):
                raise InputError(
                    f"{name!r} is {found.get(name, 'absent')} in the checkpoint, but {wanted.get(name, 'absent')} here",
                    where=Origin(str(path)),
                    remedy="Make the step with the graph, the optimizer and the `train` that the checkpoint had.",
                )
        if any(isinstance(array, StandIn) for array in stored.values()):
            stand_ins.warn(path, stacklevel=2)
        for name, array in arrays.items():
            self._state[name][...] = array

    def __repr__(self) -> str:
        return f"<Step {self.inputs}, {len(self.trained)} weights, {self._group.optimizer}, steps={self.steps}>"

    def _converted(self, arguments: Sequence[Any]) -> tuple[Array, ...]:
        """Checked against the caller's inputs alone, so that an error does not list the optimizer's."""
        inputs, written = self.inputs, self._goal.written
        if self._has_target and len(arguments) == len(inputs):
            target = self._memory.adopt(arguments[-1], "target")
            if target.dtype != self._dtypes[-1] and (target.dtype in FLOATS) == (self._dtypes[-1] in FLOATS):
                arguments = (*arguments[:-1], np.asarray(target, self._dtypes[-1]))
        arrays, _ = match_arguments(inputs, written, arguments, self._memory.adopt)
        is_kept = (name in written or not isinstance(x, np.ndarray) for name, x in zip(inputs, arrays))
        return tuple(x if stays else np.asarray(x, order="C") for x, stays in zip(arrays, is_kept))


def _is_dense(argument: Any, dtype: Any) -> bool:
    return type(argument) is np.ndarray and argument.dtype == dtype and argument.flags.c_contiguous


def _with_wide_weights(goal: Graph, names: Sequence[str]) -> Graph:
    """The weights as inputs of at least 32 bits, which are rounded to their declared dtypes on the way in."""
    lifted, count = with_weights_as_inputs(goal, names), len(goal.input_names)
    with Builder() as builder:
        arguments = [builder.parameter(param.type) for param in lifted.body.params[:count]]
        for param in lifted.body.params[count:]:
            wide = builder.parameter(TensorType(param.shape, working_type(param.dtype)))
            arguments.append(ops.cast(wide, param.dtype))
        return replace(lifted, body=builder.finish(inline(lifted.body, arguments)))
