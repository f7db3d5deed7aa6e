"""Random tensors, which differ on every run. Core ML does not say what it draws from a seed, so one is only noted."""

from __future__ import annotations

from graphweld import ops
from graphweld.formats import common
from graphweld.formats.mil.operations.table import rule
from graphweld.formats.mil.sizes import sizes_in
from graphweld.formats.reading import note
from graphweld.formats.tables import only
from graphweld.ir import Value
from graphweld.ir.types import F32


def _disregard(seed: int) -> None:
    if seed != -1:
        note("the seeds of random operations are not used, so they draw new numbers on every run")


def _wide(parameter: Value | None, default: float) -> Value | float:
    return default if parameter is None else ops.cast(parameter, F32)


def _like(x: Value, *parameters: Value | None) -> Value:
    """`x` in the type of the distribution's parameters."""
    return ops.cast(x, next((given.dtype for given in parameters if given), F32))


@rule("random_uniform")
def uniform(shape: Value, low: Value | None = None, high: Value | None = None, seed: int = -1) -> Value:
    _disregard(seed)
    start, end = _wide(low, 0), _wide(high, 1)
    return _like(common.uniform(sizes_in(shape), F32) * (end - start) + start, low, high)


@rule("random_normal")
def normal(shape: Value, mean: Value | None = None, stddev: Value | None = None, seed: int = -1) -> Value:
    _disregard(seed)
    return _like(common.normal(sizes_in(shape), F32) * _wide(stddev, 1) + _wide(mean, 0), mean, stddev)


@rule("random_bernoulli")
def bernoulli(shape: Value, prob: Value | None = None, seed: int = -1) -> Value:
    _disregard(seed)
    return _like(common.uniform(sizes_in(shape), F32) < _wide(prob, 0.5), prob)


@rule("random_categorical")
def categorical(x: Value, mode: str = "logits", size: int = 1, seed: int = -1) -> Value:
    """Each draw is the class whose logit is greatest once Gumbel noise is added."""
    only("mode", mode, "logits", "probs")
    _disregard(seed)
    logits = ops.unsqueeze(ops.cast(x, F32), -2)
    noise = -ops.log(-ops.log(common.uniform((*x.shape[:-1], size, x.shape[-1]), F32)))
    return _like(ops.arg_reduce((logits if mode == "logits" else ops.log(logits)) + noise, "max", -1), x)
