"""PyTorch's higher-order operations. A subgraph comes as a function from its inputs to a list of its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphweld import ops
from graphweld.errors import UnsupportedError
from graphweld.formats import aten
from graphweld.formats.aten import Tensor, control
from graphweld.ir import Value

Subgraph = Callable[..., Sequence[Any]]


def _cond(predicate: Any, then: Subgraph, otherwise: Subgraph, operands: Sequence[Any]) -> Sequence[Any]:
    return control.branch(aten.call("Bool", [predicate]), lambda: then(*operands), lambda: otherwise(*operands))


def _while_loop(test: Subgraph, body: Subgraph, initial: Sequence[Any], others: Sequence[Any]) -> Sequence[Any]:
    def step(_: Any, carried: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        following = body(*carried, *others)
        return aten.call("Bool", test(*following, *others)), following

    return control.loop(control.ENDLESS, aten.call("Bool", test(*initial, *others)), initial, step)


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
        raise UnsupportedError("autocast is not supported here", remedy="Cast the module and its inputs instead.")
    return body(*operands)


OPERATIONS: dict[str, Callable[..., Sequence[Any]]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": lambda body, xs, others: _scan(body, [], xs, others),
    "invoke_subgraph": lambda body, identifier, *operands: body(*operands),
    "wrap_with_set_grad_enabled": _with_grad_enabled,
    "wrap_with_autocast": _with_autocast,
}
