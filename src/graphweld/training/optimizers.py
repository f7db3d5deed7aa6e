"""Optimizers, as the arithmetic that they add to a step's graph. They follow PyTorch's formulas and defaults."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphweld import ops
from graphweld.errors import InputError
from graphweld.ir import Value

Values: TypeAlias = Mapping[str, Value]


class Turn(NamedTuple):
    """One weight's turn: the weight, its gradient, and the optimizer's tensors and factors for it, in one dtype."""

    weight: Value
    gradient: Value
    state: Values
    factor: Callable[[str], Value]


class Optimizer:
    """Its `settings` are run-time values, so a schedule can change them. Its `form` is compiled in."""

    lr: float

    @property
    def settings(self) -> dict[str, float]:
        """The learning rate comes first."""
        raise NotImplementedError

    @property
    def form(self) -> tuple[Any, ...]:
        raise NotImplementedError

    @property
    def slots(self) -> tuple[str, ...]:
        """The names of the tensors that it keeps for each weight. They start as zeros."""
        raise NotImplementedError

    def factors(self, settings: Values, step: Value) -> Values:
        """What `update` needs of the settings, in float64. `step` holds each weight's step number, from 1."""
        raise NotImplementedError

    def update(self, turn: Turn) -> tuple[Value, Values]:
        """The new weight and the new state."""
        raise NotImplementedError


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent."""

    lr: float = 1e-3
    momentum: float = 0.0
    _: KW_ONLY
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        for name, value in self.settings.items():
            check_setting(name, value)
        if self.nesterov and (self.dampening or not self.momentum):
            raise InputError("nesterov needs momentum and no dampening", remedy="Pass, for example, momentum=0.9.")

    @property
    def settings(self) -> dict[str, float]:
        return {
            "lr": self.lr,
            "momentum": self.momentum,
            "dampening": self.dampening,
            "weight_decay": self.weight_decay,
        }

    @property
    def form(self) -> tuple[Any, ...]:
        return SGD, bool(self.momentum), bool(self.weight_decay), self.nesterov

    @property
    def slots(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.momentum else ()

    def factors(self, settings: Values, step: Value) -> Values:
        return {**settings, "intake": ops.select(step > 1, 1 - settings["dampening"], 1)}

    def update(self, turn: Turn) -> tuple[Value, Values]:
        weight, gradient, state, factor = turn
        if self.weight_decay:
            gradient = gradient + factor("weight_decay") * weight
        if self.momentum:
            velocity = _flushed(factor("momentum") * state["momentum_buffer"] + factor("intake") * gradient)
            gradient = gradient + factor("momentum") * velocity if self.nesterov else velocity
            state = {"momentum_buffer": velocity}
        return weight - factor("lr") * gradient, state


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam. Weight decay is added to the gradient."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise InputError(f"betas cannot be {self.betas!r}", remedy="Pass two numbers, such as (0.9, 0.999).")
        for name, value in self.settings.items():
            check_setting(name, value, below=1 if name.startswith("beta") else math.inf)

    @property
    def settings(self) -> dict[str, float]:
        beta1, beta2 = self.betas
        return {"lr": self.lr, "beta1": beta1, "beta2": beta2, "eps": self.eps, "weight_decay": self.weight_decay}

    @property
    def form(self) -> tuple[Any, ...]:
        return type(self), bool(self.weight_decay), self.amsgrad

    @property
    def slots(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if self.amsgrad else 2]

    def factors(self, settings: Values, step: Value) -> Values:
        lr, beta1, beta2 = settings["lr"], settings["beta1"], settings["beta2"]
        return {
            **settings,
            "intake1": 1 - beta1,
            "intake2": 1 - beta2,
            "kept": 1 - lr * settings["weight_decay"],
            "step_size": lr / (1 - ops.pow(beta1, step)),
            "correction": 1 / ops.sqrt(1 - ops.pow(beta2, step)),
        }

    def update(self, turn: Turn) -> tuple[Value, Values]:
        weight, gradient, state, factor = self._decayed(turn) if self.weight_decay else turn
        moments = [
            _flushed(factor("beta1") * state["exp_avg"] + factor("intake1") * gradient),
            _flushed(factor("beta2") * state["exp_avg_sq"] + factor("intake2") * gradient * gradient),
        ]
        if self.amsgrad:
            moments.append(ops.maximum(state["max_exp_avg_sq"], moments[1]))
        change = factor("step_size") * (moments[0] / (ops.sqrt(moments[-1]) * factor("correction") + factor("eps")))
        return weight - change, dict(zip(self.slots, moments))

    def _decayed(self, turn: Turn) -> Turn:
        return turn._replace(gradient=turn.gradient + turn.factor("weight_decay") * turn.weight)


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam, with weight decay applied to the weight itself."""

    weight_decay: float = 1e-2

    def _decayed(self, turn: Turn) -> Turn:
        return turn._replace(weight=turn.weight * turn.factor("kept"))


def check_setting(name: str, value: Any, below: float = math.inf) -> None:
    if not isinstance(value, float | Real) or not 0 <= float(value) < below:
        limit = "finite" if below == math.inf else f"below {below}"
        raise InputError(f"{name} cannot be {value!r}", remedy=f"Pass a number that is at least 0 and {limit}.")


def _flushed(moment: Value) -> Value:
    """A moment whose gradient has died would decay into the denormals and stay there, where arithmetic is slow."""
    return ops.select(ops.abs(moment) < float(np.finfo(moment.dtype).smallest_normal), 0, moment)
