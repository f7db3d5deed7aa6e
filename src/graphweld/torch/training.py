"""A PyTorch module's whole training step as one native call, on the module's and the optimizer's own memory."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from graphweld.errors import InputError
from graphweld.formats.aten import live
from graphweld.ir import Array
from graphweld.ir.types import F32, U64
from graphweld.runtime.compiler import compile
from graphweld.runtime.model import Model, thread_count
from graphweld.torch.objective import Objective
from graphweld.torch.optimizers import check_optimizer, refuse, rule_of, state_of
from graphweld.training.building import RANDOM_KEY, Group, step_graph, with_gradients
from graphweld.training.optimizers import check_setting

_KEPT_PROGRAMS = 16  # batches of ever new shapes must not fill the memory
_ADDRESS = torch.Tensor.data_ptr
_PLAIN = frozenset((type(None), bool, int, float, str))  # asking for tensors instead would slow a small step


def train_step(
    module: nn.Module,
    loss_fn: Callable[..., torch.Tensor],
    optimizer: torch.optim.Optimizer,
    threads: int | None = None,
    *,
    clip_norm: float | None = None,
) -> Step:
    """`step(*inputs, target)` does `loss_fn(module(*inputs), target).backward()` and `optimizer.step()`.

    It returns the loss, and compiles at its first call with each shape of batch.
    """
    if not isinstance(module, nn.Module) or not callable(loss_fn):
        problem = f"train_step takes a module and a function, not {type(module).__name__} and {type(loss_fn).__name__}"
        raise InputError(problem, remedy="Call it as train_step(module, loss_fn, optimizer).")
    check_optimizer(optimizer)
    if clip_norm is not None:
        check_setting("clip_norm", clip_norm)
    return Step(Objective(module, loss_fn), optimizer, thread_count(threads), clip_norm)


@dataclass(frozen=True)
class _Program:
    model: Model
    groups: Sequence[Group]


class Step:
    """Each call first looks whether the module or the optimizer has changed, and follows it if so."""

    def __init__(
        self, objective: Objective, optimizer: torch.optim.Optimizer, threads: int, clip_norm: float | None
    ) -> None:
        self._objective, self._optimizer, self._threads, self._clip_norm = objective, optimizer, threads, clip_norm
        self._program: _Program
        self._programs: dict[Hashable, _Program] = {}
        self._parts: list[nn.Module] = []
        self._seen: list[Any] = []
        self._settings: list[Array] = []
        self._random_key: Array = None

    def __call__(self, *batch: torch.Tensor) -> torch.Tensor:
        if not batch or not all(isinstance(x, torch.Tensor) for x in batch):
            given = ", ".join(type(x).__name__ for x in batch)
            raise InputError(f"a step takes tensors, not ({given})", remedy="Call it as step(*inputs, target).")
        arrays = [_array(x) for x in batch]
        rules = [rule_of(options) for options in self._optimizer.param_groups]
        circumstances = [*((x.shape, x.dtype) for x in arrays), *(rule.form for rule in rules)]
        if self._seen != [*circumstances, *self._addresses()]:
            self._seen = []
            self._attach(batch, circumstances)
            self._seen = [*circumstances, *self._addresses()]
        for group, settings in zip(self._program.groups, self._settings):
            settings[:] = list(rules[group.number].settings.values())
        (loss,) = self._program.model(*arrays, *self._held)
        self._optimizer._opt_called = True  # or a scheduler warns that it came first
        return torch.from_numpy(loss if loss.itemsize > 2 else loss.astype(F32))

    def _addresses(self) -> list[Any]:
        """Differs whenever a mode, a part or a tensor does. The views in `_held` keep addresses from being reused."""
        parts, groups, states = self._parts, self._optimizer.param_groups, self._optimizer.state.values()
        own = [
            x for part in parts for table in (part._parameters, part._buffers) for x in table.values() if x is not None
        ]
        kept = [x for state in states for x in state.values() if type(x) not in _PLAIN]
        return [
            *map(_ADDRESS, own + kept),
            [x.requires_grad for x in own],
            [(part.training, *part._modules.values()) for part in parts],
            [(options["maximize"], *map(id, options["params"])) for options in groups],
        ]

    def _attach(self, batch: Sequence[torch.Tensor], circumstances: Sequence[Hashable]) -> None:
        """Finds or compiles the program for how things stand, and takes views of all that it reads and writes."""
        check_optimizer(self._optimizer)
        self._parts, tensors = list(self._objective.modules()), self._objective.tensors()
        members = self._members(tensors)
        key = (
            *circumstances,
            *((part, part.training) for part in self._parts),
            *((name, x.shape, x.dtype) for name, x in tensors.items()),
            *((*names, options["maximize"]) for names, options in zip(members, self._optimizer.param_groups)),
        )
        self._program = self._programs.pop(key) if key in self._programs else self._compile(batch, members)
        self._programs[key] = self._program  # the most recent comes last
        if len(self._programs) > _KEPT_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        inputs, groups = self._program.model.inputs, self._program.groups
        if RANDOM_KEY in inputs and self._random_key is None:
            self._random_key = np.array(torch.randint(2**62, ()).item(), U64)  # so `torch.manual_seed` governs it
        self._settings = [np.zeros(len(group.optimizer.settings)) for group in groups]
        arrays = {name: live.array_of(x) for name, x in tensors.items()} | {RANDOM_KEY: self._random_key}
        for group, settings in zip(groups, self._settings):
            arrays |= state_of(self._optimizer, group, [tensors[name] for name in group.weights])
            arrays[group.settings] = settings
        self._held = [arrays[name] for name in list(inputs)[len(batch) :]]

    def _members(self, tensors: dict[str, torch.Tensor]) -> list[list[str]]:
        """The names of each parameter group's weights that are not frozen."""
        names = {id(tensor): name for name, tensor in tensors.items()}
        groups = [[x for x in options["params"] if x.requires_grad] for options in self._optimizer.param_groups]
        for stray in (x for weights in groups for x in weights if id(x) not in names):
            raise refuse(f"the training of a {list(stray.shape)} parameter that is in neither the module nor loss_fn")
        return [[names[id(x)] for x in weights] for weights in groups]

    def _compile(self, batch: Sequence[torch.Tensor], members: Sequence[Sequence[str]]) -> _Program:
        goal = self._objective.graph(batch)
        groups = [
            Group(rule_of(options), trained, number, options["maximize"], F32)
            for number, (names, options) in enumerate(zip(members, self._optimizer.param_groups))
            if (trained := with_gradients(goal, names))
        ]
        if not groups:
            remedy = "Give the optimizer parameters that the module uses, with requires_grad=True."
            raise InputError("the loss varies with none of the optimizer's parameters", remedy=remedy)
        return _Program(compile(step_graph(goal, groups, self._clip_norm), self._threads), groups)


def _array(tensor: torch.Tensor) -> Array:
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):
        return live.array_of(tensor)
