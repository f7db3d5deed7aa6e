"""The higher-order operations that AOT Autograd wraps around one call. Each takes that call as a function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from graphweld import ops
from graphweld.formats.aten import Tensor
from graphweld.formats.aten.bits import reinterpreted
from graphweld.ir import Builder, Value, current
from graphweld.ir.copying import inline
from graphweld.ir.types import U8, U64
from graphweld.training.randomness import keyed

# What a checkpoint saves has the size of a generator's state. Ours holds a key, and then this mark.
_MARK = 0x646C6577_68706172


def _with_key(run: Callable[[], Any], key: Value) -> Any:
    with Builder(current()) as inner:
        leaves, structure = tree_flatten(run())
        region = inner.finish([x.value for x in leaves])
    return tree_unflatten([*map(Tensor, inline(keyed(region), [*inner.captured, key]))], structure)


def _saving_randomness(run: Callable[[], Any], expected: tuple[torch.Tensor, Any]) -> tuple[Tensor, Any]:
    key = ops.entropy()
    state = reinterpreted(ops.stack([key, ops.scalar(_MARK, U64)], 0), U8)
    return Tensor(ops.pad(state, [(0, len(expected[0]) - 16)])), _with_key(run, key)


def _repeating_randomness(run: Callable[[], Any], expected: Any, state: Tensor) -> Any:
    key, mark = ops.split(reinterpreted(ops.narrow(state.value, 0, 0, 16), U64), 0, [1, 1])
    ops.check(ops.equal(mark, _MARK), "a checkpoint cannot repeat random numbers that eager PyTorch drew")
    return _with_key(run, ops.reshape(key, ()))


def _with_effects(run: Callable[[], Any], expected: Any, token: Tensor) -> tuple[Any, ...]:
    """The token only orders the effects, and compiled code keeps their order anyway."""
    results = run()
    return Tensor(token.value), *(results if isinstance(results, tuple) else [results])


# By name: the position of the wrapped operation among the arguments, and the function.
WRAPPERS: dict[str, tuple[int, Callable[..., Any]]] = {
    "run_and_save_rng_state": (0, _saving_randomness),
    "run_with_rng_state": (1, _repeating_randomness),
    "with_effects": (1, _with_effects),
}


def is_token(node: fx.Node) -> bool:
    """Whether a node is there to order effects. It is None when the graph runs."""
    return any(user.target is torch.ops.higher_order.with_effects and user.args[0] is node for user in node.users)


def add_types(graph: fx.Graph, mode: FakeTensorMode) -> None:
    """PyTorch wraps random operations after it has recorded the types of results, and records none for the wrappers."""
    for node in graph.nodes:
        name = getattr(node.target, "__name__", None)
        if name in ("run_and_save_rng_state", "run_with_rng_state") and "val" not in node.meta:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda x: x.meta.get("val"))
            operation, *operands = args[WRAPPERS[name][0] :]
            with mode:
                result = operation(*operands, **kwargs)
            states = [item.meta["val"] for item in node.users if name == "run_and_save_rng_state" and not item.args[1]]
            node.meta["val"] = (*states, result) if states else result
