"""Finds what changes PyTorch's backward pass from outside the forward graph, which is all that a trace holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.overrides import TorchFunctionMode

from graphweld.torch.optimizers import refuse

_OUR_OPERATIONS = "GeneratedBackwardFor_graphweld_"  # how PyTorch names the gradient of a recurrent layer's stand-in
_TRACER = ("torch.export", "torch._export", "torch._functorch", "torch.fx.experimental")
_SET_DATA = torch.Tensor.data.__set__


class OwnGradients(TorchFunctionMode):
    """Names a module's backward hooks and, while it is traced, the hooks and custom functions that it uses."""

    def __init__(self, module: nn.Module) -> None:
        self.found = [what for what, table in tables(module).items() if table]
        self._has_tangents = torch._C._is_fwd_grad_enabled()  # off inside a custom function, even under `no_grad`

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling() and not self.found:
            if function is torch.Tensor.register_hook:
                self.found.append("a hook that the forward pass adds with register_hook")
            elif self._has_tangents and not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
                self.found.append("a custom torch.autograd.Function")
        return function(*args, **(kwargs or {}))


@contextmanager
def sparing_the_tracer() -> Iterator[None]:
    """Keeps global forward hooks off the modules in which `torch.export` wraps the user's."""

    def spare(hook: Callable[..., Any], module: nn.Module, *arguments: Any) -> Any:
        return None if type(module).__module__.startswith(_TRACER) else hook(module, *arguments)

    with ExitStack() as undo:
        for table in (modules._global_forward_pre_hooks, modules._global_forward_hooks):
            undo.callback(table.update, table.copy())
            table.update({key: partial(spare, hook) for key, hook in table.items()})
        yield


def tables(module: nn.Module) -> dict[str, Any]:
    """Where the hooks would be that a step cannot follow."""
    found = {
        "a global forward hook": modules._global_forward_hooks,  # the tracer would apply it to its own modules too
        "a global forward pre-hook": modules._global_forward_pre_hooks,
        "a global backward hook": modules._global_backward_hooks,
        "a global backward pre-hook": modules._global_backward_pre_hooks,
    }
    for name, part in module.named_modules():
        found[f"the backward hook on {name or 'the module'}"] = part._backward_hooks
        found[f"the backward pre-hook on {name or 'the module'}"] = part._backward_pre_hooks
    for name, weight in module.named_parameters():
        found[f"the gradient hook on {name}"] = weight._backward_hooks
        found[f"the post-accumulate hook on {name}"] = weight._post_accumulate_grad_hooks
    return found


def check_module(module: nn.Module) -> None:
    for what, table in tables(module).items():
        if table:
            raise refuse(what)
    for name, part in module.named_modules():
        if isinstance(part, nn.parallel.DistributedDataParallel):
            raise refuse("the averaging that DistributedDataParallel does")
        for option in ("sparse", "scale_grad_by_freq"):
            if isinstance(part, nn.Embedding | nn.EmbeddingBag) and getattr(part, option):
                raise refuse(f"{option}=True in {name}")


def check_call(function: Any) -> None:
    """For each function of tensors that the forward pass calls."""
    if function in (torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook):
        raise refuse(f"the gradient hook that the forward pass adds with {function.__name__}")
    if function == _SET_DATA:
        raise refuse("a forward pass that assigns to a tensor's .data")
    if changes_saved_tensors():
        raise refuse("saved_tensors_hooks")


def changes_saved_tensors() -> bool:
    """PyTorch's own hooks, such as a checkpoint's, give back what was saved."""
    pair = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return pair is not None and not str(getattr(pair[0], "__module__", "")).startswith("torch.")


def check_backward(loss: torch.Tensor) -> None:
    pending, seen = [loss.grad_fn] if loss.grad_fn else [], {None, loss.grad_fn}
    while pending:
        node: Any = pending.pop()
        if isinstance(node, torch.autograd.function.BackwardCFunction) and _OUR_OPERATIONS not in node.name():
            raise refuse(f"the custom gradient {type(node).__name__}")
        for register in (node.register_hook, node.register_prehook):
            with register(print) as handle:  # only a handle shows a node's hooks
                if len(handle.hooks_dict_ref()) > 1:
                    raise refuse(f"the hook on {node.name()}")
        following = {earlier for earlier, _ in node.next_functions} - seen
        pending += following
        seen |= following
