"""PyTorch's higher-order operations. A subgraph comes as a function from its inputs to a list of its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphweld import ops
from graphweld.errors import UnsupportedError
from graphweld.formats import aten
from graphweld.formats.aten import Tensor, control
from graphweld.formats.aten.scalars import convert
from graphweld.ir import Value, dims
from graphweld.ir.types import BOOL

Subgraph = Callable[..., Sequence[Any]]


def _cond(predicate: Any, then: Subgraph, otherwise: Subgraph, operands: Sequence[Any]) -> Sequence[Any]:
    return control.branch(aten.call("Bool", [predicate]), lambda: then(*operands), lambda: otherwise(*operands))


def _while_loop(test: Subgraph, body: Subgraph, initial: Sequence[Any], others: Sequence[Any]) -> Sequence[Any]:
    def step(_: Any, carried: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        following = body(*carried, *others)
        return aten.call("Bool", test(*following, *others)), following

    return control.loop(control.ENDLESS, aten.call("Bool", test(*initial, *others)), initial, step)


def _while_loop_history(test: Subgraph, body: Subgraph, initial: Sequence[Any], others: Sequence[Any]) -> Sequence[Any]:
    """What is carried after each step, for the gradient. If there is no step, it is the initial values."""
    if not all(isinstance(x, Tensor) for x in initial):
        raise UnsupportedError("the gradient of a while_loop that carries a number", remedy="Carry it as a tensor.")

    def step(_: Value, carried: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        following = body(*map(Tensor, carried), *others)
        values = [ops.relabel(x.value, old.shape) for x, old in zip(following, carried)]
        return goes_on(following), values, values

    def goes_on(carried: Sequence[Any]) -> Value:
        return convert(aten.call("Bool", test(*carried, *others)), BOOL)

    final, stacks = ops.while_loop(step, goes_on(initial), [x.value for x in initial])
    count = dims.maximum(stacks[0].shape[0], 1)
    return [Tensor(ops.narrow(ops.concat([xs, ops.unsqueeze(x, 0)], 0), 0, 0, count)) for xs, x in zip(stacks, final)]


def _scan(body: Subgraph, initial: Sequence[Tensor], xs: Sequence[Tensor], others: Sequence[Any]) -> Sequence[Any]:
    def step(_: Value, carried: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        results = [x.value for x in body(*map(Tensor, (*carried, *rows)), *others)]
        return results[: len(carried)], results[len(carried) :]

    final, stacks = ops.scan(step, xs[0].shape[0], [x.value for x in initial], [x.value for x in xs])
    return [Tensor(x) for x in (*final, *stacks)]


def _with_grad_enabled(enabled: bool, body: Subgraph, *operands: Any) -> Sequence[Any]:
    return body(*(aten.call("detach", [x]) if isinstance(x, Tensor) and not enabled else x for x in operands))


def _with_autocast(device: str, dtype: Any, enabled: bool, cache: Any, body: Subgraph, *operands: Any) -> Sequence[Any]:
    if enabled and device == "cpu":
        raise UnsupportedError("autocast is not read from a printed graph", remedy="Save the model as a .pt2 archive.")
    return body(*operands)


OPERATIONS: dict[str, Callable[..., Sequence[Any]]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "while_loop_stack_output": _while_loop_history,
    "scan": _scan,
    "map_impl": lambda body, xs, others: _scan(body, [], xs, others),
    "invoke_subgraph": lambda body, identifier, *operands: body(*operands),
    "wrap_with_set_grad_enabled": _with_grad_enabled,
    "wrap_with_autocast": _with_autocast,
}
# For a reader that makes autocast's casts itself, from the types of the results.
WITH_AUTOCAST = OPERATIONS | {"wrap_with_autocast": lambda device, dtype, enabled, cache, body, *xs: body(*xs)}
